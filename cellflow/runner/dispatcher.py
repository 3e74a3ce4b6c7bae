"""Submits a bounded window of tasks, retries lost ones, and attributes crashes to images."""

import heapq
import itertools
import queue
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from cellflow.errors import RunStoppedError
from cellflow.executors.base import Executor, TaskFuture
from cellflow.executors.watchdog import WatchdogRecord, read_watchdog_record
from cellflow.runner.failures import TaskError, logger
from cellflow.runner.tasks.worker_config import WorkerConfig, execute_task

# Workers also die when their job is cancelled or expires, so one crash does not fail an image.
_MAX_CRASHES_PER_STEP = 3
_MAX_LOSSES_PER_TASK = 30
_MAX_OBSERVED_TASKS = 16
_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Task:
    """Calls `function(context, *arguments)` on a worker, then `on_done(result)` in the driver.

    With `same_worker`, it preferably runs where the workflow's previous task left cached data.
    """

    function: Callable[..., Any]
    arguments: tuple
    on_done: Callable[[Any], None] | None = None
    same_worker: bool = False


type Workflow = Generator[list[Task], list[Any]]
"""Yields groups of independent tasks. Receives their results, or has a `TaskError` thrown in."""


@dataclass
class _TaskGroup:
    """The tasks that `workflow` is waiting for. A lower `priority` is submitted first."""

    workflow: Workflow
    priority: int
    results: list[Any]
    pending_count: int
    errors: dict[int, TaskError] = field(default_factory=dict)


@dataclass
class _Attempt:
    group: _TaskGroup
    index: int
    task: Task
    worker: str | None
    key: str = ""
    crash_counts: Counter[WatchdogRecord | None] = field(default_factory=Counter)


class TaskDispatcher:
    """Runs workflows on `executor`. Older workflows have priority, so few are open at a time.

    `on_poll` is called at least five times a second while tasks are pending.
    """

    def __init__(
        self, config: WorkerConfig, executor: Executor, on_poll: Callable[[TaskDispatcher], None]
    ) -> None:
        self._config, self._executor, self._on_poll = config, executor, on_poll
        self._ready: list[tuple[int, int, _Attempt]] = []
        self._submitted: dict[TaskFuture, _Attempt] = {}
        self._completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._serial = itertools.count()
        self._completed_count = 0
        self._observed_steps: set[tuple[str, str]] = set()

    @property
    def submitted_count(self) -> int:
        return len(self._submitted)

    def count_progress(self) -> int:
        """Return a number that grows when a task completes or reaches a new step of an image."""
        oldest_attempts = itertools.islice(self._submitted.values(), _MAX_OBSERVED_TASKS)
        steps = filter(None, map(self._read_step, oldest_attempts))
        self._observed_steps.update((step.item, step.location) for step in steps if step.item)
        return self._completed_count + len(self._observed_steps)

    def run_workflows(self, workflows: Iterable[Workflow]) -> None:
        unstarted = iter(workflows)
        try:
            while True:
                self._on_poll(self)
                while len(self._submitted) < self._executor.max_pending_tasks:
                    if self._ready:
                        self._submit_attempt(heapq.heappop(self._ready)[2])
                    elif workflow := next(unstarted, None):
                        self._resume_workflow(workflow, next(self._serial), None)
                    else:
                        break
                if not self._submitted:
                    return
                try:
                    future = self._completed.get(timeout=_POLL_INTERVAL_S)
                except queue.Empty:
                    continue
                self._collect_result(self._submitted.pop(future), future)
        finally:
            for future in self._submitted:
                future.cancel()

    def _resume_workflow(
        self, workflow: Workflow, priority: int, outcome: Any, worker: str | None = None
    ) -> None:
        try:
            is_error = isinstance(outcome, TaskError)
            tasks = workflow.throw(outcome) if is_error else workflow.send(outcome)
            while not tasks:
                tasks = workflow.send([])
        except StopIteration:
            return
        group = _TaskGroup(workflow, priority, [None] * len(tasks), len(tasks))
        for index, task in enumerate(tasks):
            self._enqueue_attempt(
                _Attempt(group, index, task, worker if task.same_worker else None)
            )

    def _enqueue_attempt(self, attempt: _Attempt) -> None:
        heapq.heappush(self._ready, (attempt.group.priority, next(self._serial), attempt))

    def _submit_attempt(self, attempt: _Attempt) -> None:
        if attempt.group.errors:
            self._finish_task(attempt.group)
            return
        task = attempt.task
        attempt.key = f"{task.function.__name__}-{uuid.uuid4().hex}"
        arguments = self._config, attempt.key, task.function, task.arguments
        future = self._executor.submit(attempt.key, execute_task, *arguments, worker=attempt.worker)
        self._submitted[future] = attempt
        future.add_done_callback(self._completed.put)

    def _collect_result(self, attempt: _Attempt, future: TaskFuture) -> None:
        try:
            if self._executor.is_lost(future):
                self._attribute_crash(attempt)
                attempt.worker = None  # its cached data is lost too
                self._enqueue_attempt(attempt)
                return
            attempt.group.results[attempt.index] = result = future.result()
            if attempt.task.on_done:
                attempt.task.on_done(result)
        except TaskError as error:
            attempt.group.errors[attempt.index] = error
        self._completed_count += 1
        self._finish_task(attempt.group, future.worker)

    def _read_step(self, attempt: _Attempt) -> WatchdogRecord | None:
        return read_watchdog_record(self._config.get_watchdog_path(attempt.key))

    def _attribute_crash(self, attempt: _Attempt) -> None:
        """Raise `TaskError` if the running step timed out, or has crashed repeatedly."""
        step = self._read_step(attempt)
        attempt.crash_counts[step] += 1
        if attempt.crash_counts.total() >= _MAX_LOSSES_PER_TASK:
            raise RunStoppedError(
                f"one task lost its worker {_MAX_LOSSES_PER_TASK} times; see `cellflow logs`"
            )
        if step is None or (step.was_retiring and not step.timed_out):
            return
        logger.info("a worker died at %s", f"{step.item} {step.location}".strip())
        if step.timed_out:
            cause = f"took over {self._config.tile_timeout_s:g} s; see --tile-timeout"
        elif attempt.crash_counts[step] >= _MAX_CRASHES_PER_STEP:
            cause = f"the worker crashed or ran out of memory {_MAX_CRASHES_PER_STEP} times"
        else:
            return
        raise TaskError(f"{step.location or 'the tile at x=0, y=0'}: {cause}", image=step.item)

    def _finish_task(self, group: _TaskGroup, worker: str | None = None) -> None:
        group.pending_count -= 1
        if not group.pending_count:
            outcome = group.errors[min(group.errors)] if group.errors else group.results
            self._resume_workflow(group.workflow, group.priority, outcome, worker)
