"""The checks of a reader."""

import functools
import math
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from cellflow.errors import ImageError
from cellflow.readers.signatures import compute_signature
from cellflow.stages import Reader, Source
from cellflow.testing import sample_images
from cellflow.testing.base import (
    CheckSkipped,
    ContractViolation,
    StageChecks,
    TimedTask,
    are_close,
    assert_contract,
    measure_throughput,
)

_SHAPE = 150, 210
_WINDOW_PX = 1024
_TRUNCATED_BYTES = 1 << 24


class ReaderChecks(StageChecks):
    CHECK_NAMES = (
        *("parameters", "declared_info", "empty_input", "one_pixel", "dtypes", "deterministic"),
        *("unchanged_input", "worker", "tiling", "speed"),
    )

    @cached_property
    def file(self) -> Path:
        if self.example is not None:
            return Path(self.example).absolute()
        return self._write_sample_file(sample_images.draw_brightfield(*_SHAPE))

    def _write_sample_file(self, pixels: np.ndarray) -> Path:
        """Write `pixels` in the reader's format, or skip the check if `_WRITERS` lacks it."""
        suffixes = self.suffixes or ([Path(self.example).suffix] if self.example else [])
        for suffix in filter(_WRITERS.__contains__, suffixes):
            path = Path(tempfile.mkdtemp(dir=self.directory), f"sample{suffix}")
            _WRITERS[suffix](path, pixels)
            return path
        reason = "the checks cannot write this file format"
        raise CheckSkipped(reason if self.example else f"{reason}; give an example")

    def make_task(self) -> Callable[[Any], Any]:
        return functools.partial(_read_first_scene, self.file)

    def _open_first_scene(self) -> closing[Source]:
        return closing(self.stage.open(self.file, self.stage.scenes(self.file)[0].scene))

    def check_parameters(self) -> None:
        """No parameter is required, and the suffixes are in lower case and start with a dot."""
        super().check_parameters()
        for suffix in self.suffixes:
            assert_contract(
                suffix == suffix.lower() and suffix[:1] == ".",
                f"the suffix '{suffix}' must be in lower case and start with a dot",
            )

    def check_declared_info(self) -> None:
        """Each scene and level has the size, channels and type that `scenes` declares."""
        infos = self.stage.scenes(self.file)
        assert_contract(infos, "scenes() found no image in the example")
        assert_contract(
            len({info.scene for info in infos}) == len(infos), "two scenes share a name"
        )
        for info in infos[:4]:
            assert_contract(info.downsamples[0] == 1, "downsamples must start with 1")
            assert_contract(
                info.mpp is None or info.mpp > 0, "mpp must be positive, or None if unknown"
            )
            with closing(self.stage.open(self.file, info.scene)) as source:
                assert_contract(
                    source.info == info, "open() and scenes() describe the image differently"
                )
                for level, factor in enumerate(info.downsamples):
                    pixels = source.read(0, 0, _WINDOW_PX, _WINDOW_PX, level)
                    sides = (min(side / factor, _WINDOW_PX) for side in (info.height, info.width))
                    shape, tolerance = (*sides, len(info.channels)), (bool(level), bool(level), 0)
                    fits = (
                        pixels.ndim == 3
                        and (abs(np.subtract(pixels.shape, shape)) <= tolerance).all()
                    )
                    assert_contract(
                        fits, f"read() returned the shape {pixels.shape}, which contradicts {info}"
                    )
                    assert_contract(
                        pixels.dtype.name == info.dtype,
                        f"read() returned {pixels.dtype}, but scenes() declares {info.dtype}",
                    )

    def check_empty_input(self) -> None:
        """An empty or non-image file raises ImageError; a truncated one raises no other error."""
        try:
            example = self.file
        except CheckSkipped:
            if not self.suffixes:
                raise
            example = Path(f"absent{self.suffixes[0]}")
        damaged = Path(tempfile.mkdtemp(dir=self.directory), example.name)
        for content in b"", b"These are notes, and no image.\n" * 40:
            if example.is_dir():
                damaged.mkdir(exist_ok=True)
            (damaged / "notes" if example.is_dir() else damaged).write_bytes(content)
            with suppress(ImageError):
                _read_first_scene(damaged, self.stage)
                raise ContractViolation("a file that holds no image must raise ImageError")
        if example.is_file():
            with example.open("rb") as file:
                damaged.write_bytes(file.read(min(example.stat().st_size // 2, _TRUNCATED_BYTES)))
            with suppress(ImageError):
                _read_first_scene(damaged, self.stage)

    def check_one_pixel(self) -> None:
        """A one-pixel image is read back unchanged."""
        self._assert_round_trip(sample_images.draw_brightfield(1, 1))

    def check_dtypes(self) -> None:
        """RGB and 16-bit greyscale images are read back unchanged."""
        self._assert_round_trip(sample_images.draw_brightfield(*_SHAPE))
        self._assert_round_trip(sample_images.draw_fluorescence(*_SHAPE) * np.uint16(257))

    def _assert_round_trip(self, pixels: np.ndarray) -> None:
        path = self._write_sample_file(pixels)
        try:
            read = _read_first_scene(path, self.stage)[1]
        except ImageError:
            if self.example is None:
                raise
            raise CheckSkipped("the reader accepts only a variant of this format") from None
        assert_contract(
            are_close(pixels, read),
            f"{pixels.dtype} pixels of shape {pixels.shape} were read back changed",
        )

    def check_unchanged_input(self) -> None:
        """Reading modifies neither the file nor its directory."""
        # A new file, because the earlier checks have already read the example.
        file = (
            self.file
            if self.example
            else self._write_sample_file(sample_images.draw_brightfield(*_SHAPE))
        )
        before = compute_signature(str(file)), sorted(file.parent.iterdir())
        _read_first_scene(file, self.stage)
        after = compute_signature(str(file)), sorted(file.parent.iterdir())
        assert_contract(
            after == before,
            "the reader modified the file or its directory; archives may be read-only",
        )

    def check_tiling(self) -> None:
        """Windows and bands agree with the whole, and are clipped to the image."""
        with self._open_first_scene() as source:
            height, width = source.info.height, source.info.width
            top, left = max(height - _WINDOW_PX, 0), max(width - _WINDOW_PX, 0)
            whole = source.read(top, left, height - top, width - left)
            rows, columns = whole.shape[0] // 3 + 1, whole.shape[1] // 2 + 1
            for y in range(0, whole.shape[0], rows):
                for x in range(0, whole.shape[1], columns):
                    window = top + y, left + x, rows, columns
                    agrees = are_close(source.read(*window), whole[y : y + rows, x : x + columns])
                    assert_contract(
                        agrees, f"read{window} differs from the same window of a larger read"
                    )
            if not (top or left):
                assert_contract(
                    are_close(np.concatenate(list(source.bands(rows))), whole),
                    "bands() differs from read()",
                )

    def check_speed(self) -> str:
        """The run time is at most linear in the number of pixels."""

        def make_timed_task(scale: int) -> TimedTask:
            file, repeats = self.file, math.isqrt(scale)
            if self.example is None:
                file = self._write_sample_file(
                    np.tile(sample_images.draw_brightfield(*_SHAPE), (repeats, repeats, 1))
                )
            task = functools.partial(_read_first_scene, file, self.stage)
            return task, math.prod(task()[1].shape[:2]) / 1e6

        return measure_throughput(make_timed_task, "megapixels")


def _read_first_scene(path: Path, reader: Reader) -> list[Any]:
    infos = reader.scenes(path)
    assert_contract(infos, "scenes() must raise ImageError, not return an empty list")
    with closing(reader.open(path, infos[0].scene)) as source:
        return [infos, np.array(source.read(0, 0, _WINDOW_PX, _WINDOW_PX))]


def _squeeze_channel(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _write_ome_zarr(path: Path, pixels: np.ndarray) -> None:
    import zarr

    axes = [{"name": name} for name in "cyx"]
    pyramid = {"axes": axes, "datasets": [{"path": "0"}]}
    group = zarr.open_group(path, mode="w", attributes={"ome": {"multiscales": [pyramid]}})
    group.create_array("0", data=pixels.transpose(2, 0, 1), chunks=(3, 128, 128))


_WRITERS: dict[str, Callable[[Path, np.ndarray], Any]] = {
    ".tif": lambda path, pixels: tifffile.imwrite(path, _squeeze_channel(pixels), tile=(64, 64)),
    ".png": lambda path, pixels: Image.fromarray(_squeeze_channel(pixels)).save(path),
    ".npy": lambda path, pixels: np.save(path, _squeeze_channel(pixels)),
    ".zarr": _write_ome_zarr,
}
