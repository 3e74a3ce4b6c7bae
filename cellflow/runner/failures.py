"""Classifies exceptions: a `TaskError` fails one image, and any other stops the run."""

import errno
import logging

from cellflow.errors import CellflowError, ImageError, RunStoppedError

_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
logger = logging.getLogger("cellflow")


class RunCancelledError(RunStoppedError):
    """`cellflow cancel` stopped the run."""


class TaskError(Exception):
    """A task failed, and its workflow decides what that means.

    A `permanent` failure is not retried by later runs. `image` is set when a crash or timeout
    is attributed to one image of a task.
    """

    def __init__(self, message: str, permanent: bool = False, image: str = "") -> None:
        super().__init__(message, permanent, image)
        self.message, self.permanent, self.image = message, permanent, image


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FATAL_ERRNOS


def to_task_error(error: Exception, location: str = "") -> TaskError:
    """Convert `error`, or re-raise it if it would fail every other image too."""
    if is_disk_full(error):
        raise error
    if isinstance(error, CellflowError):
        message = str(error)
    elif isinstance(error, OSError) and error.strerror:
        message = error.strerror
    else:
        message = f"{type(error).__name__}: {error}"
    if _needs_traceback(error):
        logger.info("%s", message, exc_info=error)
    message = " ".join(message.split())
    message = f"{location}: {message}" if location else message
    return TaskError(message, permanent=isinstance(error, ImageError))


def _needs_traceback(error: Exception) -> bool:
    if isinstance(error, ImageError | OSError):
        return False
    return not (
        isinstance(error, CellflowError) and isinstance(error.__cause__, ImportError | None)
    )
