"""A run directory's log, and the output files of its batch jobs."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cellflow.store.run_directory import RunDirectory


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore write errors: the run itself reports a full disk."""


@contextmanager
def log_to_directory(directory: RunDirectory) -> Iterator[None]:
    """Append the messages of the "cellflow" logger to the directory's log."""
    logger = logging.getLogger("cellflow")
    handler = _QuietFileHandler(directory.log, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def list_job_outputs(directory: RunDirectory) -> list[Path]:
    """Return the job output files that are not empty, oldest first."""
    stats = [(path.stat(), path) for path in directory.job_logs.glob("*.txt")]
    return [path for _, path in sorted((s.st_mtime, path) for s, path in stats if s.st_size)]


def read_last_lines(path: Path, line_count: int) -> list[str]:
    with path.open(encoding="utf-8", errors="replace") as file:
        return [line.rstrip("\n") for line in deque(file, line_count)]


def delete_empty_job_outputs(directory: RunDirectory) -> None:
    for path in directory.job_logs.glob("*.txt"):
        if not path.stat().st_size:
            path.unlink()
