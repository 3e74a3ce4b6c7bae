"""The strategies that segment nuclei in one forward pass: stains and fluorescence."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from cellflow.segment.expansion import resolve_length_px
from cellflow.segment.membrane import MembraneSegmenter
from cellflow.segment.net import inputs
from cellflow.segment.net.cache import PatchCache
from cellflow.segment.net.grid import NetworkGrid, compute_block_px
from cellflow.segment.net.instances import DecodingParams, label_nuclei
from cellflow.segment.net.network import Prediction
from cellflow.segment.net.parameters import SignalStrategy
from cellflow.segment.net.pooling import pool_features
from cellflow.segment.net.scale import ScaleEstimator
from cellflow.stages import Cells, ImageError, Masks, Patch, Survey

_MIN_DIAMETER_PX, _MAX_DIAMETER_PX = 3, 512
_PREDICTIONS = PatchCache[Prediction]()
_SCALES = PatchCache[tuple[float | None, float]]()


class NucleusStrategy(SignalStrategy):
    """Resamples a patch to the network's scale, and decodes the five maps into nuclei."""

    diameter_px: ClassVar[float]
    """The typical nuclear diameter at the training scale."""
    default_decoding: ClassVar[DecodingParams]
    """The post-processing for a weights file that stores none."""

    @abstractmethod
    def get_pixels(self, patch: Patch, survey: Survey) -> np.ndarray:
        """Return the patch's pixels in the form that is resampled for the network."""

    @staticmethod
    @abstractmethod
    def compute_planes(pixels: np.ndarray) -> np.ndarray:
        """Convert resampled pixels to float32 input planes."""

    @abstractmethod
    def estimate_nucleus_px(self, samples: Sequence[Patch]) -> float | None:
        """Estimate the nuclear diameter from the pixels alone. None if there are no nuclei."""

    def _estimate_diameter_px(self, samples: Sequence[Patch], survey: Survey) -> float | None:
        images = [self.get_pixels(sample, survey) for sample in samples]
        downsample = self.scale_estimator.estimate_downsample(images)
        return downsample and downsample * self.diameter_px

    @property
    def scale_estimator(self) -> ScaleEstimator:
        return ScaleEstimator(self.network, self.compute_planes)

    def get_regions(self) -> tuple[str, ...]:
        return MembraneSegmenter.regions(self.params)

    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        config = self.network.config
        halo_px = (config.radius_px + config.margin_px) * survey["block_px"] / config.stride_px
        return math.ceil(halo_px) + self.params.get_cell_halo_px(mpp, survey)

    def segment_patch(self, patch: Patch, survey: Survey) -> Cells:
        decoding = self.network.config.decoding or self.default_decoding
        decoding = replace(decoding, min_score=self.params.min_score or decoding.min_score)
        maps = self.predict_patch(patch, survey).maps
        nuclei = label_nuclei(maps, self.create_grid(patch, survey), decoding)
        return self.params.build_cells(nuclei, patch, survey)

    def create_grid(self, patch: Patch, survey: Survey) -> NetworkGrid:
        stride_px = self.network.config.stride_px
        return NetworkGrid(patch.shape, patch.origin, survey["block_px"], stride_px)

    def predict_patch(self, patch: Patch, survey: Survey) -> Prediction:
        pixels, grid = self.get_pixels(patch, survey), self.create_grid(patch, survey)
        return self.network.predict_image(pixels, grid, self.compute_planes)

    def _get_requested_downsample(self, mpp: float | None) -> float | None:
        """Return the downsample that `diameter_um` or `diameter_px` implies, if either is set."""
        params = self.params
        diameter_px = resolve_length_px("diameter", params.diameter_um, params.diameter_px, mpp)
        if diameter_px and not _MIN_DIAMETER_PX <= diameter_px <= _MAX_DIAMETER_PX:
            raise ImageError(
                f"diameter_um is {diameter_px:.1f} pixels in this image, and must be from "
                f"{_MIN_DIAMETER_PX} to {_MAX_DIAMETER_PX}; check the pixel size"
            )
        return diameter_px / self.diameter_px or None


