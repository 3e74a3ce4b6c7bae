"""The checks and comparisons that all stage kinds share."""

import functools
import json
import pickle
import shutil
import sys
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

# Unlike multiprocessing's, this executor does not re-run the caller's script.
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from cellflow.pipeline.parameters import build_stage

_COLUMN_TOLERANCE = 1e-4
_SCALE_FACTOR = 16
# Cache misses can make a large job a few times slower per item. A quadratic one is 16 times slower.
_MAX_SLOWDOWN = 6
_TIMER_NOISE_S, _MAX_SCALABLE_TASK_S = 0.1, 0.5
_WORKER_IDLE_TIMEOUT_S = 60

type TimedTask = tuple[Callable[[], Any], float]
"""A function to time, and the number of items that it processes."""


class ContractViolation(Exception):
    """The stage violates the contract. The message says how to fix it."""


class CheckSkipped(Exception):
    """The check does not apply to this stage, or needs an example."""


def assert_contract(condition: Any, message: str) -> None:
    if not condition:
        raise ContractViolation(message)


def find_differing_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the indices of the columns in which two tables differ by more than rounding."""
    magnitudes = np.abs(np.nan_to_num(first)).max(axis=0, initial=1e-3)
    close = np.isclose(first, second, rtol=0, atol=_COLUMN_TOLERANCE * magnitudes, equal_nan=True)
    return np.flatnonzero(~close.all(axis=0))


def are_close(first: Any, second: Any) -> bool:
    """Compare nested lists of arrays and scalars. NaN equals NaN, and floats have a tolerance."""
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_close, first, second, strict=True))
    if not isinstance(first, np.ndarray):
        return bool(first == second)
    if first.dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)


@dataclass
class StageChecks(ABC):
    """The checks of one stage.

    Each NAME in `CHECK_NAMES` is a method `check_NAME`. It raises `ContractViolation` or
    `CheckSkipped`, or passes and may return a measurement as text.
    """

    CHECK_NAMES: ClassVar[tuple[str, ...]]

    name: str
    stage_class: Any
    settings: dict[str, Any]
    example: Any
    mpp: float | None
    suffixes: tuple[str, ...]

    @functools.cached_property
    def directory(self) -> Path:
        """A temporary directory, deleted with these checks."""
        directory = tempfile.mkdtemp(prefix="cellflow-check-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)

    def build_stage(self) -> Any:
        """Instantiate the stage as the driver does."""
        return build_stage(self.name, self.stage_class, self.settings)

    def build_pinned_stage(self) -> Any:
        """Instantiate the stage as a worker receives it: fetched and pinned, but not set up."""
        stage = self.build_stage()
        stage.fetch()
        return stage.model_copy(update=stage.pins())

    @functools.cached_property
    def stage(self) -> Any:
        """The stage after `setup`."""
        stage = self.build_pinned_stage()
        stage.setup()
        return stage

    @abstractmethod
    def make_task(self) -> Callable[[Any], Any]:
        """Return a picklable function that takes the stage and runs it on the example."""

    @functools.cached_property
    def reference_results(self) -> Any:
        return self.make_task()(self.stage)

    def assert_integer_version(self) -> None:
        version = getattr(self.stage_class, "version", 1)
        assert_contract(
            type(version) is int,
            f"version must be an int, got {version!r}; write `version = 2`, with no annotation",
        )

    def check_parameters(self) -> None:
        """The version is an integer, and the parameters survive a JSON round trip."""
        self.assert_integer_version()
        stage = self.build_stage()
        restored = self.stage_class.model_validate(json.loads(stage.model_dump_json()))
        assert_contract(dict(restored) == dict(stage), "the parameters change when stored as JSON")
        assert_contract(
            self.stage_class.model_config.get("extra") == "forbid",
            "the stage accepts unknown parameters, so a misspelt one would be ignored",
        )

    def check_deterministic(self) -> None:
        """A second call on the same input returns the same results."""
        assert_contract(
            are_close(self.reference_results, self.make_task()(self.stage)),
            "the same input gave different results the second time; seed all random generators, "
            "and keep no state between calls",
        )

    def check_worker(self) -> None:
        """The pickled stage returns the same results in another process."""
        results = call_in_worker(_set_up_and_run, self.build_pinned_stage(), self.make_task())
        assert_contract(
            are_close(self.reference_results, results),
            "another process gave different results; do not rely on the order of a set, on hash() "
            "or on state that is created outside setup()",
        )


def _set_up_and_run(stage: Any, task: Callable[[Any], Any]) -> Any:
    stage.setup()
    return task(stage)


def call_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a second process, which is reused because starting it takes seconds."""
    try:
        pickled_call = pickle.dumps((function, arguments))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ContractViolation(
            f"the stage cannot be pickled ({error}); define it at module level, and open files "
            "and models in setup()"
        ) from None
    try:
        return _get_executor().submit(_unpickle_and_call, sys.path, pickled_call).result()
    except BrokenProcessPool:
        _get_executor.cache_clear()
        raise ContractViolation("the stage terminated the worker process") from None


@functools.cache
def _get_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, timeout=_WORKER_IDLE_TIMEOUT_S, env={"PYTHONHASHSEED": "random"})


def _unpickle_and_call(import_path: list[str], pickled_call: bytes) -> Any:
    sys.path[:] = import_path
    function, arguments = pickle.loads(pickled_call)
    return function(*arguments)


def measure_throughput(make_timed_task: Callable[[int], TimedTask], item_name: str) -> str:
    """Return the items per CPU second as text, and assert that time is linear in the item count.

    `make_timed_task(scale)` returns a task that is `scale` times the base size.
    """
    task, item_count = make_timed_task(1)
    task()  # compiles kernels and fills caches
    seconds = _measure_cpu_seconds(task)
    if seconds < _MAX_SCALABLE_TASK_S:
        seconds_per_item = seconds / item_count
        task, item_count = make_timed_task(_SCALE_FACTOR)
        seconds, expected = _measure_cpu_seconds(task), seconds_per_item * item_count
        assert_contract(
            seconds < max(_TIMER_NOISE_S, _MAX_SLOWDOWN * expected),
            f"an input {_SCALE_FACTOR} times as large took {seconds / expected:.0f} times as long "
            "per item; look for work on the whole input that is repeated for each item",
        )
    return f"{float(f'{item_count / seconds:.2g}'):,.10g} {item_name} per CPU second"


def _measure_cpu_seconds(task: Callable[[], Any]) -> float:
    start = time.process_time()
    task()
    return max(time.process_time() - start, 1e-6)
