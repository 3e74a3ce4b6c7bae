"""Fit the networks of the `rgvf` segmenter, and write them to its weights.json.

    python tools/train_weights/fit_rgvf.py [DATA] [--only NAME]...

It sees only the fitted halves of Herlev and of ISBI 2014's real fields.
"""

import argparse
import functools
import itertools
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from cellflow_deep.net import smears
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from cellflow.segment.pap import blobs, candidates, crop, field, polar_grids, rays
from cellflow.segment.pap.mlp import WEIGHTS_PATH, Features, load_mlp, stack_features
from cellflow.segment.pap.polygons import (
    compute_centroids_and_radii,
    fill_polygon,
    resample_outline,
)
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.stages import Patch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import cytology_data as sets

_SMEARS = 600
_ENLARGED_RADIUS_UM = 4.3

Example = tuple[Features, np.ndarray, np.ndarray]
"""Features, whether each sample is positive, and the probability that it is used."""


def resize_pair(
    pixels: np.ndarray, labels: np.ndarray, zoom: float
) -> tuple[np.ndarray, np.ndarray]:
    size = np.rint(np.array(labels.shape[::-1]) * zoom).astype(int).tolist()
    method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
    labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return cv2.resize(pixels, size, interpolation=method), labels


def augment_image(
    pixels: np.ndarray, labels: np.ndarray, zoom: float, rng: np.random.Generator
) -> tuple[Pyramid, np.ndarray]:
    """Apply a random rotation, gamma and noise, resize by `zoom`, and sometimes convert to grey."""
    turns = rng.integers(4)
    pixels, labels = resize_pair(
        np.rot90(pixels, turns).copy(), np.rot90(labels, turns).copy(), zoom
    )
    pixels = 255 * (pixels / np.float32(255)) ** rng.uniform(0.7, 1.4)
    pixels += rng.standard_normal(pixels.shape, np.float32) * rng.choice([0, 0, 1, 3])
    pixels = pixels.clip(0, 255).astype(np.uint8)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if rng.random() < 0.15 else pixels
    return Pyramid(Patch.of(pixels)), labels


def iter_crops(
    data: Path, repeats: int, rng: np.random.Generator
) -> Iterator[tuple[Pyramid, np.ndarray]]:
    """Yield augmented Herlev crops. They are tightly cropped, so some are padded."""
    for cell in load_fitted_crops(data) * repeats:
        pixels, parts = cell.pixels, cell.parts
        if rng.random() < 0.2:
            margins = (rng.uniform(0, 0.25, 4) * np.repeat(parts.shape, 2)).astype(int).tolist()
            background = np.percentile(pixels[parts == 0], 70, axis=0).tolist()
            pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=background)
            parts = cv2.copyMakeBorder(parts, *margins, cv2.BORDER_CONSTANT)
        yield augment_image(pixels, parts, rng.uniform(0.4, 1), rng)


@functools.cache
def load_fitted_crops(data: Path) -> list[sets.Crop]:
    return [cell for cell in sets.load_herlev(data) if cell.fitted]


@functools.cache
def synthesize_smears(data: Path) -> list[smears.Smear]:
    cells = smears.extract_cell_densities(
        (cell.pixels, cell.parts) for cell in load_fitted_crops(data)
    )
    rng = np.random.default_rng(1)
    return [smears.synthesize_smear(cells, rng) for _ in range(_SMEARS)]


def iter_real_fields(
    data: Path, repeats: int, rng: np.random.Generator
) -> Iterator[tuple[Pyramid, np.ndarray, float]]:
    """Yield augmented ISBI fields with their nuclei and an approximate pixel size."""
    for real in [real for real in sets.load_isbi_real(data) if real.fitted] * repeats:
        zoom = np.exp(rng.uniform(-1.2, 0.1))
        yield (
            *augment_image(real.pixels, real.nuclei, zoom, rng),
            sets.ISBI_MPP / zoom * rng.uniform(0.7, 1.2),
        )


