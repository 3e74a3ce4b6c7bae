"""The embeddings of Pap cells and leukocytes, by a network that takes one crop per cell."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import cv2
import numpy as np

from cellflow.features.embedding.base import Embedder
from cellflow.segment.net.network import get_shipped_path, load_network
from cellflow.segment.net.stage import Net
from cellflow.stages import CELL, NUCLEUS, Cells, Column, Masks, Patch, Survey

CROP_SIDE_PX, EMBEDDING_WIDTH = 96, 128
PAP_CENTRE_MPP, PAP_MPP_GROWTH = 0.4, 0.22
"""A Pap crop's pixel size at its centre, and the increase in mean pixel size towards its edge."""
BLOOD_CROP_DIAMETERS = 1.5
"""The side of a leukocyte's crop, in diameters of the cell."""

_AXIS = np.arange(CROP_SIDE_PX) - (CROP_SIDE_PX - 1) / 2
_GRID = np.stack(np.meshgrid(_AXIS, _AXIS), axis=-1)
_PAP_OFFSETS_UM = _GRID * (
    PAP_CENTRE_MPP
    + PAP_MPP_GROWTH * np.linalg.norm(_GRID, axis=-1, keepdims=True) / (CROP_SIDE_PX / 2)
)
_DEFAULT_CROP_MPP, _CROP_SIDE_LIMITS_UM = 0.18, (12, 120)
"""A single-cell image without a pixel size is assumed to be from a 40x microscope camera."""
_BLOOD_HALO_UM, _BLOOD_HALO_PX = 12, 160
_MAX_AMBIGUOUS_LOGIT = 1.5
_BATCH_SIZE = 32


class CropEmbedder(Embedder):
    """Runs the shipped network `NAME-embedding` on a white-balanced RGB crop of each cell."""

    name: ClassVar[str]
    region: ClassVar[str]
    """The region that centres the crop, if the cells have it."""

    @abstractmethod
    def iter_crops(self, rgb: np.ndarray, masks: Masks, survey: Survey) -> Iterator[np.ndarray]:
        """Yield a uint8 crop for each of `masks`, none of which is empty."""

    @abstractmethod
    def is_ambiguous(self, values: np.ndarray) -> np.ndarray:
        """Return for each embedding whether three more forward passes are worth their time."""

    def list_columns(self) -> list[Column]:
        return [
            Column(
                f"embedding_{self.name}_{index:03}", f"Feature {index} of the {self.name} network"
            )
            for index in range(EMBEDDING_WIDTH)
        ]

    def embed_cells(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        masks = cells.masks.get(self.region, next(iter(cells.masks.values())))
        rows = np.flatnonzero(np.isfinite(masks.centroids()[:, 0]))
        crops = self.iter_crops(patch.to_rgb8(), masks.take(rows), survey)
        values = np.full((len(cells), EMBEDDING_WIDTH), np.nan, np.float32)
        for index, batch in enumerate(itertools.batched(crops, _BATCH_SIZE, strict=False)):
            start = index * _BATCH_SIZE
            values[rows[start : start + _BATCH_SIZE]] = self.embed_crops(np.stack(batch))
        return values

    def embed_crops(self, crops: np.ndarray) -> np.ndarray:
        """Return each crop's embedding, averaged over four rotations if it is ambiguous."""
        network = load_network(get_shipped_path(f"{self.name}-embedding", "int8"))
        values = network.predict_batch(crops)
        if len(rows := np.flatnonzero(self.is_ambiguous(values))):
            for turns in (1, 2, 3):
                values[rows] += network.predict_batch(np.rot90(crops[rows], turns, (1, 2)))
            values[rows] /= 4
        return values


class PapEmbedder(CropEmbedder):
    """Crops are 60 µm wide and foveated: finest at the nucleus, and coarser in the cytoplasm."""

    name, region = "pap", NUCLEUS

    def is_ambiguous(self, values: np.ndarray) -> np.ndarray:
        normal, low_grade, high_grade, other = values[:, :4].T
        logits = np.logaddexp(low_grade, high_grade) - np.logaddexp(normal, other)
        return np.abs(logits) < _MAX_AMBIGUOUS_LOGIT

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        framing = getattr(self.segmenter, "framing", "auto")
        survey = Net(signal="pap", framing=framing).survey(samples)
        if "mpp" in survey:
            return survey
        side_um = np.clip(_DEFAULT_CROP_MPP * survey["crop_px"], *_CROP_SIDE_LIMITS_UM)
        return {"mpp": samples[0].mpp or float(side_um / survey["crop_px"])}

    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        return math.ceil((_PAP_OFFSETS_UM.max() + 2) / survey["mpp"]) + 1

    def iter_crops(self, rgb: np.ndarray, masks: Masks, survey: Survey) -> Iterator[np.ndarray]:
        rgb = _prevent_aliasing(rgb, PAP_CENTRE_MPP / survey["mpp"])
        offsets = _quantize_coordinates(_PAP_OFFSETS_UM / survey["mpp"])
        for x, y in _quantize_coordinates(masks.centroids()[:, ::-1]).tolist():
            points = cv2.add(offsets, (x, y, 0, 0))  # ten times as fast as NumPy's broadcasting
            yield cv2.remap(rgb, points, None, cv2.INTER_LINEAR, borderValue=(255,) * 3)


class BloodEmbedder(CropEmbedder):
    """Crops are scaled to the cell, so they need no pixel size."""

    name, region = "blood", CELL

    def is_ambiguous(self, values: np.ndarray) -> np.ndarray:
        """Leukocytes are so sparse that the rotations cost little beside the segmentation."""
        return np.ones(len(values), bool)

    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        return math.ceil(_BLOOD_HALO_UM / mpp) if mpp else _BLOOD_HALO_PX

    def iter_crops(self, rgb: np.ndarray, masks: Masks, survey: Survey) -> Iterator[np.ndarray]:
        for centroid, (_, mask) in zip(masks.centroids(), masks, strict=True):
            side = BLOOD_CROP_DIAMETERS * 2 * math.sqrt(np.count_nonzero(mask) / math.pi)
            spacing = side / CROP_SIDE_PX
            radius = math.ceil(side / 2 + 2 * spacing) + 1
            corner = np.maximum(centroid.astype(int) - radius, 0)
            bottom, right = centroid.astype(int) + radius + 1
            window = _prevent_aliasing(rgb[corner[0] : bottom, corner[1] : right], spacing)
            points = _quantize_coordinates((centroid - corner)[::-1] + spacing * _GRID)
            yield cv2.remap(window, points, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def _prevent_aliasing(rgb: np.ndarray, spacing_px: float) -> np.ndarray:
    return cv2.GaussianBlur(rgb, None, 0.35 * spacing_px) if spacing_px > 1.25 else rgb


def _quantize_coordinates(coordinates: np.ndarray) -> np.ndarray:
    """Round to 1/32 px, so that float32 sums are exact and do not depend on the tile's origin."""
    return (np.rint(coordinates * 32) / 32).astype(np.float32)
