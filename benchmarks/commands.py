"""Run and time commands, including their child processes, and print Markdown tables."""

import argparse
import compileall
import contextlib
import os
import subprocess
import sys
import sysconfig
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    driver_mb: float
    worker_mb: float


def parse_shared_directory(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("shared", nargs="?", default="../shared", help="holds data/ and tools/")
    return Path(parser.parse_args().shared).resolve()


def compile_bytecode() -> None:
    """Compile as an installer does, so that no timing includes compiling modules."""
    root = Path(__file__).parents[1]
    with warnings.catch_warnings(action="ignore"):
        for directory in (root / "cellflow", root / "plugins", sysconfig.get_path("purelib")):
            compileall.compile_dir(directory, quiet=2)


def run_python(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def run_cellflow(*arguments: object, watch_memory: bool = False) -> Cost:
    command = [sys.executable, "-m", "cellflow", *map(str, arguments)]
    before, start, peaks = os.times(), time.perf_counter(), {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while watch_memory and driver.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for process in (driver, *driver.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.1)
    wall, after = time.perf_counter() - start, os.times()
    if driver.returncode:
        raise SystemExit(f"{command} ended with status {driver.returncode}")
    cpu = sum(after[2:4]) - sum(before[2:4])
    return Cost(wall, cpu, peaks.pop(driver.pid, 0), max(peaks.values(), default=0))


def print_table(header: list[str], rows: list[list[object]], end: str = "\n") -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(end=end, flush=True)
