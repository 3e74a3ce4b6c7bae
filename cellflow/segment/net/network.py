"""Load a weights file and run it on one thread with ONNX Runtime."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from cellflow.errors import CellflowError
from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.instances import DecodingParams

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
FORMAT_VERSION = 2
FEATURE_STRIDE_PX = 4
PLANES_INPUT, RGB_INPUT = "planes", "colours"
"""Stored names of a graph's input: float32 (n, channel, y, x), or uint8 RGB (n, y, x, 3)."""
# 10 million pixels hold a default tile at 0.375 µm/px, for which a second band costs 12% more time.
_BAND_PIXELS = {PLANES_INPUT: 2_700_000, RGB_INPUT: 10_000_000}


@dataclass(frozen=True)
class NetworkConfig:
    """The JSON object under "config" in a file's metadata. The defaults describe format 1.

    Input sides must be multiples of `stride_px`, and no output depends on an input pixel further
    away than `radius_px`. A tile's halo adds `margin_px` for the cells that cross its boundary.
    `working_mpp` is the pixel size to run at. A feature output times `feature_scale` gives the
    activations, which `projection` (feature + 1, column) maps to the embedding; its last row is
    the bias.
    """

    stride_px: int = 8
    radius_px: int = 64
    margin_px: int = 8
    working_mpp: float | None = None
    decoding: DecodingParams | None = None
    feature_scale: float = 1.0
    projection: tuple[tuple[float, ...], ...] = ()


class Prediction(NamedTuple):
    """float32 `maps` (map, y / 2, x / 2), and `features` (y / 4, x / 4, feature) or None."""

    maps: np.ndarray
    features: np.ndarray | None


class Network:
    """An ONNX Runtime session, with the `signal` and `config` of the file's metadata."""

    def __init__(self, path: Path) -> None:
        # Unless this is set before the import, ONNX Runtime stores a device id and uploads events.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False  # it would cache a buffer for every input shape
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(
                path.read_bytes(), options, ["CPUExecutionProvider"]
            )
            self._input_name = self._session.get_inputs()[0].name
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.signal, version = metadata["signal"], int(metadata["cellflow_format"])
            if version <= FORMAT_VERSION:
                self.config = _parse_config(metadata.get("config"))
        except Exception:  # ONNX Runtime's errors have no common base class
            raise CellflowError(f"{path} is not a weights file written by cellflow-net") from None
        if version > FORMAT_VERSION:
            raise CellflowError(
                f"{path} has weights format {version}, and this cellflow reads up to "
                f"{FORMAT_VERSION}; upgrade cellflow"
            )

    @functools.cached_property
    def projection(self) -> np.ndarray:
        """`config.projection` for the feature output as it is stored, without its scale."""
        projection = np.array(self.config.projection, np.float32)
        projection[:-1] *= self.config.feature_scale
        return projection

    def predict_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Return the first output for a batch in the graph's own input layout."""
        return self._run_session(inputs)[0]

    def predict_image(
        self,
        pixels: np.ndarray,
        grid: NetworkGrid,
        to_planes: Callable[[np.ndarray], np.ndarray],
    ) -> Prediction:
        """Resample `pixels` on `grid` and run the network, in bands that bound its memory.

        `to_planes` converts a band for a graph that takes float32 planes.
        """
        pixels = grid.resample_input(pixels)
        (height, width), stride = pixels.shape[:2], self.config.stride_px
        overlap = -(-self.config.radius_px // stride) * stride
        band_count = -(-height * width // _BAND_PIXELS[self._input_name])
        band_count = min(band_count, -(-height // (4 * overlap)))
        band_height = -(-height // (band_count * stride)) * stride
        maps, features = [], []
        for top in range(0, height, band_height):
            start = max(top - overlap, 0)
            band = pixels[start : top + band_height + overlap]
            band = band if self._input_name == RGB_INPUT else to_planes(band)
            band_maps, *band_features = (output[0] for output in self._run_session(band[None]))
            first, end = top - start, top - start + band_height
            maps.append(band_maps[:, first // 2 : end // 2])
            rows = slice(first // FEATURE_STRIDE_PX, end // FEATURE_STRIDE_PX)
            features += [output[rows] for output in band_features]
        return Prediction(_join_bands(maps, 1), _join_bands(features, 0) if features else None)

    def _run_session(self, inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input_name: np.ascontiguousarray(inputs)})


def _parse_config(text: str | None) -> NetworkConfig:
    return TypeAdapter(NetworkConfig).validate_json(text) if text else NetworkConfig()


def _join_bands(bands: list[np.ndarray], axis: int) -> np.ndarray:
    return np.concatenate(bands, axis) if len(bands) > 1 else bands[0]


def get_shipped_path(name: str, precision: str = "float32") -> Path:
    """Return the path of the shipped weights `name`, in "int8" or "float32"."""
    return WEIGHTS_DIRECTORY / (f"{name}.int8.onnx" if precision == "int8" else f"{name}.onnx")


@functools.lru_cache(8)
def load_network(path: Path, digest: str | None = None) -> Network:
    """Load a file once per process. `digest` distinguishes files that have had the same path."""
    return Network(path)
