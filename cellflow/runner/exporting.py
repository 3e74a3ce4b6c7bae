"""Export a run directory's results, including its saved corrections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.export.destination import run_exporter
from cellflow.pipeline.parameters import build_stage, load_stage
from cellflow.plugins import registry
from cellflow.runner.corrections import apply_corrections
from cellflow.store.results import open_run


def export_run(
    folder: str | Path,
    format: str,
    to: str | Path,
    *,
    measurements: str | Sequence[str] | None = None,
    **parameters: Any,
) -> Path:
    """Write a run's results with an installed exporter.

    Saved corrections are applied first, unless a run is using the directory.

    Parameters
    ----------
    folder : str or Path
        The run directory.
    format : str
        The exporter's name: "csv", "masks", "geojson", "anndata" or a plugin's.
    to : str or Path
        The output file or directory. Only an earlier export of the same format is replaced.
    measurements : str or sequence of str, optional
        The feature columns to write, as names or patterns such as "nucleus_*".
    **parameters
        Other parameters of the exporter.

    Returns
    -------
    Path
        The file or directory that was written.
    """
    exporter_class = load_stage(registry.find_stage("exporter", format))
    if measurements is not None:
        if "measurements" not in exporter_class.model_fields:
            raise CellflowError(f"the format '{format}' has no measurements; omit --measurements")
        patterns = measurements.split(",") if isinstance(measurements, str) else measurements
        parameters["measurements"] = list(filter(None, map(str.strip, patterns)))
    exporter = build_stage(format, exporter_class, parameters)
    apply_corrections(folder)
    run = open_run(folder)
    exporter.fetch()
    exporter.setup()
    return run_exporter(exporter, run, to)
