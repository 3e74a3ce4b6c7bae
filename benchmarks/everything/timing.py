"""Time a task at three input sizes, against a peer library."""

import resource
from collections.abc import Callable, Collection
from dataclasses import dataclass

Task = Callable[[], object]
MIN_TOTAL_SECONDS = 0.2
SIZE_NAMES = ("small", "usual", "large")


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    sizes: tuple[float, ...]
    """Small, usual and ten times usual, in `unit`; or one size if the task has no input."""
    make_tasks: Callable[[float], tuple[Task, Task | None]]
    """Builds the input of one size, untimed, and returns cellflow's task and the peer's."""
    peer: str = ""


@dataclass(frozen=True)
class Timing:
    case: Case
    sizes: list[float]
    cellflow_seconds: list[float]
    peer_seconds: list[float | None]

    @property
    def speedups(self) -> list[float | None]:
        """The peer's time divided by cellflow's, at each size."""
        return [
            peer and peer / ours
            for ours, peer in zip(self.cellflow_seconds, self.peer_seconds, strict=True)
        ]

    @property
    def growth(self) -> float | None:
        """The per-item cost at the largest size over that at the usual size; 1 is linear."""
        if len(self.sizes) < 2 or tuple(self.sizes[-2:]) != self.case.sizes[-2:]:
            return None
        return (
            self.cellflow_seconds[-1] / self.cellflow_seconds[-2] * self.sizes[-2] / self.sizes[-1]
        )


def without_peer(make_task: Callable[[float], Task]) -> Callable[[float], tuple[Task, None]]:
    return lambda size: (make_task(size), None)


def measure_cpu_seconds(task: Task) -> float:
    """Return the minimum CPU time of repeated calls, including child processes."""
    times: list[float] = []
    while sum(times) < MIN_TOTAL_SECONDS:
        start = _get_cpu_seconds()
        task()
        times.append(_get_cpu_seconds() - start)
    return min(times)


def measure_warm_cpu_seconds(task: Task) -> float:
    task()  # imports and compiles
    return measure_cpu_seconds(task)


def time_case(case: Case, size_names: Collection[str] = SIZE_NAMES) -> Timing:
    sizes = list(case.sizes)
    if len(sizes) > 1:
        sizes = [size for name, size in zip(SIZE_NAMES, sizes, strict=True) if name in size_names]
    timing = Timing(case, sizes, [], [])
    for task in filter(None, case.make_tasks(case.sizes[0])):
        task()  # imports and compiles
    for size in sizes:
        ours, peer = case.make_tasks(size)
        timing.cellflow_seconds.append(measure_cpu_seconds(ours))
        timing.peer_seconds.append(peer and measure_cpu_seconds(peer))
    return timing


def _get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
