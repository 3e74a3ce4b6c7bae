"""cellflow turns archives of whole slides and cell images into a table of cells."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Loaded on first use, so that `cellflow --help` and plugins import nothing heavy.
_HOMES = {
    "CellflowError": "cellflow.errors",
    "evaluate": "cellflow.training.evaluate",
    "train": "cellflow.training.train",
    "export_run": "cellflow.runner.exporting",
    "ingest": "cellflow.runner.ingest",
    "find_cells": "cellflow.processing.in_memory",
    "measure": "cellflow.processing.in_memory",
    "read_labelled_images": "cellflow.processing.labelled_images",
    "open_run": "cellflow.store.results",
    "run": "cellflow.runner.run",
    "write_report": "cellflow.runner.reporting",
    "make_classifier": "cellflow.plugins.registry",
    "load_classifier": "cellflow.pipeline.model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cellflow' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
