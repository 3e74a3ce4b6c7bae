"""Work that follows an edit: caching features, and applying the corrections to the results.

Corrections are applied by this module as a child process, so that the memory for rewriting a
slide's table is not the server's.
"""

import subprocess
import sys
import threading
from collections.abc import Callable

from cellflow.errors import CellflowError
from cellflow.store import corrections
from cellflow.store.run_directory import RunDirectory

_EXIT_DIRECTORY_IN_USE = 75


class DebouncedTask:
    """Calls `function` in a thread once `schedule` has not been called for `delay_s`."""

    def __init__(self, function: Callable[[], None], delay_s: float) -> None:
        self._function, self._delay_s = function, delay_s
        self._timer: threading.Timer | None = None
        self._timer_lock, self._run_lock = threading.Lock(), threading.Lock()

    def schedule(self) -> None:
        with self._timer_lock:
            self.cancel()
            self._timer = threading.Timer(self._delay_s, self.run)
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def run(self) -> None:
        with self._run_lock:
            self._function()


class CorrectionApplier:
    """Writes saved corrections into the run's results. `notice` says why that is delayed."""

    def __init__(self, directory: RunDirectory, delay_s: float) -> None:
        self._directory, self.notice = directory, ""
        self._applied_edits: list[str] | None = None if directory.corrections.exists() else []
        self.task = DebouncedTask(self._apply_corrections, delay_s)

    @property
    def is_pending(self) -> bool:
        return corrections.list_edits(self._directory) != self._applied_edits

    def _apply_corrections(self) -> None:
        if (edits := corrections.list_edits(self._directory)) == self._applied_edits:
            return
        command = [sys.executable, "-P", "-m", __name__, str(self._directory.root)]
        # In its own session, Ctrl-C on the server does not interrupt it.
        process = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if process.returncode == 0:
            self._applied_edits, self.notice = edits, ""
        elif process.returncode == _EXIT_DIRECTORY_IN_USE:
            self.notice = "Your labels are saved. The results get them when the current run ends."
            self.task.schedule()
        else:
            cause = (
                process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            )
            self.notice = f"Your labels are saved, but the results could not be updated: {cause}"


if __name__ == "__main__":
    from cellflow.runner.corrections import apply_corrections

    try:
        sys.exit(0 if apply_corrections(sys.argv[1]) else _EXIT_DIRECTORY_IN_USE)
    except CellflowError as error:
        sys.exit(str(error))