class StainStrategy(NucleusStrategy):
    """Sections stained with haematoxylin."""

    diameter_px = 11
    default_decoding = DecodingParams(edge_logit=-0.25, min_score=0.33)
    training_mpp: ClassVar[float] = 0.5
    close_zoom: ClassVar[float] = 4 / 3
    _max_close_mpp: ClassVar[float] = 0.35

    compute_planes = staticmethod(inputs.compute_stain_planes)

    @property
    def shipped_name(self) -> str:
        return "stain" if self.params.size == "v1" else f"stain-v2-{self.params.size}"

    @property
    def has_embedding(self) -> bool:
        """Whether the weights are shipped ones with a feature output."""
        return self.params.size != "v1" and not self.params.weights

    def get_pixels(self, patch: Patch, survey: Survey) -> np.ndarray:
        pixels = inputs.get_rgb_pixels(patch, self.params.channel)
        # The v2 networks are trained to reject colourless objects as dust or carbon.
        return inputs.tint_purple(pixels) if survey.get("is_grey") else pixels

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        mpp = samples[0].mpp
        survey: dict[str, Any] = {}
        if self.has_embedding:
            survey["is_grey"] = all(inputs.is_grey(self.get_pixels(s, {})) for s in samples)
        downsample = self._get_requested_downsample(mpp) or (mpp and self.training_mpp / mpp)
        if not downsample:
            key = self.network, self.params.channel, len(samples)
            estimate = partial(self._estimate_scale, samples)
            nucleus_px, downsample = _SCALES.get_or_compute(samples[0], key, estimate)
            survey["nucleus_px"] = nucleus_px
        survey |= self.params.survey_cells(samples, downsample * self.diameter_px)
        zoom = self._select_zoom(downsample * samples[0].scale)
        stride_px = self.network.config.stride_px
        return survey | {"block_px": compute_block_px(downsample / zoom, stride_px)}

    def estimate_nucleus_px(self, samples: Sequence[Patch]) -> float | None:
        return self._estimate_diameter_px(samples, {})

    def _estimate_scale(self, samples: Sequence[Patch]) -> tuple[float | None, float]:
        """Return the nuclear diameter, and the sample pixels per pixel of `training_mpp`."""
        nucleus_px = self.estimate_nucleus_px(samples)
        downsample = nucleus_px / self.diameter_px if nucleus_px else 1
        if downsample < 1:  # upsampled, small nuclei can be mistaken for dust
            images = [self.get_pixels(sample, {}) for sample in samples]
            if not self.scale_estimator.is_upsampling_useful(images, downsample):
                return nucleus_px, 1
        return nucleus_px, downsample

    def predict_patch(self, patch: Patch, survey: Survey) -> Prediction:
        """Run the network once per patch, for both the segmenter and the `embedding` extractor."""
        grid = self.create_grid(patch, survey)
        key = self.network, self.params.channel, grid, survey.get("is_grey")
        predict = partial(super().predict_patch, patch, survey)
        return _PREDICTIONS.get_or_compute(patch, key, predict)

    def compute_radius_px(self, survey: Survey) -> int:
        """Return the distance in patch pixels beyond which a pixel affects no output."""
        config = self.network.config
        return math.ceil(config.radius_px * survey["block_px"] / config.stride_px)

    def embed_masks(self, patch: Patch, masks: Masks, survey: Survey) -> np.ndarray:
        """Return a row of the embedding for each mask. Requires `has_embedding`."""
        features = self.predict_patch(patch, survey).features
        assert features is not None
        grid = self.create_grid(patch, survey)
        return pool_features(features, grid, masks, self.network.projection)

    def _select_zoom(self, scan_downsample: float) -> float:
        """Return the upsampling factor relative to `training_mpp`."""
        if self.params.look != "auto":
            return self.close_zoom if self.params.look == "close" else 1
        if working_mpp := self.network.config.working_mpp:
            return self.training_mpp / working_mpp
        # Weights of format 1 upsample only fine scans.
        return self.close_zoom if scan_downsample >= self.training_mpp / self._max_close_mpp else 1


class FluorescenceStrategy(NucleusStrategy):
    """Bright nuclei on a dark field."""

    diameter_px = 18
    default_decoding = DecodingParams(edge_logit=0, min_score=0.4)
    _default_diameter_um: ClassVar[float] = 10

    compute_planes = staticmethod(inputs.compute_fluorescence_planes)

    def validate_parameters(self) -> None:
        if self.params.size in ("small", "large"):
            raise ValueError(f"size='{self.params.size}' applies only to signal='stain'")

    def get_pixels(self, patch: Patch, survey: Survey) -> np.ndarray:
        intensity_range = inputs.IntensityRange(*survey["levels"])
        return inputs.normalize_intensity(patch.channel(self.params.channel), intensity_range)

    def estimate_intensity_range(self, samples: Sequence[Patch]) -> inputs.IntensityRange:
        planes = [sample.channel(self.params.channel) for sample in samples]
        return inputs.estimate_intensity_range(planes, samples[0].appearance.full_scale)

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        mpp, intensity_range = samples[0].mpp, self.estimate_intensity_range(samples)
        survey: dict[str, Any] = {"levels": intensity_range}
        downsample = self._get_requested_downsample(mpp)
        if downsample is None:
            survey["nucleus_px"] = nucleus_px = self._estimate_diameter_px(samples, survey)
            default_px = self._default_diameter_um / mpp if mpp else self.diameter_px
            downsample = (nucleus_px or default_px) / self.diameter_px
            if intensity_range.is_faint:  # upsampled, noise can be mistaken for nuclei
                downsample = max(downsample, 1)
        survey |= self.params.survey_cells(samples, downsample * self.diameter_px)
        return survey | {"block_px": compute_block_px(downsample, self.network.config.stride_px)}

    def estimate_nucleus_px(self, samples: Sequence[Patch]) -> float | None:
        return self._estimate_diameter_px(
            samples, {"levels": self.estimate_intensity_range(samples)}
        )
