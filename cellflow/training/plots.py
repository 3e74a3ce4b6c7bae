"""PNG plots of an evaluation result. matplotlib is an optional dependency."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellflow.errors import CellflowError
from cellflow.readers import outputs
from cellflow.store import files
from cellflow.training.scoring import RANKING_METRIC

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Result = dict[str, Any]
_MAX_ANNOTATED_CLASSES = 20


def check_plot_directory(directory: Path) -> None:
    """Raise if matplotlib is missing or `directory` cannot be written."""
    if not find_spec("matplotlib"):
        raise CellflowError("--plots needs matplotlib, the extra 'plots': pip install matplotlib")
    parent = next(p for p in (directory.absolute(), *directory.absolute().parents) if p.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise CellflowError(
            f"cannot write plots to {directory}: {parent} is not a writable directory"
        )


def write_plots(result: Result, directory: Path) -> list[Path]:
    """Write one PNG for each section of `result`, and return the paths."""
    import matplotlib

    directory.mkdir(parents=True, exist_ok=True)
    paths, output_index = [], outputs.read_output_index(directory)
    with matplotlib.rc_context({"text.parse_math": False, "axes.axisbelow": True}):
        for name, figure in _create_figures(result):
            paths.append(directory / f"{name}.png")
            if paths[-1].exists() and not outputs.is_recorded_output(paths[-1], output_index):
                raise CellflowError(
                    f"{paths[-1]} exists and is not an earlier plot; move it, or change --plots"
                )
            with files.open_atomic(paths[-1]) as file:
                figure.savefig(file, format="png", dpi=150)
            outputs.record_outputs(paths[-1:])
    return paths


def _create_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    classifiers = result.get("classifiers", [])
    if scored := [each for each in classifiers if "scores" in each]:
        yield "ranking", _plot_ranking(scored)
        yield "recall", _plot_recall(scored, result["classes"])
    for each in scored:
        yield f"confusion-{each['name']}", _plot_confusion(each, result["classes"])
    for result_key, name in (("two_class", "cells"), ("slides", "slides")):
        if classifiers and result_key in classifiers[0]:
            yield f"roc-{name}", _plot_roc(classifiers, result_key, name)
    if result.get("segmentation", {}).get("scores"):
        yield "segmentation", _plot_segmentation(result["segmentation"])


def _create_axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained").subplots()


def _plot_ranking(classifiers: list[Result]) -> Figure:
    axes = _create_axes(6.5, 1.4 + 0.35 * len(classifiers))
    for row, each in enumerate(classifiers):
        folds = each.get("by_fold", {}).get(RANKING_METRIC, [])
        axes.plot(folds, [row] * len(folds), "o", color="0.7", markersize=4)
        axes.plot(each["scores"][RANKING_METRIC], row, "D", color="C0")
    axes.set_yticks(range(len(classifiers)), [each["name"] for each in classifiers])
    axes.set(ylim=(len(classifiers) - 0.5, -0.5), xlabel="Macro F1 (grey: single folds)")
    axes.grid(axis="x", color="0.9")
    return axes.figure


def _plot_recall(classifiers: list[Result], classes: list[str]) -> Figure:
    axes = _create_axes(7.5, min(1.4 + len(classes) * (0.15 + 0.12 * len(classifiers)), 40))
    height = 0.8 / len(classifiers)
    for index, each in enumerate(classifiers):
        rows = np.arange(len(classes)) - 0.4 + (index + 0.5) * height
        axes.barh(rows, [each["recall"][n] or 0 for n in classes], height, label=each["name"])
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlim=(0, 1), ylim=(len(classes) - 0.5, -0.5), xlabel="Recall")
    axes.grid(axis="x", color="0.9")
    axes.figure.legend(loc="outside right upper", frameon=False)
    return axes.figure


def _plot_confusion(classifier: Result, classes: list[str]) -> Figure:
    side = min(3.5 + 0.45 * len(classes), 30)
    axes, counts = _create_axes(side + 1, side), np.array(classifier["confusion"])
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    heatmap = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.figure.colorbar(heatmap, label="Fraction of the true class", shrink=0.8)
    for (row, column), count in (
        np.ndenumerate(counts) if len(classes) <= _MAX_ANNOTATED_CLASSES else ()
    ):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, count, ha="center", va="center", color=colour, size=9)
    axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted", ylabel="True", title=classifier["name"])
    return axes.figure


def _plot_roc(classifiers: list[Result], result_key: str, subject: str) -> Figure:
    axes = _create_axes(5, 5)
    axes.plot([0, 1], [0, 1], ":", color="0.7")
    for each in classifiers:
        if (rates := each[result_key])["auc"] is not None:
            label = f"{each['name']} (AUC {rates['auc']:.3f})"
            [line] = axes.plot(*np.transpose(rates["roc"]), label=label)
            axes.plot(1 - rates["specificity"], rates["sensitivity"], "o", color=line.get_color())
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", title=f"Positive {subject}")
    axes.legend(*axes.get_legend_handles_labels(), loc="lower right", frameon=False)
    return axes.figure


def _plot_segmentation(segmentation: Result) -> Figure:
    names, images = list(segmentation["scores"]), segmentation["by_image"].values()
    axes = _create_axes(6.5, 1.4 + 0.45 * len(names))
    values = [[image[name] for image in images if name in image] for name in names]
    axes.boxplot(values, orientation="horizontal", tick_labels=names, widths=0.6)
    axes.set(xlim=(-0.02, 1.02), xlabel="Score per image", title=segmentation["segmenter"])
    axes.invert_yaxis()
    return axes.figure
