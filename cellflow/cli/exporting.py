"""The `export` and `ingest` commands."""

import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cellflow.cli import display, options
from cellflow.cli.display import exit_if_failed
from cellflow.errors import CellflowError

if TYPE_CHECKING:
    from cellflow.runner.ingest import Ingested

_INGEST_OPTIONS = (
    *("inputs", "out", "mpp", "default_mpp"),
    *("tile_timeout_s", "workers", "cluster", "scheduler"),
)
_PROGRESS_STEPS = 1000


class _ExporterChoice(click.Choice):
    """The installed exporters, which are looked up only for this command."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @property
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        from cellflow.plugins import registry

        return sorted({entry.offer.name for entry in registry.list_entries("exporter")})


@click.command()
@options.run_directory
@click.option("--format", "format_name", required=True, type=_ExporterChoice())
@click.option(
    "--to",
    required=True,
    type=click.Path(),
    help="A file for csv, a .h5ad or .zarr for anndata, a directory for masks and geojson.",
)
@click.option(
    "--measurements",
    metavar="A,B",
    help="Only these features; * matches any text. The default is all, or for geojson the areas.",
)
@click.option(
    "--set", "settings", multiple=True, metavar="FORMAT.KEY=VALUE", help="Set a parameter."
)
def export(
    directory: Path, format_name: str, to: str, measurements: str | None, settings: Sequence[str]
) -> None:
    """Write a run's cells as CSV, TIFF labels, GeoJSON, AnnData or a plugin's format."""
    from cellflow.pipeline.parameters import parse_settings
    from cellflow.runner.exporting import export_run

    by_stage = parse_settings(settings)
    if others := sorted(by_stage.keys() - {format_name}):
        raise CellflowError(f"--set names the stage '{others[0]}', expected '{format_name}'")
    parameters = {"measurements": measurements} | by_stage.get(format_name, {})
    click.echo(f"wrote {export_run(directory, format_name, to, **parameters)}")


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", required=True, type=options.PATH, metavar="DIR", help="For the copies.")
@options.engine_options
def ingest(inputs: tuple[str, ...], out: Path, **run_options: Any) -> None:
    """Copy files, directories or CSV manifests to OME-Zarr 0.5.

    Repeating the command resumes it, and copies only what is new or changed.
    """
    from cellflow.runner import ingest as ingesting

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with click.progressbar(
        length=_PROGRESS_STEPS, file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:

        def show_progress(fraction: float) -> None:
            bar.update(int(fraction * _PROGRESS_STEPS) - bar.pos)

        result = ingesting.ingest(inputs, out, progress=show_progress, **run_options)
    _print_ingest_summary(result, out)


# The other engine options apply only to analysis.
ingest.params = [parameter for parameter in ingest.params if parameter.name in _INGEST_OPTIONS]


def _print_ingest_summary(result: Ingested, out: Path) -> None:
    counts, skipped_count = (
        [f"{len(result.copied):,} images copied"],
        len(result.images) - len(result.copied),
    )
    counts += [f"{skipped_count:,} already there"] * bool(skipped_count)
    counts += [f"{len(result.failures):,} failed"] * bool(result.failures)
    click.echo(f"{', '.join(counts)}; the copies are in {out}")
    for note, count in Counter(result.notes.values()).items():
        click.echo(display.escape_control_characters(f"  in {count:,} of them: {note}"))
    exit_if_failed(result.failures)


COMMANDS = [export, ingest]
