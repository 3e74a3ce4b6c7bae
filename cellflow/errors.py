"""Exceptions whose message the CLI shows without a traceback."""


class CellflowError(Exception):
    """An error that the user can fix. The message names the cause and the next step."""


class ImageError(CellflowError):
    """A permanent failure of one image, which is not retried until the input changes."""


class StageError(CellflowError):
    """A possibly transient exception in a stage on one image, which the next run retries."""


class RunStoppedError(CellflowError):
    """The run stopped early. Finished work is stored, and the same command resumes it."""


class attribute_errors:
    """Context manager that prefixes the message of any exception with the stage's name."""

    def __init__(self, stage: str) -> None:
        self.stage = stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ImageError):
            raise ImageError(f"{self.stage}: {error}") from error
        if isinstance(error, Exception):
            raise StageError(f"{self.stage}: {type(error).__name__}: {error}") from error
