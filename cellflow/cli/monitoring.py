"""Commands that show or control a run, and `inspect`."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cellflow import __version__
from cellflow.cli import display, options
from cellflow.errors import ImageError

_WATCH_INTERVAL_S = 2
_MAX_JOB_OUTPUTS = 5

_MAX_CALIBRATED_SCENES = 8
_CALIBRATION_LABELS = {
    "detected_modality": "modality",
    "bit_depth": "bit depth",
    "white_level": "white",
    "nuclear_channel": "nuclei in",
    "corrected": "corrected",
    "pipeline": "pipeline",
    "pixel_error": "error",
}


@click.command("status")
@options.run_directory
@click.option("--watch", is_flag=True, help="Keep showing it until the run ends.")
@options.as_json
def show_status(directory: Path, watch: bool, as_json: bool) -> None:
    """Show the state and the progress of a run."""
    from cellflow.store.status import read_status

    previous_text = ""
    while True:
        status = read_status(directory)
        is_active = status["state"] in ("queued", "running")
        if not is_active and status.get("defaults_version") != __version__:
            from cellflow.runner.configuration import list_changed_defaults

            status["changed_defaults"] = list_changed_defaults(directory)
        is_last = not (watch and is_active)
        text = json.dumps(status) if as_json else display.format_status(status, brief=not is_last)
        if watch and not as_json and text != previous_text:
            click.clear()
        if as_json or text != previous_text:
            click.echo(previous_text := text)
        if is_last:
            return
        time.sleep(_WATCH_INTERVAL_S)


@click.command("logs")
@options.run_directory
@click.option("--lines", "-n", default=100, type=click.IntRange(1), show_default=True)
def show_logs(directory: Path, lines: int) -> None:
    """Show the end of a run's log, and of its latest batch jobs' output."""
    from cellflow.store import logs
    from cellflow.store.run_directory import RunDirectory

    run_directory = RunDirectory.open(directory)
    for path in [*logs.list_job_outputs(run_directory)[-_MAX_JOB_OUTPUTS:], run_directory.log]:
        if path.exists():
            heading = f"== {path}, last written {time.ctime(path.stat().st_mtime)}"
            output = [heading, *logs.read_last_lines(path, lines)]
            click.echo("\n".join(map(display.escape_control_characters, output)))


@click.command("cancel")
@options.run_directory
def cancel_run(directory: Path) -> None:
    """Stop a run and its jobs. Finished work is kept."""
    from cellflow.runner.cancel import cancel

    click.echo("cancelled" if cancel(directory) else "nothing is running")


@click.command("prune")
@options.run_directory
@click.option(
    "--unreachable-too", is_flag=True, help="Also images whose directory is missing or empty."
)
@click.option(
    "--input", "inputs", multiple=True, metavar="PATH", help="Also all images of this input."
)
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def prune_results(directory: Path, **keywords: Any) -> None:
    """Delete superseded results, and those of images that have left the inputs."""
    from cellflow.runner.prune import prune

    result = prune(directory, **keywords)
    for image in result.removed:
        click.echo(display.escape_control_characters(image))
    verb = "would remove" if keywords["dry_run"] else "removed"
    click.echo(
        f"{verb} {len(result.removed):,} images and "
        f"{result.superseded_count:,} superseded results, which frees "
        f"{display.format_size(result.freed_bytes)}"
    )
    if result.unreachable:
        click.echo(
            f"kept {len(result.unreachable):,} images whose directory is missing or empty and may "
            "only be unmounted; --unreachable-too removes them"
        )


@click.command("inspect")
@click.argument("location", metavar="FILE")
@options.as_json
def inspect_image(location: str, as_json: bool) -> None:
    """Show an image's size, channels, pixel size and calibration."""
    from cellflow.readers.opening import list_scenes
    from cellflow.readers.paths import as_path, make_absolute

    file = as_path(make_absolute(location))
    file.stat()
    images: list[dict[str, Any]] = [
        asdict(info) | {"channels": len(info.channels), "channel_names": info.channels}
        for info in list_scenes(file)
    ]
    for image in images[:_MAX_CALIBRATED_SCENES]:
        image |= _describe_calibration(file, image["scene"])
    if as_json:
        click.echo(json.dumps(images[0] | {"scenes": images}))
        return
    for image in images:
        lines = [
            f"{file.name}#{image['scene']}" if image["scene"] else file.name,
            f"  size        {image['width']} x {image['height']} px, {image['dtype']}",
            f"  channels    {', '.join(image['channel_names'])}",
            "  pixel size  " + (f"{image['mpp']:.4g} µm" if image["mpp"] else "not in the file"),
            f"  levels      {', '.join(f'1/{factor:.3g}' for factor in image['downsamples'])}",
            *(
                f"  {label:<12}{image[key]}"
                for key, label in _CALIBRATION_LABELS.items()
                if image.get(key)
            ),
            *([f"  note        {image['note']}"] if image["note"] else []),
        ]
        click.echo("\n".join(map(display.escape_control_characters, lines)))


def _describe_calibration(file: Path, scene: str) -> dict[str, Any]:
    """Return the calibration, or else the error, since the header is still useful."""
    from cellflow.processing.inspection import inspect_calibration
    from cellflow.readers.opening import open_image
    from cellflow.store.images_table import format_calibration

    try:
        with open_image(file, scene) as source:
            if not source.info.tiled and source.info.height * source.info.width > 2**28:
                return {}  # it would have to be decoded whole
            summary = inspect_calibration(source)
    except ImageError as error:
        return {"pixel_error": str(error)}
    corrected = ", ".join(summary.get("corrected", ()))
    return format_calibration(summary) | {"corrected": corrected, "pipeline": summary["pipeline"]}


COMMANDS = [show_status, show_logs, cancel_run, prune_results, inspect_image]
