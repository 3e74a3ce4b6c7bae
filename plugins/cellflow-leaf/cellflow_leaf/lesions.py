"""The `lesions` extractor."""

import cv2
import numpy as np

from cellflow.stages import Column, Extractor, make_extractor
from cellflow_leaf.cutout import Cutout, CutoutExtractor
from cellflow_leaf.outline import make_disc
from cellflow_leaf.segmenter import LESION

_SIZES_PER_MILLE = 1, 3, 10


class Lesions(CutoutExtractor):
    """The number, shape, colour and texture of a leaf's lesions. Sizes are leaf fractions."""

    def get_own_columns(self) -> list[Column]:
        return [
            Column("lesion_share", "Share of the leaf that is lesion", image_mean="lesion_share"),
            Column("lesion_count", "Separate lesions"),
            *(
                Column(f"lesion_count_over_{size}", f"Those larger than {size}/1000 of the leaf")
                for size in _SIZES_PER_MILLE
            ),
            Column("lesion_largest", "The largest lesion's share of the leaf"),
            Column("lesion_median", "The median lesion's share of the leaf"),
            Column("lesion_dominance", "The largest lesion's share of all lesion"),
            Column("lesion_edge_share", "Share of lesion pixels that lie on a lesion's edge"),
            Column("lesion_depth", "Mean depth in the leaf, from 0 at its edge to 1 in its middle"),
        ]

    def compute_own_values(self, cutout: Cutout) -> list[float]:
        return compute_lesion_shapes(cutout.leaf, cutout.lesion)

    def get_delegates(self) -> list[Extractor]:
        return [make_extractor(name, regions=(LESION,)) for name in ("colour", "haralick")]


def compute_lesion_shapes(leaf: np.ndarray, lesion: np.ndarray) -> list[float]:
    """Compute the values of `Lesions.get_own_columns` from two boolean masks."""
    statistics = cv2.connectedComponentsWithStats(lesion.view(np.uint8))[2]
    fractions = statistics[1:, cv2.CC_STAT_AREA] / leaf.sum()
    counts = [np.sum(fractions > size / 1000) for size in (0, *_SIZES_PER_MILLE)]
    extent = [fractions.sum(), *counts, fractions.max(initial=0)]
    if not len(fractions):
        return extent + [np.nan] * 4
    inside = cv2.erode(lesion.view(np.uint8), make_disc(1)).sum()
    depth = cv2.distanceTransform(np.pad(leaf, 1).view(np.uint8), cv2.DIST_L1, 3)[1:-1, 1:-1]
    return [
        *extent,
        np.median(fractions),
        fractions.max() / fractions.sum(),
        1 - inside / lesion.sum(),
        depth[lesion].mean() / depth.max(),
    ]
