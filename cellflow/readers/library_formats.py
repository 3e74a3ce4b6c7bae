"""Thin readers on optional libraries, for LIF, MCD, iSyntax, VSI, ZVI and some BIF files."""

import functools
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.errors import ImageError
from cellflow.readers import pixel_size
from cellflow.readers.planes import Block, Plane, split_alpha
from cellflow.readers.scene import (
    Scene,
    SceneReader,
    Series,
    join_scene_name,
    select_specimen_scenes,
)
from cellflow.readers.signatures import load_cached
from cellflow.readers.validation import (
    check_block,
    check_file_size,
    check_plane_count,
    import_extra,
    make_corrupt_error,
    wrap_decode_errors,
)

# The libraries' file handles are shared through the header cache, and are not thread-safe.
_read_lock = threading.Lock()


class _LibraryPlane(Plane):
    """`read_window(top, left, height, width)` returns the channels last, then any alpha."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        read_window: Callable[..., Any],
        *,
        tiled: bool = True,
    ) -> None:
        self.height, self.width, self.channel_count = shape
        self.dtype, self._read_window = np.dtype(dtype), read_window
        self.tiled, self.block_height = tiled, 1 if tiled else self.height

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        with _read_lock, wrap_decode_errors(f"the region at x {left}, y {top}"):
            window = self._read_window(top, left, height, width)
            pixels = np.array(window, self.dtype, order="C").reshape(height, width, -1)
        return split_alpha(pixels) if pixels.shape[2] > self.channel_count else Block(pixels)


def _create_frame_plane(shape: Sequence[int], dtype: Any, read_frame: Callable[[], Any]) -> Plane:
    """Return a plane that decodes its whole frame for each window."""
    check_block(shape[0] * shape[1], shape[2] * np.dtype(dtype).itemsize)

    def read_window(top: int, left: int, height: int, width: int) -> Any:
        return read_frame()[top : top + height, left : left + width]

    return _LibraryPlane(shape, dtype, read_window, tiled=False)


class _LibraryReader(SceneReader):
    needs_local_file = True

    @staticmethod
    @abstractmethod
    def read_scenes(path: Path) -> Sequence[Scene]:
        """Parse the header. The result is cached."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return load_cached(self.read_scenes, path)


class LifReader(_LibraryReader):
    """Leica LIF, with a scene for each series, mosaic tile and time point."""

    @staticmethod
    def read_scenes(path: Path) -> Sequence[Scene]:
        images = import_extra("liffile", "lif").LifFile(path).images
        return select_specimen_scenes([Series(_read_lif_image(i), i.name) for i in images])


