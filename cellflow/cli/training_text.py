"""Terminal output of `train` and `evaluate`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellflow.cli.display import escape_control_characters

if TYPE_CHECKING:
    from cellflow.pipeline.model import ModelCard

type Result = dict[str, Any]
_SCORES = {
    "macro_f1": "macro F1",
    "accuracy": "accuracy",
    "g_mean": "G-mean",
    "kappa": "kappa",
    "auc": "AUC",
}
_RATES = {
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auc": "AUC",
}
_OVERLAPS = {"f1": "F1", "pq": "PQ", "aji": "AJI"}
_MAX_MATRIX_CLASSES = 30
_MAX_COUNT_ROWS = 20


def format_training_result(report: Result, card: ModelCard, out: Path) -> str:
    lines = _format_data_summary(report)
    if segmenter := report.get("segmenter"):
        lines.append(f"Trained {segmenter['name']} on the masks of {segmenter['images']:,} images")
    # A slide classifier's summary has the same keys as these of a cell classifier.
    summary = report.get("diagnosis") or {
        "classifier": card.classifier,
        "counts": card.counts,
        **card.scores,
    }
    if summary["counts"]:
        recalls = summary.get("recall")
        rows = [
            [name, f"{count:,}", *([_format_score(recalls[name])] if recalls else [])]
            for name, count in summary["counts"].items()
        ]
        header = [*_get_row_titles(report), *(["recall"] if recalls else [])]
        lines += ["", *_format_table(header, rows), ""]
    if "folds" in summary:
        scores = ", ".join(f"{name} {_format_score(summary[key])}" for key, name in _SCORES.items())
        lines.append(f"{summary['classifier']}, {summary['folds']} folds: {scores}")
    if rates := report.get("two_class"):
        scores = ", ".join(f"{title} {_format_score(rates[key])}" for key, title in _RATES.items())
        lines.append(
            escape_control_characters(f"{', '.join(rates['positive'])} against the rest: {scores}")
        )
    if card.classes and card.pipeline and not card.needs_mpp and "diagnosis" not in report:
        lines.append(
            "The images have no pixel size, so the model is valid only at their magnification. "
            "To use it at any other, train with --mpp"
        )
    return "\n".join([*lines, f"The model is in {out}"])


def format_evaluation_result(result: Result) -> str:
    sections = [_format_data_summary(result["data"])]
    if "segmentation" in result:
        sections.append(_format_segmentation(result["segmentation"]))
    classifiers = result.get("classifiers", [])
    if classifiers and "scores" in classifiers[0]:
        sections += [
            _format_ranking(result),
            _format_recalls(result),
            _format_confusion(classifiers[0], result["classes"]),
        ]
    if classifiers and "counts" in classifiers[0]:
        sections.append(_format_counts(classifiers[0], result["classes"]))
    if classifiers and "two_class" in classifiers[0]:
        subject = _get_row_titles(result["data"])[1].capitalize()
        positive = ", ".join(classifiers[0]["two_class"]["positive"])
        sections.append(
            [
                escape_control_characters(f"{subject}; positive: {positive}"),
                *_format_rates(classifiers, "two_class"),
            ]
        )
    if classifiers and "slides" in classifiers[0]:
        slides = classifiers[0]["slides"]
        title = f"{slides['count']:,} slides; positive: {', '.join(slides['positive'])}"
        title += f"; {slides['without_cells']:,} more have no cell" * bool(slides["without_cells"])
        sections.append([escape_control_characters(title), *_format_rates(classifiers, "slides")])
    if "report" in result:
        sections.append([f"The report is {result['report']}"])
    elif classifiers:
        sections.append(["--report FILE.html adds curves and the worst errors"])
    if result.get("plots"):
        sections.append([f"Plots are in {Path(result['plots'][0]).parent}"])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _get_row_titles(report: Result) -> list[str]:
    return ["diagnosis", "slides"] if "slides" in report else ["class", "cells"]


def _format_data_summary(report: Result) -> list[str]:
    titles = {
        "slides": "diagnosed slides",
        "cells": "labelled cells",
        "images": "images",
        "groups": "groups",
        "features": "features",
    }
    lines = [", ".join(f"{report[key]:,} {name}" for key, name in titles.items() if key in report)]
    if "pipeline" in report:
        lines.append(
            escape_control_characters(
                "Pipeline {pipeline}, segmenter {segmented_by}".format(**report)
            )
        )
    if "points" in report:
        lines.append(
            "{points_matched:,} of {points:,} points have a cell: recall {recall:.3f}".format(
                **report
            )
        )
    if count := report.get("points_outside"):
        lines.append(f"{count:,} points lie outside their images; x and y must be in pixels")
    if count := report.get("images_without_cell"):
        lines.append(f"{count:,} images gave no cell")
    if count := report.get("images_with_several_cells"):
        lines.append(f"{count:,} images gave several cells, of which the main one is used")
    return [
        *filter(None, lines),
        *(escape_control_characters(f"Note: {note}") for note in report["notes"]),
    ]


def _format_ranking(result: Result) -> list[str]:
    def format_cell(each: Result, key: str) -> str:
        spread = f" ± {_format_score(each['spread'][key])}" if "spread" in each else ""
        return _format_score(each["scores"][key]) + spread

    rows = [
        [each["name"], *(format_cell(each, key) for key in _SCORES)]
        for each in result["classifiers"]
    ]
    title = (
        f"{result['folds']} folds, ± one standard deviation" if "folds" in result else "The model"
    )
    return [title, *_format_table(["classifier", *_SCORES.values()], rows)]


def _format_recalls(result: Result) -> list[str]:
    classifiers, counts = result["classifiers"], result["data"]["counts"]
    rows = [
        [name, f"{counts[name]:,}", *(_format_score(each["recall"][name]) for each in classifiers)]
        for name in result["classes"]
    ]
    return [
        "Recall",
        *_format_table(
            [*_get_row_titles(result["data"]), *(each["name"] for each in classifiers)], rows
        ),
    ]


def _format_confusion(classifier: Result, classes: list[str]) -> list[str]:
    if len(classes) > _MAX_MATRIX_CLASSES:
        return ["The confusion matrix is too wide to print; --json and --plots have it"]
    numbers = [str(number) for number in range(1, len(classes) + 1)]
    rows = [
        [f"{number:>{len(numbers[-1])}} {name}", *map(str, counts)]
        for number, name, counts in zip(numbers, classes, classifier["confusion"], strict=True)
    ]
    title = f"Confusion matrix of {classifier['name']}"
    return [title, *_format_table(["true \\ predicted", *numbers], rows)]


def _format_counts(classifier: Result, classes: list[str]) -> list[str]:
    """Tabulate predicted against true counts, for the images with the largest differences."""
    if len(classes) > _MAX_MATRIX_CLASSES:
        return []
    counts = classifier["counts"]
    pairs = {
        image: list(zip(each["predicted"], each["true"], strict=True))
        for image, each in counts["by_image"].items()
    }
    worst = sorted(pairs, key=lambda image: -sum(abs(a - b) for a, b in pairs[image]))
    confusion = classifier["confusion"]
    totals = zip(map(sum, zip(*confusion, strict=True)), map(sum, confusion), strict=True)
    rows = [*((image, pairs[image]) for image in sorted(worst[:_MAX_COUNT_ROWS])), ("all", totals)]
    cells = [[image, *(f"{a:,} / {b:,}" for a, b in values)] for image, values in rows]
    cells.append(["mean error of fraction", *map(_format_score, counts["fraction_error"].values())])
    title = f"Predicted / true counts of {classifier['name']}"
    if len(worst) > _MAX_COUNT_ROWS:
        title += f", in the {_MAX_COUNT_ROWS} worst of {len(worst):,} images; --json has all"
    return [title, *_format_table(["image", *classes], cells)]


def _format_rates(classifiers: list[Result], result_key: str) -> list[str]:
    rows = [
        [each["name"], *(_format_score(each[result_key][key]) for key in _RATES)]
        for each in classifiers
    ]
    return _format_table(["classifier", *_RATES.values()], rows)


def _format_segmentation(result: Result) -> list[str]:
    keys = list(result["scores"])
    titles = [_OVERLAPS.get(key) or key.replace("dice_", "Dice ") for key in keys]
    scores_by_group = [("all", result["scores"]), *result["by_class"].items()]
    rows = [
        [name, *(_format_score(scores.get(key)) for key in keys)]
        for name, scores in scores_by_group
    ]
    title = f"Segmentation by {result['segmenter']}, mean over {result['images']:,} images"
    return [title, *_format_table(["images", *titles], rows)]


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Left-align the first column, and right-align the others."""
    cells = [list(map(escape_control_characters, row)) for row in (header, *rows)]
    first, *rest = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, row, rest, strict=True)])
        for name, *row in cells
    ]
