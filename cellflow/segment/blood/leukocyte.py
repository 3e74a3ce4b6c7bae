"""Segmentation of one leukocyte, by ELMs that are trained on seeds from its own window.

Lengths are in window pixels. A red cell is about 20 of them wide.
"""

import cv2
import numpy as np

from cellflow.segment.blood.colour import (
    STAINED,
    compute_density,
    compute_otsu,
    estimate_background,
)
from cellflow.segment.blood.elm import ELMEnsemble, compute_pixel_features, fit_whitening
from cellflow.segment.blood.learning import PixelModel
from cellflow.segment.blood.outline import fill_outline, find_best_outline

_NEAR_PX, _FAR_PX = 3.0, 17.0
_FAR_FRACTION = 0.45
_ISOLATED_SOLIDITY = 0.94
_MARGIN_PX = 1.5
_MIN_SEEDS = 100
_BLUENESS = np.array([[0.3, 0.7, -1.15]], np.float32)
_BLUENESS_WEIGHT = 0.35
_CHROMATIN = np.array([[0.25, 0.75, -0.5]], np.float32)
_NUCLEAR_LEVEL = 0.45
_MIN_LOBE_FRACTION = 0.07


class Leukocyte:
    """The window around one cell. `seed` is uint8: 1 on its coarse nucleus, 2 on other nuclei."""

    def __init__(
        self,
        rgb: np.ndarray,
        seed: np.ndarray,
        ensemble: ELMEnsemble,
        model: PixelModel | None = None,
    ) -> None:
        self.ensemble, self.shape = ensemble, seed.shape
        self.densities = compute_density(rgb, estimate_background(rgb))
        self.smooth = cv2.blur(self.densities, (3, 3))
        self.green = cv2.extractChannel(self.smooth, 1)
        self.stained = self.green > STAINED
        self.seed, other_nuclei = seed == 1, seed == 2
        seed_mask = self.seed.view(np.uint8)
        self.hull = cv2.fillConvexPoly(
            np.zeros_like(seed), cv2.convexHull(cv2.findNonZero(seed_mask)), 1
        )
        from_seed = _distance_to(seed_mask)
        self.edge_mask = (from_seed > 1).astype(np.float32)
        self.in_other_cell = (
            _distance_to(other_nuclei.view(np.uint8)) < from_seed
            if other_nuclei.any()
            else other_nuclei
        )
        self.log_density = np.log(np.maximum(self.densities[..., 1], 0) + 0.05)
        rows = compute_pixel_features(self.densities)
        around = np.flatnonzero(seed == 0)[::3]
        self.hidden = ensemble.compute_hidden(
            rows @ fit_whitening(rows.take(around, 0) if len(around) else rows)
        )
        self.model_scores = model.score_pixels(rows).T.reshape(2, *self.shape) if model else None
        self.trust = model.trust if model else 0

    def trace_outline(self) -> np.ndarray:
        """Return the boundary as (x, y), refitted on the confident pixels of a first pass."""
        first = self._blend_with_model(self._score_from_seeds(), 0)
        cell = fill_outline(self._trace_boundary(first, self.hull), self.shape) | self.seed
        second = self._score_cytoplasm(_distance_to(1 - cell) > 1, _distance_to(cell) > _MARGIN_PX)
        return self._trace_boundary(self._blend_with_model(second, 0, 0.5), cell)

    def score_nucleus(self, outline: np.ndarray) -> np.ndarray:
        """Return a float32 plane that is positive on the nucleus inside `outline`."""
        inside = (fill_outline(outline, self.shape).view(bool) & ~self.in_other_cell) | self.seed
        prior = self._blend_with_model(self._score_chromatin(inside), 1)
        confident = (
            np.flatnonzero(inside & (prior > 0.1)),
            np.flatnonzero(inside & (prior < -0.1)),
        )
        score = prior + self.ensemble.fit_predict(self.hidden, *confident).reshape(self.shape)
        score[self.in_other_cell] = -1
        return _remove_small_components(score, inside)

    def _blend_with_model(self, score: np.ndarray, output: int, weight: float = 1) -> np.ndarray:
        """Blend `score` with the supervised model's, if there is one."""
        if self.model_scores is None:
            return score
        return score + weight * self.trust * (self.model_scores[output] - score)

    def _score_from_seeds(self) -> np.ndarray:
        """Score cytoplasm: pixels near the nucleus are positives, distant ones negatives."""
        distance = _distance_to(self.hull)
        isolated = self._find_isolated_cell()
        far = (distance > min(_FAR_PX, _FAR_FRACTION * float(distance.max()))) & ~isolated
        score = self._score_cytoplasm(
            ((distance < _NEAR_PX) | isolated) & self.stained,
            far | ((distance > _NEAR_PX) & ~self.stained),
        )
        return score + _BLUENESS_WEIGHT * self._score_blueness(far)

    def _find_isolated_cell(self) -> np.ndarray:
        """Return the stained component around the nucleus if it is convex, and so a single cell."""
        components = cv2.medianBlur(self.stained.view(np.uint8), 3)
        y, x = divmod(int(self.seed.argmax()), self.shape[1])
        body = np.zeros_like(components)
        for contour in cv2.findContours(components, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            if cv2.pointPolygonTest(contour, (x, y), False) >= 0:
                area, bound = cv2.contourArea(contour), cv2.contourArea(cv2.convexHull(contour))
                if _ISOLATED_SOLIDITY * bound <= area <= 0.6 * body.size:
                    cv2.fillPoly(body, [contour], 1)
        return body.view(bool)

    def _score_cytoplasm(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Score cytoplasm against red cells and background, which get equal weight."""
        outside = outside & ~(self.in_other_cell & self.stained)
        red = np.flatnonzero(outside & self.stained)
        score = self.ensemble.fit_predict(
            self.hidden,
            np.flatnonzero(inside & ~self.seed & ~self.in_other_cell),
            red if len(red) >= _MIN_SEEDS else np.flatnonzero(outside),
            np.flatnonzero(outside & ~self.stained),
        )
        return score.reshape(self.shape)

    def _score_blueness(self, far: np.ndarray) -> np.ndarray:
        """Score from -1 to 1 whether each pixel is bluer than the red cells in `far`."""
        blueness, green = cv2.transform(self.smooth, _BLUENESS), self.green
        red = far & (green > 1.6 * STAINED) & ~self.in_other_cell
        tint = _upper_median(blueness[red] / green[red]) if np.count_nonzero(red) > 50 else -0.3
        return ((blueness - (tint + 0.1) * green - 0.01) / 0.02).clip(-1, 1)

    def _trace_boundary(self, score: np.ndarray, around: np.ndarray) -> np.ndarray:
        score = np.where(self.hull, np.maximum(score, 0.5), score)
        score[self.seed], score[self.in_other_cell] = 1, -1
        moments = cv2.moments(around, True)
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        return find_best_outline(score, self.log_density, self.edge_mask, centre)

    def _score_chromatin(self, inside: np.ndarray) -> np.ndarray:
        """Score from -1 at this cell's median cytoplasm to 1 at its median chromatin."""
        stain = cv2.GaussianBlur(cv2.transform(self.densities, _CHROMATIN), (5, 5), 0.7)
        values = np.sort(stain[inside])
        split = int(np.searchsorted(values, compute_otsu(values)))
        low = float(values[split // 2])
        high = float(values[(split + len(values) - 1) // 2])
        return (2 * ((stain - low) / max(high - low, 1e-3) - _NUCLEAR_LEVEL)).clip(-1, 1)


def _distance_to(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(1 - mask, cv2.DIST_L2, 3)


def _upper_median(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 2])


def _remove_small_components(score: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Remove components much smaller than a lobe, such as granules."""
    mask = (score > 0) & inside
    _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    areas = np.bincount(labels[mask], minlength=1)
    lobes = areas > _MIN_LOBE_FRACTION * areas.sum()
    return np.where(lobes.take(labels), score, np.minimum(score, -0.01))