def _read_lif_image(image: Any) -> list[Scene]:
    if image.is_flim or image.dims[-3 if "S" in image.dims else -2 :][:2] != ("Y", "X"):
        return []  # raw photon data, a line scan or an x-z section
    sizes, coords = image.sizes, image.coords
    if image.memory_block.size < image.nbytes:
        raise make_corrupt_error(f"the file is truncated in the series '{image.name}'")
    shape = sizes["Y"], sizes["X"], sizes.get("S", 1)
    scene_axes = [axis for axis in sorted(sizes) if axis not in ("C", "Z", "Y", "X", "S")]
    check_plane_count(math.prod(sizes.values()) // math.prod(shape))
    x, y = (abs(coords[axis][1] - coords[axis][0]) if axis in coords else 0 for axis in "XY")
    channels = image.xml_element.findall("./Data/Image/ImageDescription/Channels/*")
    bit_depth = max(int(channel.get("Resolution")) for channel in channels)

    def create_plane(**indices: int) -> Plane:
        indices = {axis: index for axis, index in indices.items() if axis in sizes}
        return _create_frame_plane(shape, image.dtype, functools.partial(image.frame, **indices))

    scenes = []
    for position in np.ndindex(*(sizes[axis] for axis in scene_axes)):
        indices = dict(zip(scene_axes, position, strict=True))
        level = [
            [create_plane(C=channel, Z=z, **indices) for z in range(sizes.get("Z", 1))]
            for channel in range(sizes.get("C", 1))
        ]
        name = join_scene_name(*(f"{axis.lower()}{index}" for axis, index in indices.items()))
        names, spacing = list(map(str, coords.get("C", ()))), pixel_size.from_size(x, y, "m")
        scenes.append(Scene([level], name, names, spacing, (), bit_depth, keep_names="C" in sizes))
    return scenes


class McdReader(_LibraryReader):
    """Imaging mass cytometry MCD, with a scene for each acquisition."""

    @staticmethod
    def read_scenes(path: Path) -> Sequence[Scene]:
        file = import_extra("readimc", "mcd").MCDFile(path)
        with file:
            acquisitions = [each for slide in file.slides for each in slide.acquisitions]

        def read_frame(acquisition: Any) -> np.ndarray:
            with file:
                return file.read_acquisition(acquisition).transpose(1, 2, 0)

        scenes = []
        for index, acquisition in enumerate(acquisitions):
            start, end = (int(acquisition.metadata[f"Data{key}Offset"]) for key in ("Start", "End"))
            if start >= end:
                continue  # planned but never ablated
            shape = acquisition.height_px, acquisition.width_px, acquisition.num_channels
            check_file_size(shape[0] * shape[1], end - start)
            plane = _create_frame_plane(
                shape, np.float32, functools.partial(read_frame, acquisition)
            )
            metals = zip(acquisition.channel_labels, acquisition.channel_names, strict=True)
            names = [
                f"{label}_{metal}" if label and metal not in label else label or metal
                for label, metal in metals
            ]
            x, y = acquisition.pixel_size_x_um or 0, acquisition.pixel_size_y_um or 0
            notes = (acquisition.description,) if acquisition.description else ()
            scenes.append(
                Scene([[[plane]]], f"s{index}", names, pixel_size.from_size(x, y, "um"), notes)
            )
        return scenes


class ISyntaxReader(_LibraryReader):
    """Philips iSyntax."""

    @staticmethod
    def read_scenes(path: Path) -> Sequence[Scene]:
        library = import_extra("isyntax", "isyntax")
        with path.open("rb") as file:
            if b"DPUfsImport" not in file.read(1024):  # the C parser is not given arbitrary bytes
                raise make_corrupt_error("the file has no iSyntax header")
        slide = library.ISyntax.open(path)

        def read_window(level: int, top: int, left: int, height: int, width: int) -> np.ndarray:
            return slide.read_region(left, top, width, height, level)

        spacing = pixel_size.from_size(slide.mpp_x, slide.mpp_y, "um")
        return [_create_rgb_pyramid(slide.level_dimensions, read_window, spacing)]


def read_fastslide_scenes(path: Path) -> list[Scene]:
    """Read a Ventana BIF whose tile joints have a direction that OpenSlide rejects."""
    slide = import_extra("fastslide", "fastslide").FastSlide.from_file_path(path)

    def read_window(level: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        return slide.read_region((left, top), level, (width, height)).to_interleaved().numpy()

    spacing = pixel_size.from_size(slide.mpp[0], slide.mpp[1], "um")
    return [_create_rgb_pyramid(slide.level_dimensions, read_window, spacing)]


def _create_rgb_pyramid(
    sizes: Sequence[tuple[int, int]], read_window: Callable[..., Any], spacing: pixel_size.Spacing
) -> Scene:
    planes = (
        _LibraryPlane((height, width, 3), np.uint8, functools.partial(read_window, level))
        for level, (width, height) in enumerate(sizes)
        if width and height
    )
    return Scene([[[plane]] for plane in planes], spacing=spacing)


class SlideIoReader(_LibraryReader):
    """Olympus VSI and Zeiss ZVI, with a scene for each scan and time point."""

    @staticmethod
    def read_scenes(path: Path) -> Sequence[Scene]:
        slideio = import_extra("slideio", "slideio")
        # Without its data directory a VSI still opens, and has only an overview.
        directory = path.with_name(f"_{path.stem}_")
        if path.suffix.lower() == ".vsi" and not directory.is_dir():
            raise ImageError(
                f"the directory '{directory.name}', which holds the VSI's pixels, is missing; copy "
                "it too or, if the image has none, export it as OME-TIFF"
            )
        slide = slideio.open_slide(str(path), "AUTO")
        images = map(slide.get_scene, range(slide.num_scenes))
        return select_specimen_scenes(
            [Series(_read_slideio_image(slide, i), i.name) for i in images]
        )


def _read_slideio_image(slide: Any, image: Any) -> list[Scene]:
    channel_count, time_count = image.num_channels, image.num_t_frames
    check_plane_count(time_count * image.num_z_slices)
    sizes = [image.get_zoom_level_info(level).size for level in range(image.num_zoom_levels)]
    shapes = [(size.height, size.width, channel_count) for size in sizes]

    def read_window(owner: Any, level: int, time: int, z: int, *window: int) -> np.ndarray:
        top, left, height, width = window
        read = functools.partial(image.read_block_from_level, level) if sizes else image.read_block
        return read((left, top, width, height), slices=(z, z + 1), frames=(time, time + 1))

    def create_plane(level: int, shape: Sequence[int], time: int, z: int) -> Plane:
        # The planes hold `slide`, because collecting it closes its scenes.
        read = functools.partial(read_window, slide, level, time, z)
        return _LibraryPlane(shape, image.get_channel_data_type(0), read)

    names = [image.get_channel_name(channel) for channel in range(channel_count)]
    spacing = pixel_size.from_size(image.resolution[0], image.resolution[1], "m")
    scenes = []
    for time in range(time_count):
        levels = [
            [[create_plane(level, shape, time, z) for z in range(image.num_z_slices)]]
            for level, shape in enumerate(shapes or [(*image.size[::-1], channel_count)])
        ]
        bit_depth = image.get_channel_significant_bits(0)
        scenes.append(Scene(levels, f"t{time}" * (time_count > 1), names, spacing, (), bit_depth))
    return scenes
