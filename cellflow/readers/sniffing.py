"""The readers for TIFF, PNG, JPEG and BMP, which choose a decoder by content and not by suffix."""

from collections.abc import Sequence
from pathlib import Path

from cellflow.readers.raster import read_raster_scene
from cellflow.readers.scene import Scene, SceneReader
from cellflow.readers.signatures import load_cached

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class TiffReader(SceneReader):
    """SVS, NDPI, QPTIFF, Philips, OME-TIFF, ImageJ TIFF, and tiled or plain TIFF."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return load_cached(_read_tiff, path) or RasterReader().find_scenes(path)


class RasterReader(SceneReader):
    """PNG, JPEG and BMP."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        with path.open("rb") as file:
            if not file.read(4).startswith(_TIFF_MAGIC):
                return [read_raster_scene(path, file)]
        return load_cached(_read_tiff, path)


def _read_tiff(path: Path) -> list[Scene]:
    """Return the scenes of a TIFF file, or [] for any other file.

    Only TIFF is cached, because the scene of a PNG, JPEG or BMP holds its decoded pixels.
    """
    with path.open("rb") as file:
        if not file.read(4).startswith(_TIFF_MAGIC):
            return []
        from cellflow.readers.tiff import read_tiff_scenes

        file.seek(0)
        return read_tiff_scenes(path, file)
