"""Run an exporter, and keep it from overwriting anything but its own earlier output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cellflow.errors import CellflowError
from cellflow.readers import outputs
from cellflow.readers.pairing import to_relative_path
from cellflow.readers.paths import find_zarr_store
from cellflow.stages import Exporter
from cellflow.store import files
from cellflow.store.results import Run
from cellflow.store.run_directory import RunDirectory


def run_exporter(exporter: Exporter, run: Run, to: str | Path) -> Path:
    """Call `exporter`, and record its files unless it can recognise them by content."""
    destination = GuardedDestination(exporter, run, to)
    try:
        return exporter.export(run, destination)
    finally:
        if type(exporter).is_own_output is Exporter.is_own_output:
            outputs.record_outputs(destination.written_paths)


class GuardedDestination:
    """The implementation of `stages.Destination`."""

    def __init__(self, exporter: Exporter, run: Run, to: str | Path) -> None:
        self.path, self.written_paths = Path(to), list[Path]()
        self._exporter, self._run = exporter, run
        self._is_directory = str(to).endswith("/") or self.path.is_dir()
        self._approved_paths: set[Path] = set()

    def get_file(self, default_name: str) -> Path:
        is_file = not self._is_directory or self.path.suffix == Path(default_name).suffix == ".zarr"
        path = self.path if is_file else self.path / default_name
        self._approve_paths([path])
        return path

    def get_image_files(self, suffix: str) -> dict[str, Path]:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise CellflowError(f"--to {self.path} is a file, and this format needs a directory")
        images_by_path: dict[Path, str] = {}
        for image in self._run.finished:
            path = self.path / f"{to_relative_path(image)}{suffix}"
            if (other := images_by_path.setdefault(path, image)) != image:
                raise CellflowError(f"{image} and {other} would both be {path}; rename one")
        self._approve_paths(images_by_path, [self.path])
        return {image: path for path, image in images_by_path.items()}

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        if path not in self._approved_paths:
            self._approve_paths([path])
        with files.open_atomic(path, sync=len(self._approved_paths) == 1) as file:
            yield file
        self.written_paths.append(path)

    def _approve_paths(self, paths: Iterable[Path], directories: Iterable[Path] = ()) -> None:
        """Check every path before anything is written, then create the parent directories."""
        paths = list(paths)
        output_indices = {}
        for directory in sorted({*directories, *(path.parent for path in paths)}):
            _check_directory(directory)
            output_indices[directory] = outputs.read_output_index(directory)
        in_run_roots = {d for d in output_indices if (d / outputs.RUN_MARKER).is_dir()}
        for path in paths:
            if path.parent in in_run_roots:
                _check_not_run_output(path.parent, path)
            if os.path.lexists(path) and not self._can_replace(path, output_indices[path.parent]):
                raise CellflowError(
                    f"{path} exists and is not an unmodified earlier export in this format, so it "
                    "may hold corrections or other data; move it, or choose another --to"
                )
        for directory in output_indices:
            try:
                directory.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise CellflowError(f"cannot create {directory}: {error.strerror}") from None
        self._approved_paths.update(paths)

    def _can_replace(self, path: Path, output_index: dict[str, str]) -> bool:
        if path.is_dir():
            return not files.list_names(path) or self._exporter.is_own_output(path)
        if not path.is_file():
            return False
        return (
            not path.stat().st_size
            or outputs.is_recorded_output(path, output_index)
            or self._exporter.is_own_output(path)
        )


def _check_directory(directory: Path) -> None:
    """Refuse a directory inside any run's results, or inside a Zarr image."""
    resolved = directory.resolve()
    for parent in (resolved, *resolved.parents):
        if (parent / outputs.RUN_MARKER).is_dir():
            _check_not_run_output(parent, directory)
    if store := find_zarr_store(directory):
        raise CellflowError(f"{directory} is part of the Zarr store {store}; choose another --to")


def _check_not_run_output(run_root: Path, path: Path) -> None:
    if RunDirectory(run_root).contains_output(path):
        raise CellflowError(f"{path} is part of the run's own results; choose another --to")
