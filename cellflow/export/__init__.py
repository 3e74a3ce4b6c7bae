"""Exporter stages, which write a run's results in other tools' formats."""

from cellflow.hooks import Offer, hookimpl

_EXPORTERS = {
    "csv": "cell_table:CsvExporter",
    "masks": "tiff_masks:MasksExporter",
    "geojson": "geojson:GeoJsonExporter",
    "anndata": "anndata_table:AnnDataExporter",
}


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [
        Offer("exporter", name, f"cellflow.export.{target}") for name, target in _EXPORTERS.items()
    ]
