"""Start `cellflow` as a child of a fork server, which has already imported the libraries.

Imports take most of the time of a short command. The child is otherwise an ordinary process, with
its own environment, working directory, signals and exit status.
"""

import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile

# None of these starts a thread or scans for plugins on import.
PRELOADED_MODULES = [
    *("cellflow.arrays.compilation", "cellflow.classify.storage", "cellflow.cli"),
    *("cellflow.executors.dask_executor", "cellflow.runner.run", "cellflow.segment.net.stage"),
    *("cellflow.training.evaluate", "cellflow.training.train"),
    *("pandas", "pyarrow.compute", "scipy.ndimage", "scipy.spatial", "tifffile"),
    *("sklearn.model_selection", "sklearn.neural_network", "sklearn.svm"),
    *("support.forked_cli", "pytest"),
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def fork_cli(arguments, environment, output_path=os.devnull, cwd=None):
    """Start the command, and return its `multiprocessing.Process`."""
    options = list(map(str, arguments)), environment, output_path, os.path.abspath(cwd or ".")  # noqa: PTH100
    process = _CONTEXT.Process(target=_run_command, args=options)
    process.start()
    return process


def _run_command(arguments, environment, output_path, cwd):
    descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for stream in sys.stdout, sys.stderr:
        os.dup2(descriptor, stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # a cache of TMPDIR
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    sys.argv[1:] = arguments
    runpy.run_module("cellflow", run_name="__main__")
