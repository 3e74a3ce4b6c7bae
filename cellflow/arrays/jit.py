"""The `kernel` decorator: `numba.njit` with a disk cache, which imports numba on first use."""

import functools
import hashlib
import inspect
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload


@functools.cache
def get_cache_root() -> Path:
    """Return the first writable cache directory that no other user can modify.

    numba unpickles its cache files, so write access to them allows code execution.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    for directory in (
        Path(os.environ.get("CELLFLOW_CACHE") or Path(user_cache, "cellflow")),
        Path(tempfile.gettempdir(), f"cellflow-{os.getuid()}"),
    ):
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError:
            continue
        status = directory.stat()
        if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return directory
    return Path(tempfile.mkdtemp(prefix="cellflow-"))


@functools.cache
def _compute_source_key(source_directory: Path) -> str:
    """Name the cache after all sources, since numba does not detect a change to a callee's file."""
    digest = hashlib.sha256()
    for source in sorted(source_directory.glob("*.py")):
        digest.update(source.read_bytes())
    return f"{source_directory.name}-{digest.hexdigest()[:16]}"


@overload
def kernel[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a function with numba on its first call, and cache the result on disk.

    Division by zero gives NaN or infinity, as in NumPy.

    Parameters
    ----------
    function : callable
        May call only kernels that are defined in its own directory.
    **options
        Passed to `numba.njit`.

    Returns
    -------
    callable
        The compiled function, or a decorator if only `options` are given.
    """
    if function is None:
        return functools.partial(kernel, **options)
    return _Kernel(function, options)


class _Kernel:
    """A function with two numba dispatchers: for calls from Python, and from other kernels."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        # numba reads these two attributes to inline a callee.
        self.py_func = function
        self.targetoptions = {"nogil": True, "error_model": "numpy"} | options
        # Computed on import, because the files may be upgraded before the first call.
        self._source_key = _compute_source_key(Path(inspect.getfile(function)).parent)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.dispatcher(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    @functools.cached_property
    def dispatcher(self) -> Any:
        from cellflow.arrays.compilation import create_dispatcher

        return create_dispatcher(
            self.py_func, self.targetoptions, get_cache_root() / self._source_key
        )

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """The type that numba gives this object when it compiles a caller."""
        return self._callee_dispatcher._numba_type_

    @functools.cached_property
    def _callee_dispatcher(self) -> Any:
        from cellflow.arrays.compilation import create_callee_dispatcher

        return create_callee_dispatcher(self.py_func, self.targetoptions)
