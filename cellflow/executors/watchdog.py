"""Records a task's current step in a file, so that a crash or timeout can be attributed to it."""

import faulthandler
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

MANAGED_WORKER_VARIABLE = "CELLFLOW_WORKER"
_RETIRING_SUFFIX = ".retiring"
_TRACEBACK_OFFSET = 8192  # the step is written before this offset, faulthandler's output after


class WatchdogRecord(NamedTuple):
    """`item` names the input being processed, and `location` the step within it.

    `was_retiring` means that the worker had reached its lifetime, so its loss is not a crash.
    """

    item: str
    location: str
    timed_out: bool
    was_retiring: bool


class Watchdog:
    """On a worker that cellflow started, exits the process if a step exceeds `timeout_s`.

    It uses faulthandler's timer, which fires even while native code holds the GIL.
    """

    _current_path: ClassVar[Path | None] = None
    _is_retiring: ClassVar[bool] = False

    @classmethod
    def mark_retiring(cls) -> None:
        """Record for the current and all later tasks that this worker is about to exit."""
        cls._is_retiring = True
        if path := cls._current_path:
            with suppress(OSError):
                path.with_suffix(_RETIRING_SUFFIX).touch()

    def __init__(self, path: Path, timeout_s: float) -> None:
        self.path, self.location, Watchdog._current_path = path, "", path
        if self._is_retiring:
            self.mark_retiring()
        self._timeout_s = timeout_s if MANAGED_WORKER_VARIABLE in os.environ else None
        self._armed_at = -float("inf")
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.lseek(self._descriptor, _TRACEBACK_OFFSET, os.SEEK_SET)

    def start_step(self, item: str, location: str = "") -> None:
        self.location = location
        os.pwrite(self._descriptor, json.dumps([item, location]).encode() + b"\n", 0)
        # Arming the timer starts a thread, so it is done at most once a second.
        if self._timeout_s and time.monotonic() > self._armed_at + 1:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(self._timeout_s + 1, exit=True, file=self._descriptor)

    def close(self) -> None:
        if self._timeout_s:
            faulthandler.cancel_dump_traceback_later()
        Watchdog._current_path = None
        os.close(self._descriptor)
        self.path.unlink(missing_ok=True)


def read_watchdog_record(path: Path) -> WatchdogRecord | None:
    """Return the last step of an unfinished task, or None if the task has not started."""
    try:
        data = path.read_bytes()
        item, location = json.loads(data.partition(b"\n")[0])
    except FileNotFoundError, ValueError:
        return None
    timed_out = b"Timeout (" in data[_TRACEBACK_OFFSET:]
    return WatchdogRecord(item, location, timed_out, path.with_suffix(_RETIRING_SUFFIX).exists())
