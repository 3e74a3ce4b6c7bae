"""Training samples for the stain and fluorescence networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cellflow.stages import Patch
from cellflow_deep.net import fluorescence_augmentation as fluorescence
from cellflow_deep.net import synthesis
from cellflow_deep.net.geometry import Example, compute_median_diameter_px, draw_crop
from cellflow_deep.net.optimization import Sample
from cellflow_deep.net.stain_augmentation import augment_stain, degrade_section
from cellflow_deep.net.targets import compute_targets

_SIDE_PX = 112
_OUTLIER_WEIGHT = 0.3
_MAX_NUCLEUS_PX = 56


def create_example(patch: Patch, labels: np.ndarray, strategy: Any) -> Example:
    """Preprocess an image as `net`'s `strategy` does. Without mpp, the labels set the scale."""
    downsample = (compute_median_diameter_px(labels) or strategy.diameter_px) / strategy.diameter_px
    survey = {}
    if strategy.params.signal == "fluorescence":
        survey["levels"] = strategy.estimate_intensity_range([patch])
    elif patch.mpp:
        downsample = strategy.training_mpp / patch.mpp
    return Example.from_image(strategy.get_pixels(patch, survey), labels, downsample)


@dataclass(frozen=True)
class NucleusSampler:
    """Draws augmented crops from `datasets`, in proportion to `weights`.

    With `working_zoom`, most stain samples are upsampled by that factor, as `net` upsamples its
    input, and some are degraded.
    """

    strategy: Any
    datasets: Sequence[Sequence[Example]]
    weights: Sequence[float]
    rng: np.random.Generator
    working_zoom: float | None = None

    def __call__(self) -> Sample:
        rng, is_stain = self.rng, self.strategy.params.signal == "stain"
        probabilities = np.divide(self.weights, sum(self.weights))
        examples = self.datasets[rng.choice(len(self.datasets), p=probabilities)]
        example = examples[int(rng.integers(len(examples)))]
        # Samples far from the training scale train the LOG_SCALE map.
        is_outlier = rng.random() < (0.08 if is_stain else 0.16)
        if is_outlier:
            zoom = 2 ** (rng.uniform(-1.7, 1.6) if is_stain else rng.uniform(-1.9, 2.2))
        else:
            zoom = 2 ** rng.normal(0.02, 0.18 if is_stain else 0.28)
            if self.working_zoom and rng.random() < 0.7:
                zoom = self.working_zoom * zoom**0.8
        if is_stain:
            pixels, labels, zoom = self._draw_stained(example, zoom)
        else:
            pixels, labels = self._draw_fluorescent(example, zoom)
            pixels = fluorescence.augment_intensity((pixels, labels), rng)
        weight, diameter_px = _OUTLIER_WEIGHT if is_outlier else 1.0, self.strategy.diameter_px
        targets = compute_targets(labels, zoom=zoom, weight=weight, diameter_px=diameter_px)
        return cv2.merge(list(self.strategy.compute_planes(pixels))), targets

    def _draw_stained(self, example: Example, zoom: float) -> tuple[np.ndarray, np.ndarray, float]:
        """Return pixels, labels, and their zoom, which differs from `zoom` for a test pattern."""
        rng, variate = self.rng, self.rng.random()
        if variate < 0.008:
            return synthesis.draw_noise_image(rng, _SIDE_PX), _create_empty_labels(), zoom
        if variate < 0.03:
            zoom = synthesis.draw_log_uniform(rng, *((0.3, 2) if rng.random() < 0.65 else (2, 14)))
            diameter_px = zoom * self.strategy.diameter_px
            labels = synthesis.draw_disc_labels(rng, _SIDE_PX, diameter_px=diameter_px)
            pixels = synthesis.render_stained(labels, rng)
            return pixels, labels if diameter_px < _MAX_NUCLEUS_PX else _create_empty_labels(), zoom
        pixels, labels = draw_crop(example, rng, side=_SIDE_PX, zoom=zoom)
        if self.working_zoom:
            pixels = degrade_section(pixels, rng)
        return *augment_stain(pixels, labels, rng), zoom

    def _draw_fluorescent(self, example: Example, zoom: float) -> fluorescence.LabelledCrop:
        rng, variate, diameter_px = self.rng, self.rng.random(), zoom * self.strategy.diameter_px
        if variate < 0.03:
            noise = synthesis.draw_pixel_noise(rng, (_SIDE_PX, _SIDE_PX))
            return noise * rng.uniform(0, 0.5), _create_empty_labels()
        if variate < 0.05:
            labels = synthesis.draw_disc_labels(rng, _SIDE_PX, diameter_px=diameter_px)
            return synthesis.render_coverage(labels, rng), labels
        if variate < 0.12 and diameter_px > 10:
            return fluorescence.draw_packed_nuclei(rng, _SIDE_PX, diameter_px=diameter_px)
        crop = draw_crop(example, rng, side=_SIDE_PX, zoom=zoom)
        for _ in range(rng.integers(1, 4) if variate > 0.7 else 0):
            other = draw_crop(example, rng, side=_SIDE_PX, zoom=zoom)
            crop = fluorescence.paste_nuclei(crop, other)
        return crop


def _create_empty_labels() -> np.ndarray:
    return np.zeros((2 * _SIDE_PX, 2 * _SIDE_PX), np.int32)
