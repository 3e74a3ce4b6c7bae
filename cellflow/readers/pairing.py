"""Match annotation and export files to images by name."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cellflow.errors import CellflowError
from cellflow.readers.paths import CLUTTER, list_entries
from cellflow.segment.given.files import is_unmodified_export, normalize_stem

type FilesByScene = dict[str, Path]
"""The annotation files of one image file by scene name. The key "" applies to the whole file."""
type _Index = dict[tuple[str, ...], list[_Match]]

_ESCAPED_PARTS = {"/": "_root", "//": "_root", "..": "_up"}
# NAME_MAX is 255 bytes, of which an export's suffix, such as ".nuclei.tif", needs some.
_MAX_STEM_BYTES, _DIGEST_BYTES = 244, 6
# QuPath names an image "<file> - <series name>" when Bio-Formats finds several series in a file.
_QUPATH_SERIES = re.compile(r"(.+?\.[a-z]\w+) - (.+)", re.I)
_QUPATH_SERIES_NUMBER = re.compile(r"(?:scene|series) ?#?(\d+)$", re.I)


class _Match(NamedTuple):
    """A candidate pair. `score` counts the path components on which they agree."""

    score: float
    image: str
    scene: str
    file: Path


def to_relative_path(image: str) -> PurePosixPath:
    """Map an image name to a relative path that stays in its directory and can take a suffix.

    A manifest may name ../a.png or /data/a.png. A name near NAME_MAX is truncated and hashed.
    """
    parts = [_ESCAPED_PARTS.get(part, part) for part in PurePosixPath(image).parts]
    if parts and len(name := os.fsencode(parts[-1])) > _MAX_STEM_BYTES:
        digest = hashlib.blake2b(name.lower(), digest_size=_DIGEST_BYTES).hexdigest()
        parts[-1] = f"{name[:200].decode(errors='ignore')}-{digest}"
    return PurePosixPath(*parts)


def find_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Recursively list the files with one of `suffixes`, except hidden ones and Zarr contents."""
    files = []
    for entry in list_entries(str(directory)):
        name = entry.name.lower()
        if name.startswith(".") or name in CLUTTER or name.endswith(".zarr"):
            continue
        if name.endswith(suffixes):
            files.append(directory / entry.name)
        elif not entry.is_symlink() and entry.is_dir():
            files += find_files(directory / entry.name, suffixes)
    return files


def pair_files(
    directory: Path, files: Iterable[Path], images: Iterable[str]
) -> dict[str, FilesByScene]:
    """Assign annotation files to images.

    The image p1/a.svs matches a.svs.xml, a.xml, QuPath's "a.svs - resolution #1.xml" and, for one
    scene, a.svs#s0.xml. The directories of one path must be a suffix of the other's, and the
    longest match wins.

    Parameters
    ----------
    directory : Path
        The directory that contains `files`.
    files : iterable of Path
        The annotation files.
    images : iterable of str
        The names of the image files, without scenes.

    Returns
    -------
    dict
        The files of each image that has any.
    """
    by_path: _Index = defaultdict(list)
    by_path_suffix: _Index = defaultdict(list)
    for file in files:
        parents = tuple(part.lower() for part in file.relative_to(directory).parts[:-1])
        for name, scene, score in _parse_stem(file.stem):
            key, match = (*parents, name.lower()), _Match(score, "", scene, file)
            by_path[key].append(match)
            for start in range(1, len(key)):
                by_path_suffix[key[start:]].append(match)
    by_file = defaultdict(list)
    for image in images:
        for match in _iter_matches(image, by_path, by_path_suffix):
            by_file[match.file].append(match)
    by_scene = defaultdict(list)
    for matches in by_file.values():
        for match in _select_images(matches):
            by_scene[match.image, match.scene].append(match)
    paired: dict[str, FilesByScene] = defaultdict(dict)
    for (image, scene), matches in by_scene.items():
        paired[image][scene] = _select_file(matches)
    return dict(paired)


def select_scene_file(files: FilesByScene, scene: str) -> Path | None:
    """Return the file of `scene`, else that of its series, else that of the whole image file."""
    series = scene.partition("_")[0] if scene.startswith("s") else "s0"
    return (
        files.get(scene) or files.get("" if not scene and "" in files else series) or files.get("")
    )


def _parse_stem(stem: str) -> Iterator[tuple[str, str, float]]:
    """Yield each (image name, scene, score offset) that a file stem can stand for."""
    yield stem, "", 0
    name, _, scene = stem.rpartition("#")
    if name and scene:
        yield name, scene, 0
    if series := _QUPATH_SERIES.fullmatch(stem):
        number = _QUPATH_SERIES_NUMBER.search(series[2])
        # An image whose own name contains " - " is a better match than a series of another.
        yield series[1], f"s{int(number[1]) - 1}" if number else "", -0.25


def _iter_matches(image: str, by_path: _Index, by_path_suffix: _Index) -> Iterator[_Match]:
    *parents, name = (part.lower() for part in to_relative_path(image).parts)
    for spelling in {name, normalize_stem(name)}:
        key = (*parents, spelling)
        groups = [(len(key), by_path_suffix.get(key, ())), (len(key) + 0.5, by_path.get(key, ()))]
        groups += [(len(key) - start, by_path.get(key[start:], ())) for start in range(1, len(key))]
        for score, matches in groups:
            for match in matches:
                if spelling == name or not match.scene:
                    yield match._replace(score=score + match.score, image=image)


def _select_images(matches: list[_Match]) -> list[_Match]:
    """Return the best matches of one file, which must all be in one directory."""
    best_score = max(matches).score
    best = sorted(match for match in matches if match.score == best_score)
    by_directory = {PurePosixPath(match.image).parent: match.image for match in best}
    if len(by_directory) > 1:
        first, second, *_ = by_directory.values()
        raise CellflowError(
            f"{best[0].file} could belong to {first} or to {second}; "
            "put it in the same subdirectory as its image"
        )
    return best


def _select_file(matches: list[_Match]) -> Path:
    """Return the best file of one scene. An edited file takes precedence over an export."""
    if len(matches) > 1:
        matches = [match for match in matches if not is_unmodified_export(match.file)] or matches
    # The score offset of a series name ranks images only: two saved files remain ambiguous.
    best_rank = max(int(2 * match.score + 0.5) for match in matches)
    first, *others = sorted(m.file for m in matches if int(2 * m.score + 0.5) == best_rank)
    if others:
        raise CellflowError(f"{matches[0].image} has both {first} and {others[0]}; keep one")
    return first
