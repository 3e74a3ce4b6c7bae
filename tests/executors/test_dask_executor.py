import gc
import os

import joblib
import pytest
from distributed import Client
from support.runs import wait_until

from cellflow.errors import RunStoppedError
from cellflow.executors.base import ExecutorPaths
from cellflow.executors.dask_executor import DaskExecutor, open_dask_executor
from cellflow.executors.joblib_backend import use_joblib_backend

pytestmark = pytest.mark.slow


def fail_on_second_call(marker):
    if marker.exists():
        raise ZeroDivisionError
    marker.touch()


def test_future_completes_if_lost_result_fails_to_recompute(tmp_path):
    options = {"n_workers": 1, "dashboard_address": None, "set_as_default": False}
    with Client(processes=False, **options) as client:
        scheduler, requested_keys = client.cluster.scheduler, []
        gather = scheduler.handlers["gather"]

        async def lose_result_once(keys, **options):
            scheduler.handlers["gather"] = gather
            requested_keys.extend(keys)
            for key in keys:
                scheduler.transitions({key: "released"}, "lost")
            return {"status": "error", "keys": list(keys)}

        scheduler.handlers["gather"] = lose_result_once
        future = DaskExecutor(client).submit("task-0", fail_on_second_call, tmp_path / "marker")
        with pytest.raises(ZeroDivisionError):
            future.result(timeout=20)
    assert requested_keys == ["task-0"]


def test_task_is_lost_if_its_preferred_worker_left_an_empty_cluster():
    options = {"n_workers": 0, "dashboard_address": None, "set_as_default": False}
    with Client(processes=False, **options) as client:
        executor = DaskExecutor(client)
        future = executor.submit("task-0", abs, -1, worker="inproc://127.0.0.1/0/0")
        wait_until(lambda: client.cluster.scheduler.unrunnable, 20)
        client.cluster.scale(1)
        wait_until(lambda: executor.scale_workers(1, int) or future.done(), 20)
        assert executor.is_lost(future)
        assert executor.submit("task-1", abs, -1).result(timeout=20) == 1


def test_scheduler_releases_the_arguments_of_finished_tasks(tmp_path):
    paths = ExecutorPaths(tmp_path, tmp_path, tmp_path / "log", tmp_path)

    def count_copies():
        gc.collect()
        return sum(type(item) is ExecutorPaths and item == paths for item in gc.get_objects())

    with open_dask_executor(1, paths) as executor:
        for index in range(20):
            assert executor.submit(f"task-{index}", repr, paths).result(timeout=60) == repr(paths)
        wait_until(lambda: count_copies() < 5)


def test_joblib_reports_killed_worker(tmp_path):
    paths = ExecutorPaths(tmp_path, tmp_path, tmp_path / "log", tmp_path)
    with open_dask_executor(1, paths) as executor, use_joblib_backend(executor):
        assert joblib.Parallel()(joblib.delayed(abs)(-i) for i in range(9)) == list(range(9))
        with pytest.raises(RunStoppedError, match="a worker died"):
            joblib.Parallel()([joblib.delayed(os._exit)(1)])