def match_outlines(outlines: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label that each outline overlaps most, and their Dice coefficient."""
    areas = np.bincount(labels.ravel(), minlength=2)
    best, scores = np.zeros(len(outlines), int), np.zeros(len(outlines))
    for i, outline in enumerate(outlines):
        top, left = outline.min(axis=0).clip(0).astype(int)
        bottom, right = outline.max(axis=0).clip(0).astype(int) + 1
        window = labels[top:bottom, left:right]
        if window.any():
            mask = np.zeros(window.shape, bool)
            fill_polygon(np.ascontiguousarray(outline), top, left, mask)
            shared = np.bincount(window[mask], minlength=2)
            best[i] = 1 + shared[1:].argmax()
            scores[i] = 2 * shared[best[i]] / (areas[best[i]] + mask.sum() + 1e-9)
    return best, scores


def make_grid_example(
    grid: polar_grids.PolarGrids, masks: Sequence[np.ndarray], samples: float | np.ndarray
) -> Example:
    """Label a grid's samples, and weight each by its area relative to the object's area."""
    points = np.rint(rays.radii_to_offsets(grid.radii) + grid.centres[..., None, None]).astype(int)
    points = points.clip(0, np.array(masks[0].shape)[:, None, None] - 1)
    inside = np.array(
        [mask[down, right] for mask, (down, right) in zip(masks, points, strict=True)]
    )
    area = grid.radii * np.gradient(grid.radii, axis=1)
    fraction = area / ((area * inside).sum(axis=(1, 2), keepdims=True) + area.mean())
    max_fraction = 3 / (inside.sum(axis=(1, 2), keepdims=True) + 30)
    return grid.features, inside, np.minimum(fraction, max_fraction) * samples


def make_convex_outlines(masks: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return the masks' convex hulls, each scaled by a small random factor."""
    hulls = (cv2.convexHull(cv2.findNonZero(mask.view(np.uint8)))[..., ::-1] for mask in masks)
    outlines = np.array([resample_outline(hull.reshape(-1, 2).astype(float), 32) for hull in hulls])
    centres = compute_centroids_and_radii(outlines)[0][:, None]
    return centres + (outlines - centres) * rng.uniform(0.88, 1.06, (len(masks), 1, 1))


def iter_crop_nucleus_examples(data: Path, rng: np.random.Generator) -> Iterator[Example]:
    for pyramid, parts in iter_crops(data, 10, rng):
        if len(found := crop.find_crop_candidates(pyramid)):
            scores = match_outlines(found.outlines, np.uint8(parts == 2))[1]
            is_positive = rng.uniform(0.6, 0.95, len(found)) < scores
            yield (
                candidates.compute_crop_features(found, shape=pyramid.shape),
                is_positive,
                np.where(scores > 0.2, 1, 0.5),
            )


def iter_nucleus_examples(data: Path, rng: np.random.Generator) -> Iterator[Example]:
    for pyramid, parts in iter_crops(data, 6, rng):
        found = crop.find_crop_candidates(pyramid)
        scores = match_outlines(found.outlines, np.uint8(parts == 2))[1]
        if (acceptable := np.flatnonzero(scores > max(0.6, scores.max(initial=0) - 0.12))).size:
            grid = polar_grids.sample_nucleus_grids(
                pyramid, found.outlines[[rng.choice(acceptable)]]
            )
            yield make_grid_example(grid, [parts == 2], 40)
    for pyramid, nuclei, mpp in iter_real_fields(data, 4, rng):
        found = candidates.trace_candidates(pyramid, field.detect_field_blobs(pyramid, mpp=mpp))
        labels, scores = match_outlines(found.outlines, nuclei)
        grid = polar_grids.sample_nucleus_grids(pyramid, found.outlines[scores > 0.6])
        yield make_grid_example(grid, [nuclei == label for label in labels[scores > 0.6]], 12)


def iter_crop_cell_examples(
    data: Path, rng: np.random.Generator, *, second_pass: bool = False
) -> Iterator[Example]:
    for pyramid, parts in iter_crops(data, 10, rng):
        inner = make_convex_outlines([parts == 2], rng)
        grid = polar_grids.sample_crop_grid(pyramid, inner)
        yield make_grid_example(
            polar_grids.sample_crop_grid(pyramid, inner, grid.find_contours())
            if second_pass
            else grid,
            [parts > 0],
            70,
        )


def iter_labelled_fields(
    data: Path, count: int, rng: np.random.Generator
) -> Iterator[tuple[Pyramid, np.ndarray, float | None]]:
    """Yield synthetic and real fields with their nuclei, some without a pixel size."""
    synthetic = [
        (Pyramid(Patch.of(one.pixels)), one.nuclei, smears.MPP)
        for one in synthesize_smears(data)[:count]
    ]
    for pyramid, nuclei, mpp in itertools.chain(
        synthetic, iter_real_fields(data, count // 25, rng)
    ):
        yield pyramid, nuclei, mpp
        if rng.random() < 0.3:
            yield pyramid, nuclei, None
    for cell in load_fitted_crops(data) * (count // 120):
        pyramid, parts = augment_image(cell.pixels, cell.parts, rng.uniform(0.37, 0.48), rng)
        yield pyramid, np.uint8(parts == 2), smears.MPP


def iter_blob_examples(data: Path, rng: np.random.Generator) -> Iterator[Example]:
    """Undersample negatives, since rejecting a nucleus costs more than tracing debris."""
    for pyramid, nuclei, mpp in iter_labelled_fields(data, 200, rng):
        for radius, centres in field.detect_field_blobs(pyramid, mpp=mpp):
            is_positive = (
                match_outlines(
                    candidates.trace_candidates(pyramid, [(radius, centres)]).outlines, nuclei
                )[1]
                > 0.75
            )
            yield (
                blobs.compute_blob_features(pyramid, radius, centres, mpp=mpp),
                is_positive,
                np.where(is_positive, 1, 0.5),
            )


def iter_field_nucleus_examples(data: Path, rng: np.random.Generator) -> Iterator[Example]:
    for pyramid, nuclei, mpp in iter_labelled_fields(data, _SMEARS, rng):
        found = field.find_field_candidates(pyramid, mpp=mpp)
        scores = match_outlines(found.outlines, nuclei)[1]
        features = candidates.compute_field_features(found, background=pyramid.background, mpp=mpp)
        is_positive = scores >= 0.75
        yield features, is_positive, is_positive | (scores < 0.55)
        # Enlarged nuclei are what a screen is for, so missing one costs more.
        yield features, is_positive, is_positive & (found.radii * (mpp or 0) > _ENLARGED_RADIUS_UM)


def iter_field_cell_examples(data: Path, rng: np.random.Generator) -> Iterator[Example]:
    for synthetic in filter(lambda one: one.cells, synthesize_smears(data)):
        pyramid, mpp = (
            Pyramid(Patch.of(synthetic.pixels)),
            smears.MPP * np.exp(rng.uniform(-0.4, 0.15)),
        )
        inner = make_convex_outlines(
            [synthetic.nuclei == i + 1 for i in range(len(synthetic.cells))], rng
        )
        centres = compute_centroids_and_radii(inner)[0]
        order = np.argsort(centres[:, 0])
        grid = polar_grids.sample_field_grids(
            pyramid,
            inner[order],
            field.compute_bisector_proximity(centres[order], mpp=mpp),
            mpp=mpp,
        )
        masks = [synthetic.cells[i] for i in order]
        # Most real cells are large, and most of these are not.
        widths_um = smears.MPP * np.sqrt(np.count_nonzero(masks, axis=(1, 2)))
        # A cell that lies wholly on others would teach that a cell may end anywhere.
        shared = np.sum(masks, axis=0, dtype=np.uint8) > 1
        widths_um *= [shared[mask].mean() < 0.5 for mask in masks]
        yield make_grid_example(grid, masks, 0.7 * widths_um[:, None, None])


NETWORKS = {
    "nucleus in crop": (iter_crop_nucleus_examples, (24,), 0.1),
    "nucleus": (iter_nucleus_examples, (16, 8), 0.01),
    "cell in crop": (iter_crop_cell_examples, (24, 8), 0.01),
    "cell in crop again": (
        functools.partial(iter_crop_cell_examples, second_pass=True),
        (32, 12),
        0.01,
    ),
    "spot in field": (iter_blob_examples, (24, 8), 0.01),
    "nucleus in field": (iter_field_nucleus_examples, (48, 16), 0.05),
    "cell in field": (iter_field_cell_examples, (24, 8), 0.01),
}
"""Each one's examples, hidden layers and weight decay. Later ones build on earlier ones."""


def fit_network(name: str, data: Path) -> dict[str, list]:
    examples, hidden, decay = NETWORKS[name]
    rng, rows, targets = np.random.default_rng(list(NETWORKS).index(name)), [], []
    for features, positive, sampling_probabilities in examples(data, rng):
        used = rng.random(positive.size) < sampling_probabilities.ravel()
        rows.append(stack_features(features).swapaxes(-1, -2).reshape(-1, len(features))[used])
        targets.append(positive.ravel()[used])
    x, y = np.concatenate(rows), np.concatenate(targets)
    mean, spread = x.mean(axis=0), x.std(axis=0) + 1e-6
    x = (x - mean) / spread
    model = MLPClassifier(hidden, alpha=decay, batch_size=512, warm_start=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for rate, epochs in ((5e-3, 14), (1e-3, 6), (2e-4, 3)):
            model.set_params(learning_rate_init=rate, max_iter=epochs).fit(x, y)
    print(f"{name}: {len(y)} samples, {y.mean():.0%} positive, loss {model.loss_:.3f}")
    weights, biases = [w.T for w in model.coefs_], list(model.intercepts_)
    weights[0] = weights[0] / spread
    biases[0] = biases[0] - weights[0] @ mean
    layers = [
        np.column_stack(layer).astype(float).round(4) + 0.0
        for layer in zip(weights, biases, strict=True)
    ]
    return {"features": list(features), "layers": [layer.tolist() for layer in layers]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", action="append", choices=NETWORKS)
    options = parser.parse_args()
    cv2.setNumThreads(0)
    stored = json.loads(WEIGHTS_PATH.read_text()) if WEIGHTS_PATH.exists() else {}
    for name in options.only or NETWORKS:
        stored[name] = fit_network(name, options.data)
        WEIGHTS_PATH.write_text(
            json.dumps(stored).replace("], ", "],\n").replace("}, ", "},\n") + "\n"
        )
        load_mlp.cache_clear()


if __name__ == "__main__":
    main()
