"""The `train` and `evaluate` commands."""

import json
from pathlib import Path
from typing import Any

import click

import cellflow
from cellflow.cli import display, options, training_text
from cellflow.cli.display import exit_if_failed

_data_argument = click.argument(
    "data", metavar="DATA...", nargs=-1, required=True, type=options.PATH
)
_shared_options = options.combine_decorators(
    click.option("--classes", metavar="A,B", default="", help="Use only these classes."),
    click.option(
        "--merge", multiple=True, metavar="NAME=A,B", help="Merge classes; * is a wildcard."
    ),
    click.option(
        "--cell-model",
        metavar="NAME|FILE",
        help="With image,diagnosis: a model whose cell classes are pooled too.",
    ),
    click.option(
        "--aggregators",
        metavar="A,B",
        default="",
        help="With image,diagnosis: aggregators whose values are inputs too.",
    ),
    click.option("--seed", default=0, metavar="N", show_default=True, help="For folds and fits."),
    click.option(
        "--match-um",
        default=3.0,
        metavar="UM",
        show_default=True,
        help="Maximum distance from a point to its nucleus's centre.",
    ),
    click.option(
        "--regions",
        type=options.PATH,
        metavar="PATH",
        help="Only cells in these regions, as for run.",
    ),
    click.option(
        "--work", type=options.PATH, metavar="DIR", help="Keep the features here, for reuse."
    ),
    options.pipeline_options,
    options.engine_options,
)


@click.command()
@_data_argument
@click.option("--out", required=True, type=options.PATH, metavar="FILE", help="The model file.")
@click.option("--classifier", metavar="NAME", help="Replace the pipeline's, or the default.")
@click.option(
    "--folds", default=3, metavar="N", show_default=True, help="For the recorded scores; 0 skips."
)
@click.option("--fit-segmenter", is_flag=True, help="Also train the segmenter on DATA's masks.")
@_shared_options
def train(data: tuple[Path, ...], out: Path, **keywords: Any) -> None:
    """Train a model on labelled cells.

    DATA is a directory per class, a CSV of image,class[,group] or image,x,y,class[,group],
    images with masks or QuPath GeoJSON, or a table of features. Of several, a later one corrects
    an earlier. An export from a run brings that run's pipeline. A CSV of image,diagnosis[,group]
    trains a slide classifier.
    """
    with display.show_progress() as show_progress:
        model = cellflow.train(data, out, progress=show_progress, **keywords)
    click.echo(training_text.format_training_result(model.report, model.card, out))
    _exit_on_failures(model.report)


@click.command()
@_data_argument
@click.option("--classifier", metavar="A,B", help="Classifiers to compare on the same folds.")
@click.option("--model", type=options.PATH, metavar="FILE", help="Score a stored model instead.")
@click.option("--folds", default=5, metavar="N", show_default=True, help="Cross-validation folds.")
@click.option(
    "--positive", metavar="A,B", default="", help="The positive classes, for sensitivity."
)
@options.as_json
@click.option(
    "--report",
    type=options.PATH,
    metavar="FILE",
    help="Write an HTML report with the worst errors.",
)
@click.option("--plots", type=options.PATH, metavar="DIR", help="Write PNG plots of the results.")
@_shared_options
def evaluate(data: tuple[Path, ...], as_json: bool, **keywords: Any) -> None:
    """Score classifiers, a model or a segmenter on labelled cells.

    DATA is as for train. Folds are stratified, and keep each group or image together.
    """
    with display.show_progress() as show_progress:
        result = cellflow.evaluate(data, progress=show_progress, **keywords)
    click.echo(
        json.dumps(result, indent=2) if as_json else training_text.format_evaluation_result(result)
    )
    _exit_on_failures(result["data"])


def _exit_on_failures(report: dict[str, Any]) -> None:
    exit_if_failed({failure["image"]: failure["error"] for failure in report["failures"]})


COMMANDS = [train, evaluate]
