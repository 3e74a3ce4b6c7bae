"""Overlap scores of a segmentation against the images' ground-truth outlines."""

import collections
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellflow.errors import ImageError
from cellflow.segment.given import rasters
from cellflow.stages import CELL, NUCLEUS, Patch
from cellflow.store.labels import get_layer_name
from cellflow.store.results import Run, get_label_window
from cellflow.training.datasets import ground_truth
from cellflow.training.datasets.measurement import MeasuredImage, Measurements

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiSet

type Scores = dict[str, float]


def score_segmentation(measurements: Measurements, regions: tuple[str, ...]) -> dict[str, Any]:
    """Average the scores of the images that have outlines. A failed image scores 0."""
    open_labels = functools.lru_cache(maxsize=2)(_open_label_array)
    scored: list[tuple[MeasuredImage, Scores]] = []
    scored_regions, failures = {NUCLEUS, CELL}.intersection(regions), []
    for image in sorted(measurements.done, key=lambda image: image.masks_path):
        if not ground_truth.has_outlines(image.labelled_image):
            continue
        try:
            patch = ground_truth.read_outlined_patch(image.labelled_image)
        except ImageError as error:
            failures.append({"image": image.record.image, "error": str(error)})
            continue
        window = get_label_window(image.record).to_slices()
        predicted = {
            region: open_labels(image.directory.root, image.partition_name, region)[window]
            for region in scored_regions
        }
        scored.append((image, _score_image(patch, predicted, image.load_rois())))
    zeros = dict.fromkeys((name for _, scores in scored for name in scores), 0.0)
    scored += [
        (i, zeros) for i in measurements.failed if ground_truth.has_outlines(i.labelled_image)
    ]
    by_class = collections.defaultdict(list)
    for image, scores in scored:
        if class_name := image.labelled_image.main_cell_class:
            by_class[class_name].append(scores)
    return {
        "images": len(scored),
        "scores": _average_scores([scores for _, scores in scored]),
        "by_class": {name: _average_scores(by_class[name]) for name in sorted(by_class)},
        "by_image": dict(sorted((image.record.image, scores) for image, scores in scored)),
        "failures": failures,
    }


def compute_dice(true: np.ndarray, predicted: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean masks, or 1 if both are empty."""
    total = np.count_nonzero(true) + np.count_nonzero(predicted)
    return 2 * np.count_nonzero(true & predicted) / total if total else 1.0


def compute_instance_scores(true: np.ndarray, predicted: np.ndarray) -> Scores:
    """Return F1 and panoptic quality at IoU > 0.5, and the aggregated Jaccard index (AJI)."""
    foreground = (true > 0) | (predicted > 0)
    if not foreground.any():
        return {"f1": 1.0, "pq": 1.0, "aji": 1.0}
    true, predicted = (
        np.searchsorted(np.union1d(labels, [0]), labels)
        for labels in (true[foreground], predicted[foreground])
    )
    true_areas, predicted_areas = np.bincount(true), np.bincount(predicted)
    overlap = (true > 0) & (predicted > 0)
    pair_keys = true[overlap] * len(predicted_areas) + predicted[overlap]
    pairs, intersections = np.unique(pair_keys, return_counts=True)
    true_ids, predicted_ids = np.divmod(pairs, len(predicted_areas))
    unions = true_areas[true_ids] + predicted_areas[predicted_ids] - intersections
    iou = intersections / unions
    object_count = len(true_areas) + len(predicted_areas) - 2

    # The AJI pairs each true object with its highest-IoU prediction; unpaired objects add to
    # the denominator.
    order = np.argsort(-iou, kind="stable")
    best = order[np.unique(true_ids[order], return_index=True)[1]]
    unpaired_area = np.delete(true_areas, [0, *true_ids]).sum()
    unpaired_area += np.delete(predicted_areas, [0, *predicted_ids[best]]).sum()
    return {
        "f1": float(2 * (iou > 0.5).sum() / object_count),
        "pq": float(2 * iou[iou > 0.5].sum() / object_count),
        "aji": float(intersections[best].sum() / (unions[best].sum() + unpaired_area)),
    }


def _open_label_array(run_path: Path, partition_name: str, region: str) -> Any:
    return Run(run_path).open_label_array(partition_name, get_layer_name(region))


def _score_image(patch: Patch, predicted: dict[str, np.ndarray], rois: RoiSet | None) -> Scores:
    """Scribbles label pixels, not objects, so they give only Dice, on the labelled pixels."""
    nuclei, cells = ground_truth.read_label_images(patch)
    if cells is None:
        truth = (nuclei > 0) * rasters.NUCLEUS_VALUE
    else:
        truth = ground_truth.read_semantic_mask(patch)
    is_labelled = truth != rasters.UNLABELLED
    is_dense = is_labelled.all()
    if rois and is_dense:
        excluded = _mask_cells_outside_rois(nuclei, cells, rois)
        nuclei, truth = nuclei * ~excluded, np.where(excluded, rasters.BACKGROUND, truth)
    elif rois:
        is_labelled[is_labelled] = rois.find_innermost(np.argwhere(is_labelled)) >= 0
    truth, in_nucleus = truth[is_labelled], predicted[NUCLEUS][is_labelled] > 0
    scores = {"dice_nucleus": compute_dice(truth == rasters.NUCLEUS_VALUE, in_nucleus)}
    if cells is not None and CELL in predicted:
        in_cell = predicted[CELL][is_labelled] > 0
        in_cytoplasm = in_cell & ~in_nucleus
        scores["dice_cell"] = compute_dice(truth != rasters.BACKGROUND, in_cell)
        scores["dice_cytoplasm"] = compute_dice(truth == rasters.CYTOPLASM_VALUE, in_cytoplasm)
    return scores | compute_instance_scores(nuclei, predicted[NUCLEUS]) if is_dense else scores


def _mask_cells_outside_rois(
    nuclei: np.ndarray, cells: np.ndarray | None, rois: RoiSet
) -> np.ndarray:
    """Return the pixels of the true cells whose nuclear centroid is in no ROI."""
    labels = nuclei if cells is None else np.where(nuclei, nuclei, cells)
    ids, id_count = nuclei[nuclei > 0], labels.max() + 1
    sums = np.stack([np.bincount(ids, axis, id_count) for axis in np.nonzero(nuclei)], axis=1)
    centroids = sums / np.bincount(ids, minlength=id_count).clip(1)[:, None]
    return (rois.find_innermost(centroids) < 0)[labels] & (labels > 0)


def _average_scores(rows: list[Scores]) -> Scores:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
