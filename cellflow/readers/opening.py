"""Open an image file or URL with the reader that is registered for it."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from cellflow.readers.channel_files import has_channel_files
from cellflow.readers.paths import as_path
from cellflow.readers.selection import select_reader
from cellflow.readers.signatures import localize_path

if TYPE_CHECKING:
    from cellflow.stages import ImageInfo, Reader, Source


def list_scenes(path: str | Path) -> list[ImageInfo]:
    """Return the metadata of each image in a file. `path` may be an s3:// URL."""
    reader, file = _prepare_reader(path)
    return reader.scenes(file)


def open_image(path: str | Path, scene: str = "") -> AbstractContextManager[Source]:
    """Open one of the images that `list_scenes` returns, as a context manager."""
    reader, file = _prepare_reader(path)
    return closing(reader.open(file, scene))


def _prepare_reader(path: str | Path) -> tuple[Reader, Path]:
    file = as_path(path)
    if has_channel_files(str(path)):
        from cellflow.readers.channel_reader import ImagePathReader

        return ImagePathReader(image_path=str(path)), file
    reader = select_reader(file)
    return reader, localize_path(file) if reader.needs_local_file else file
