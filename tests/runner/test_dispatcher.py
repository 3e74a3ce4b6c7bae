from contextlib import nullcontext

import pytest

from cellflow.executors.base import Executor, TaskFuture
from cellflow.executors.watchdog import Watchdog
from cellflow.runner.dispatcher import Task, TaskDispatcher
from cellflow.runner.failures import TaskError
from cellflow.runner.options import RunOptions
from cellflow.runner.tasks.worker_config import WorkerConfig
from cellflow.store.run_directory import RunDirectory


class LossyExecutor(Executor):
    """Loses its worker in the same step of each of the first five attempts."""

    attempt_count = 0

    def submit(self, key, function, config, *arguments, worker=None):
        self.attempt_count += 1
        self.watchdog = Watchdog(config.get_watchdog_path(key), timeout_s=60)
        self.watchdog.start_step("a.tif", "the tile at x=0, y=0")
        future = TaskFuture()
        future.set_result(None)
        return future

    def is_lost(self, future):
        return self.attempt_count <= 5


@pytest.mark.parametrize("is_retiring", [False, True])
def test_lost_worker_fails_image_unless_it_was_retiring(tmp_path, monkeypatch, is_retiring):
    def create_workflow():
        yield [Task(print, ())]

    monkeypatch.setattr(Watchdog, "_is_retiring", is_retiring)
    config, executor = (
        WorkerConfig.create(RunDirectory.create(tmp_path), RunOptions()),
        LossyExecutor(),
    )
    with nullcontext() if is_retiring else pytest.raises(TaskError, match="crashed"):
        TaskDispatcher(config, executor, lambda dispatcher: None).run_workflows([create_workflow()])
    executor.watchdog.close()
    assert executor.attempt_count == (6 if is_retiring else 3)
