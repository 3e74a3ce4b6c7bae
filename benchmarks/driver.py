"""Measure the driver's CPU cost per task, with 1,000 workers on loopback whose tasks sleep.

The workers are real Dask workers over TLS, many per process. The dispatcher, the scheduler and
the task wrapper are those of a run.
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
from commands import print_table

from cellflow.arrays.box import Box
from cellflow.executors.tls import CERTIFICATE, KEY
from cellflow.executors.worker_process import DASK_CONFIG, LOOPBACK
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.runner.dispatcher import Task, TaskDispatcher
from cellflow.runner.options import RunOptions
from cellflow.runner.tasks.slide_tasks import PendingTile
from cellflow.runner.tasks.worker_config import WorkerConfig, build_table_schema
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

WORKER_COUNT, PROCESS_COUNT, TASK_S, TASKS_PER_WORKER = 1000, 4, 8.0, 8


def sleep_task(context: object, *payload: object) -> int:
    time.sleep(TASK_S)
    return 0


async def run_workers(address: str, key_directory: Path, count: int) -> None:
    from distributed import Security, Worker

    certificate, key = str(key_directory / CERTIFICATE), str(key_directory / KEY)
    files = {"tls_ca_file": certificate, "tls_worker_cert": certificate, "tls_worker_key": key}
    security = Security(require_encryption=True, **files)
    options = {"nthreads": 1, "host": LOOPBACK, "security": security, "memory_limit": 0}
    options |= {"dashboard_address": f"{LOOPBACK}:0", "local_directory": str(key_directory)}
    workers = [await Worker(address, **options) for _ in range(count)]
    await asyncio.wait_for(workers[0].finished(), 600)


def measure_driver(scratch: Path) -> None:
    from distributed import Client

    from cellflow.executors.dask_executor import DaskExecutor
    from cellflow.executors.scheduler import start_scheduler

    directory, pipeline = RunDirectory.create(scratch), ResolvedPipeline.choose("histology", None)
    config = WorkerConfig.create(directory, RunOptions(), pipeline, build_table_schema(pipeline))
    record = ImageRecord("slide.svs", "slide.svs", "slide.svs", "")
    tiles = [PendingTile(core, "") for core in Box(0, 0, 2048, 32768).split_into_tiles(2048)]
    payload = Partition("slide", False, "", [record]), directory.root, tiles

    def create_workflow(task_count: int):
        yield [Task(sleep_task, payload) for _ in range(task_count)]

    with start_scheduler(host=LOOPBACK) as (cluster, key_directory), Client(cluster) as client:
        command = [sys.executable, __file__, cluster.scheduler_address, key_directory]
        hosts = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(PROCESS_COUNT)]
        try:
            client.wait_for_workers(WORKER_COUNT, timeout=300)
            dispatcher = TaskDispatcher(config, DaskExecutor(client), lambda dispatcher: None)
            dispatcher.run_workflows([create_workflow(WORKER_COUNT)])
            cpu_s = time.process_time()
            time.sleep(10)
            idle_load = (time.process_time() - cpu_s) / 10
            cpu_s, wall_s = time.process_time(), time.perf_counter()
            dispatcher.run_workflows([create_workflow(WORKER_COUNT * TASKS_PER_WORKER)])
            cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
        finally:
            for host in hosts:
                host.kill()
    per_task_ms = (cpu_s - idle_load * wall_s) / (WORKER_COUNT * TASKS_PER_WORKER) * 1000
    utilisation = TASKS_PER_WORKER * TASK_S / wall_s
    print_table(
        ["Workers", "Task s", "Driver ms per task", "Driver load at rest", "Workers busy"],
        [[WORKER_COUNT, TASK_S, f"{per_task_ms:.2f}", f"{idle_load:.0%}", f"{utilisation:.0%}"]],
    )


if __name__ == "__main__":
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    dask.config.set(DASK_CONFIG | {"logging.distributed": "critical"})
    if len(sys.argv) > 1:
        asyncio.run(run_workers(sys.argv[1], Path(sys.argv[2]), WORKER_COUNT // PROCESS_COUNT))
    else:
        with tempfile.TemporaryDirectory() as name:
            measure_driver(Path(name))
