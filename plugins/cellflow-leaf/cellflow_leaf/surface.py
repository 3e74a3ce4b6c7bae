"""The `leaf-surface` extractor."""

import itertools

import numpy as np

from cellflow.stages import Column, Extractor, make_extractor
from cellflow_leaf.cutout import Cutout, CutoutExtractor
from cellflow_leaf.outline import blur_within_mask
from cellflow_leaf.segmenter import LEAF, rgb_to_lab

_SIGMAS_PX = 1, 2, 4, 8, 16
_AXES = "lightness", "a", "b"
_PAIRS = list(itertools.combinations(range(3), 2))
_MIN_SPREAD = 1e-2
_MOMENTS = {
    "spread": "log of the standard deviation",
    "skew": "cube root of the skewness",
    "tails": "log of 1 plus the kurtosis",
}


class LeafSurface(CutoutExtractor):
    """The colour and texture of the whole leaf, which also show spots too faint to outline."""

    def get_own_columns(self) -> list[Column]:
        measures = [
            (f"{a}_{m}", f"{m_text} of {a}") for m, m_text in _MOMENTS.items() for a in _AXES
        ]
        for first, second in itertools.combinations(_AXES, 2):
            measures.append((f"{first}_with_{second}", f"correlation of {first} with {second}"))
        return [
            Column(f"leaf_band{sigma}_{name}", f"Detail that a blur of {sigma} px removes: {text}")
            for sigma in _SIGMAS_PX
            for name, text in measures
        ]

    def compute_own_values(self, cutout: Cutout) -> list[float]:
        return compute_band_moments(rgb_to_lab(cutout.rgb, 1), cutout.leaf)

    def get_delegates(self) -> list[Extractor]:
        return [
            make_extractor("colour", regions=(LEAF, "green")),
            make_extractor("haralick", regions=(LEAF,)),
            make_extractor("clbp", regions=(LEAF,), points=8, radii_px=(1, 2, 4)),
        ]


def compute_band_moments(lab: np.ndarray, leaf: np.ndarray) -> list[float]:
    """Return the moments of difference-of-Gaussians bands. Spots skew the band of their size."""
    blurs = [lab, *(blur_within_mask(lab, leaf, sigma) for sigma in _SIGMAS_PX)]
    values = []
    for finer, coarser in itertools.pairwise(blur[leaf].T.astype(float, "C") for blur in blurs):
        spread = (finer - coarser).std(axis=1) + _MIN_SPREAD
        band = (finer - coarser) / spread[:, None]
        squared = band * band
        values += [*np.log(spread), *np.cbrt((squared * band).mean(axis=1))]
        values += [*np.log1p((squared * squared).mean(axis=1))]
        values += [(band[i] * band[j]).mean() for i, j in _PAIRS]
    return values
