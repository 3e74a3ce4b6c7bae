"""Compiles kernels with numba, and caches their machine code per CPU type."""

import fcntl
import functools
import hashlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys


def create_dispatcher(
    function: Callable[..., Any], options: dict[str, Any], cache_prefix: Path
) -> Any:
    """Return the dispatcher for calls from Python, whose machine code is cached on disk."""
    if numba.config.DISABLE_JIT:
        return function
    directory = _get_cache_directory(cache_prefix)
    with global_compiler_lock:  # CACHE_DIR is shared by all threads
        previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            dispatcher: Any = numba.njit(no_cfunc_wrapper=True, **options)(function)
            dispatcher._cache = _KernelCache(function)
        finally:
            numba.config.CACHE_DIR = previous_directory
    name = f"{function.__module__}.{function.__qualname__}"
    dispatcher.compile = functools.partial(_compile_once, dispatcher.compile, directory, name)
    return dispatcher


def create_callee_dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return the dispatcher for calls from kernels, whose cached code includes their callees.

    It omits the wrappers that unbox Python arguments, which dominate a small function's
    compilation time.
    """
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)


class _KernelCache(FunctionCache):
    """Loads machine code without importing numba's compiler registries, and SciPy with them."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


@functools.cache
def _get_cache_directory(cache_prefix: Path) -> Path:
    """Return the cache directory for this CPU type, whose path starts with `cache_prefix`.

    numba's index file is not locked, so nodes with different CPUs that share one can load each
    other's machine code.
    """
    cpu_name = numba.config.CPU_NAME or get_host_cpu_name()
    cpu_features = numba.config.CPU_FEATURES or get_host_cpu_features()
    digest = hashlib.sha256(f"{cpu_name} {cpu_features}".encode())
    directory = Path(f"{cache_prefix}-{digest.hexdigest()[:8]}")
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def _compile_once(
    compile_signature: Callable[[Any], Any], directory: Path, name: str, signature: Any
) -> Any:
    """Compile under a file lock, so that concurrent processes load the first one's result."""
    key = name, str(signature), numba.__version__, sys.version
    marker = directory / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    if marker.exists():
        return compile_signature(signature)
    with ExitStack() as stack:
        with suppress(OSError):  # a file system without locks: each process compiles
            fcntl.flock(stack.enter_context(marker.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        compiled = compile_signature(signature)
        with suppress(OSError):
            marker.touch()
            marker.with_suffix(".lock").unlink()
        return compiled
