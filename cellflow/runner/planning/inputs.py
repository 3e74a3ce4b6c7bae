"""List the inputs of a command, and give each file a unique and stable name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cellflow.errors import CellflowError
from cellflow.readers.discovery import Listing, list_input
from cellflow.readers.paths import get_inode_key, is_s3, make_absolute
from cellflow.runner.planning.input_roots import InputRoots


class NamedFile(NamedTuple):
    """An input file. `mpp` is the manifest's, and `input_root` is the root's first known path."""

    name: str
    path: str
    mpp: float | None
    covariates: dict[str, str]
    input_root: str
    is_from_manifest: bool


def list_inputs(paths: Sequence[str | Path], output_directory: Path) -> dict[str, Listing]:
    """Return the image files of each input, by the input's absolute path."""
    if is_s3(output_directory):
        raise CellflowError("--out cannot be on S3; give a directory on a file system")
    listings = {}
    for path in paths:
        root = make_absolute(path)
        if output_directory.exists() and Path(root).exists() and output_directory.samefile(root):
            raise CellflowError(f"--out cannot be the input directory {path} itself")
        listings[root] = list_input(root, skip=[output_directory])
    if not any(listing.files for listing in listings.values()):
        raise CellflowError(f"found no images in {', '.join(map(str, paths)) or 'no inputs'}")
    return listings


def name_files(listings: Mapping[str, Listing], roots: InputRoots) -> list[NamedFile]:
    """Name all files. A new root gets the shortest prefix of its path that keeps names unique."""
    directories = {root for root, listing in listings.items() if listing.kind == "directory"}
    components = {
        root: Path(root).parts[1 : None if root in directories else -1]
        for root in listings
        if root not in roots.prefixes
    }
    depths = {root: int(len(directories) > 1 and root in directories) for root in components}
    while True:
        for root, depth in depths.items():
            names = components[root][len(components[root]) - depth :]
            roots.prefixes[root] = "".join(f"{name}/" for name in names)
        files, collisions = _apply_prefixes(listings, roots)
        if not collisions:
            return files
        colliding = {file.input_root for pair in collisions for file in pair} & depths.keys()
        extendable = [root for root in colliding if depths[root] < len(components[root])]
        if not extendable:
            first, second = collisions[0]
            raise CellflowError(
                f"{first.path} and {second.path} would share the name {first.name}; rename one"
            )
        depths |= {root: depths[root] + 1 for root in extendable}


def _apply_prefixes(
    listings: Mapping[str, Listing], roots: InputRoots
) -> tuple[list[NamedFile], list[tuple[NamedFile, NamedFile]]]:
    """Return the files in order of name, and the pairs whose names collide."""
    by_name: dict[str, NamedFile] = {}
    collisions, seen = [], set()
    for root, listing in listings.items():
        prefix, first_path = roots.prefixes[root], roots.get_first_path(root)
        for name, path, mpp, values in listing.files:
            key = _identify_file(path) if len(listings) > 1 else path
            if key in seen:
                continue
            seen.add(key)
            # Tables hold UTF-8, which the bytes of a file name need not be.
            name = os.fsencode(prefix + name).decode("utf-8", "backslashreplace")
            covariates = dict(zip(listing.columns, values, strict=True))
            file = NamedFile(name, path, mpp, covariates, first_path, listing.kind == "manifest")
            if by_name.setdefault(name, file) is not file:
                collisions.append((by_name[name], file))
    return [by_name[name] for name in sorted(by_name)], collisions


def _identify_file(path: str) -> object:
    """Return a key that is equal for all links to one file."""
    try:
        return get_inode_key(path)
    except OSError:
        return path
