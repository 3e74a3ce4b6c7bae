"""Commands that start work: run, submit, report and demo."""

import functools
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from cellflow.cli import display, options

_run_options = options.combine_decorators(
    click.argument("inputs", metavar="INPUT...", nargs=-1, required=True),
    click.option(
        "--out", required=True, type=options.PATH, metavar="DIR", help="The run directory."
    ),
    click.option(
        "--model",
        type=options.PATH,
        metavar="NAME|FILE",
        help="A built-in model or a model file, with its pipeline.",
    ),
    options.pipeline_options,
    click.option(
        "--aggregators", metavar="A,B", help="Per-image stages, such as proximity or hotspots."
    ),
    click.option(
        "--regions",
        type=options.PATH,
        metavar="PATH",
        help="Only cells in these regions: GeoJSON or XML, or a directory with a file per image.",
    ),
    click.option(
        "--reset-config",
        is_flag=True,
        help="Ignore the directory's stored options, and use this release's defaults.",
    ),
    click.option(
        "--keep-pixels", is_flag=True, help="Copy the images beside their labels, for napari."
    ),
    options.engine_options,
    options.flag,
    click.option("--on-finish", metavar="COMMAND", help="A shell command to call at the end."),
    click.option("--dry-run", is_flag=True, help="Show the plan, its cost and the job script."),
)


@click.command("run")
@_run_options
def run_inputs(inputs: tuple[str, ...], out: Path, dry_run: bool, **keywords: Any) -> None:
    """Segment, measure and classify files, directories or CSV manifests.

    The same command again resumes, and processes only what is new or changed. Options that are
    left out continue as the run directory has stored them.
    """
    if dry_run:
        _print_estimate(inputs, out, keywords)
        return
    with display.show_progress() as show_status:
        from cellflow.runner.run import run

        status = run(inputs, out, progress=show_status, **keywords).status
    _print_outcome(status, out)


@click.command("submit")
@_run_options
def submit_inputs(inputs: tuple[str, ...], out: Path, dry_run: bool, **keywords: Any) -> None:
    """As run, but detached, so that you can log out."""
    if dry_run:
        _print_estimate(inputs, out, keywords)
        return
    from cellflow.runner.submit import submit

    job = submit(inputs, out, **keywords)
    status_command = f"cellflow status {shlex.quote(str(out))} --watch"
    click.echo(f"submitted as {job}; follow it with: {status_command}")


@click.command("report")
@options.run_directory
@options.flag
@options.executor_options
def update_report(directory: Path, **keywords: Any) -> None:
    """Write DIR/report.html again, with any previews that it lacks."""
    with display.show_progress() as show_status:
        from cellflow.runner.reporting import write_report

        page = write_report(directory, progress=show_status, **keywords)
    click.echo(f"The report is {directory / page.name}")


@click.command("demo")
@click.option("--out", default="demo-results", type=options.PATH, metavar="DIR", show_default=True)
def run_demonstration(out: Path) -> None:
    """Run the model tissue-cells on the stained section that scikit-image ships."""
    with display.show_progress(display.COMPILING) as show_status:
        from cellflow.training.demo import run_demo

        # The progress bar redirects `print`, whereas `click.echo` would overwrite the bar.
        status = run_demo(out, functools.partial(print, flush=True), show_status).status
    _print_outcome(status, out)


def _print_estimate(inputs: tuple[str, ...], out: Path, keywords: dict[str, Any]) -> None:
    spinner = display.show_progress("trying a few tiles (a first run compiles)")
    with spinner if sys.stderr.isatty() else nullcontext():
        from cellflow.runner.estimate import estimate_run

        estimate = estimate_run(inputs, out, **keywords)
    if estimate.note:
        click.echo(display.escape_control_characters(estimate.note))
    click.echo(f"images     {estimate.image_count:,} listed, {estimate.pending_count:,} to process")
    click.echo(f"pixels     {estimate.megapixels:,.1f} Mpx")
    if (hours := estimate.cpu_hours) is not None and estimate.disk_bytes is not None:
        duration = display.format_duration(hours * 3600)
        click.echo(f"CPU hours  about {hours:,.2f} ({duration}), if nothing can be reused")
        copies = ", and the copies of the images" * keywords["keep_pixels"]
        click.echo(f"disk       about {display.format_size(estimate.disk_bytes)}{copies}")
    for line in display.format_failures_by_cause(estimate.failures):
        click.echo(f"will fail  {line}")
    if estimate.job_script:
        click.echo(f"\n{estimate.job_script}")


def _print_outcome(status: display.Status, out: Path) -> None:
    click.echo(f"{display.format_counts(status)}; results are in {out}")
    for note in display.format_notes(status):
        click.echo(note)
    if (page := out / "report.html").is_file():
        click.echo(f"The report is {page}")
    else:
        click.echo("The report could not be written; `cellflow logs` says why", err=True)
    if status["state"] == "failed":
        click.echo("\n".join(["Failed:", *display.format_failures(status)]), err=True)
        raise click.exceptions.Exit(display.EXIT_SOME_FAILED)


COMMANDS = [run_inputs, submit_inputs, update_report, run_demonstration]
