"""The `cellflow-net` command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cellflow.stages import CellflowError

if TYPE_CHECKING:
    from cellflow_deep.net.tuning import TuningJob

_PATH = click.Path(path_type=Path)
_JOB_PARAMETERS = (
    click.argument("directory", type=_PATH),
    click.option(
        "--signal",
        type=click.Choice(["stain", "fluorescence", "pap"], False),
        default="stain",
        show_default=True,
    ),
    click.option(
        "--out",
        required=True,
        type=click.Path(dir_okay=False, path_type=Path),
        metavar="FILE",
        help="The weights file to write.",
    ),
    click.option(
        "--mpp",
        type=click.FloatRange(0.01, 10),
        metavar="UM",
        help="Micrometres per pixel, overriding the files' pixel size.",
    ),
    click.option(
        "--size",
        type=click.Choice(["small", "medium", "large", "v1"], False),
        default="medium",
        show_default=True,
        help="The shipped stain network to start from.",
    ),
    click.option("--channel", default="nuclear", metavar="NAME", help="As net.channel."),
    click.option(
        "--start", type=_PATH, metavar="FILE", help="Initial weights. Default: the shipped ones."
    ),
)


def _add_job_parameters(command: Any) -> Any:
    for decorator in reversed(_JOB_PARAMETERS):
        command = decorator(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Fine-tune and quantize the weights of cellflow's `net` segmenter."""


@main.command("tune")
@_add_job_parameters
@click.option("--steps", type=click.IntRange(1), default=3000, show_default=True)
def tune_weights(steps: int, **options: Any) -> None:
    """Fine-tune on DIRECTORY, whose images have every nucleus outlined."""
    with _open_job(**options) as job:
        job.tune_weights(steps)


@main.command("quantise")
@_add_job_parameters
def quantize_weights(**options: Any) -> None:
    """Convert weights to 8 bits, which run at least twice as fast. DIRECTORY is as for tune."""
    with _open_job(**options) as job:
        job.quantize_weights()


def _is_onnx_model(path: Path) -> bool:
    import onnx

    with suppress(Exception):  # protobuf has several errors for a foreign file
        return bool(path.stat().st_size < 2**31 and onnx.load(path, "protobuf").graph.node)
    return False


@contextmanager
def _open_job(out: Path, **options: Any) -> Iterator[TuningJob]:
    if not os.access(out.parent, os.W_OK):
        raise click.UsageError(f"cannot write to the directory {out.parent}")
    if out.exists() and out.stat().st_size and not _is_onnx_model(out):
        raise click.UsageError(f"{out} exists and is not a weights file; choose another --out")
    from cellflow_deep.net.tuning import TuningJob  # imports PyTorch

    try:
        yield TuningJob(out=out, log=click.echo, **options)
    except (CellflowError, OSError) as error:
        raise click.UsageError(str(error)) from None
    click.echo(f"wrote {out}; use it with --segmenter net --set net.weights={out}")
