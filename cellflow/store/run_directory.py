"""The layout of a run directory, and the permissions of the files in it."""

import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cellflow.errors import CellflowError
from cellflow.readers.paths import find_zarr_store
from cellflow.store import files

FORMAT_VERSION = 2
_NO_BYTECODE = "PYTHONDONTWRITEBYTECODE"
_PUBLIC_NAMES = (
    *("cells", "labels", "pixels", "images.csv", "regions.csv", "run.json"),
    *("report.html", "report_files", "summaries"),
)
_STATE_DIRECTORIES = (
    *("records", "history", "masks", "tables", "models", "recipes"),
    *("staging", "work", "tmp"),
)


@dataclass(frozen=True)
class RunDirectory:
    """The paths in a run directory.

    A partition is active if its record is in `records_directory`. Its labels and previews are then
    public. Those of an inactive partition are in `history_directory`, with its record.
    """

    root: Path

    @classmethod
    def open(cls, path: str | Path) -> Self:
        directory = cls(Path(os.path.abspath(path)))  # noqa: PTH100
        if not directory.state.is_dir():
            raise CellflowError(f"{path} is not a cellflow run directory")
        if directory.read_description().get("format_version", 1) > FORMAT_VERSION:
            raise CellflowError(f"{path} was made by a newer cellflow; upgrade to use it")
        return directory

    @classmethod
    def open_if_exists(cls, path: str | Path) -> Self:
        """Open a run directory, or return the paths that a new one would have. Writes nothing."""
        directory = cls(Path(os.path.abspath(path)))  # noqa: PTH100
        return cls.open(path) if directory.state.is_dir() else directory

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """Open a run directory, or create one if that overwrites nothing."""
        directory = cls.open_if_exists(path)
        if not directory.state.is_dir():
            if store := find_zarr_store(directory.root):
                raise CellflowError(
                    f"{path} is part of the Zarr store {store}; choose another --out"
                )
            for name in _PUBLIC_NAMES:
                if os.path.lexists(directory.root / name):
                    raise CellflowError(
                        f"{path} has a '{name}' that cellflow did not write; choose another --out"
                    )
        try:
            directory.root.mkdir(parents=True, exist_ok=True)
            directory.create_state_directories()
        except OSError as error:
            raise CellflowError(f"cannot write to {path}: {error.strerror}") from None
        return directory

    def create_state_directories(self) -> None:
        for path in (self.state, *(self.state / name for name in _STATE_DIRECTORIES)):
            self.make_directory(path)

    def make_directory(self, path: Path) -> None:
        """Create a directory if needed, and give it the group and the mode of the run directory."""
        path.mkdir(exist_ok=True)
        root, actual = self.root.stat(), path.stat()
        # With the setgid bit, everything that is created below inherits the group.
        mode = root.st_mode & 0o777 | stat.S_IRWXU | stat.S_ISGID
        if (actual.st_gid, stat.S_IMODE(actual.st_mode)) != (root.st_gid, mode):
            with suppress(OSError):  # another user owns it, or the file system has no modes
                os.chown(path, -1, root.st_gid)
                path.chmod(mode)

    @contextmanager
    def inherit_permissions(self) -> Iterator[None]:
        """Set the process's umask so that new files follow the mode of the run directory."""
        umask = ~self.root.stat().st_mode & 0o077
        previous = os.umask(umask)
        # Otherwise imports could leave a __pycache__ that other users can write to.
        disables_bytecode = bool(previous & ~umask & 0o022) and _NO_BYTECODE not in os.environ
        if disables_bytecode:
            os.environ[_NO_BYTECODE], sys.dont_write_bytecode = "1", True
        try:
            yield
        finally:
            os.umask(previous)
            if disables_bytecode:
                os.environ.pop(_NO_BYTECODE, None)
                sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)

    @property
    def state(self) -> Path:
        return self.root / ".cellflow"

    @property
    def scratch(self) -> Path:
        return self.state / "tmp"

    @property
    def records_directory(self) -> Path:
        return self.state / "records"

    @property
    def history_directory(self) -> Path:
        return self.state / "history"

    @property
    def checkpoints(self) -> Path:
        """Holds a directory for each image batch that is in progress."""
        return self.state / "checkpoints"

    @property
    def cells(self) -> Path:
        return self.root / "cells"

    @property
    def labels_directory(self) -> Path:
        return self.root / "labels"

    @property
    def description_path(self) -> Path:
        return self.root / "run.json"

    @property
    def configuration_path(self) -> Path:
        return self.state / "configuration.json"

    @property
    def images_csv(self) -> Path:
        return self.root / "images.csv"

    @property
    def regions_csv(self) -> Path:
        return self.root / "regions.csv"

    @property
    def roi_directory(self) -> Path:
        return self.state / "regions"

    @property
    def blob_directory(self) -> Path:
        """Holds content-addressed tissue masks and outlines."""
        return self.state / "blobs"

    @property
    def pixels(self) -> Path:
        return self.root / "pixels"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def previews_directory(self) -> Path:
        return self.root / "report_files"

    @property
    def log(self) -> Path:
        return self.state / "log.txt"

    @property
    def job_logs(self) -> Path:
        return self.state / "jobs"

    @property
    def request(self) -> Path:
        """The inputs and options of a submitted run."""
        return self.state / "request.json"

    @property
    def cancel_request(self) -> Path:
        return self.state / "cancel"

    @property
    def corrections(self) -> Path:
        return self.state / "corrections"

    @property
    def unfinished_marker(self) -> Path:
        """Exists from when a run starts to process images until a run completes."""
        return self.state / "unfinished"

    def is_inactive(self, partition_name: str) -> bool:
        return files.path_exists(self.history_directory / f"{partition_name}.json")

    def get_record_path(self, partition_name: str, inactive: bool | None = None) -> Path:
        return self._locate(partition_name, ".json", self.records_directory, inactive)

    def get_labels_path(self, partition_name: str, inactive: bool | None = None) -> Path:
        return self._locate(partition_name, "", self.labels_directory, inactive)

    def get_previews_path(self, partition_name: str, inactive: bool | None = None) -> Path:
        return self._locate(partition_name, ".js", self.previews_directory, inactive)

    def _locate(self, name: str, suffix: str, active_parent: Path, inactive: bool | None) -> Path:
        """Return a path for the given state of a partition, which defaults to its present one."""
        inactive = self.is_inactive(name) if inactive is None else inactive
        return (self.history_directory if inactive else active_parent) / f"{name}{suffix}"

    def get_masks_path(self, partition_name: str) -> Path:
        return self.state / "masks" / f"{partition_name}.parquet"

    def get_table_path(self, partition_name: str) -> Path:
        """Return the path of a partition's cell table, also in format 1."""
        name = f"{partition_name}.parquet"
        if (generations := self.state / "generations").exists():
            return next(generations.glob(f"*/{name}"), self.cells / name)
        return self.state / "tables" / name

    def get_work_directory(self, partition_name: str) -> Path:
        """Return the directory of an unfinished partition's checkpoints. Retries share it."""
        return self.state / "work" / partition_name.partition(".")[0]

    def get_model_path(self, digest: str) -> Path:
        return self.state / "models" / f"{digest}.model"

    def contains_output(self, path: Path) -> bool:
        """Whether `path` is, or is inside, one of the run's own files or directories."""
        outputs = (self.root.resolve() / name for name in (*_PUBLIC_NAMES, self.state.name))
        return any(map(path.resolve().is_relative_to, outputs))

    def write(self, path: Path, data: bytes | str, *, sync: bool = True) -> None:
        files.write_atomic(path, data, self.scratch, sync=sync)

    def write_json(self, path: Path, value: Any, *, sync: bool = True) -> None:
        self.write(path, json.dumps(value, indent=2) + "\n", sync=sync)

    def read_json(self, path: Path) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if the file does not exist."""
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            return {}
        except ValueError, TypeError:
            raise CellflowError(f"{path} is damaged; delete it and run again") from None

    def read_description(self) -> dict[str, Any]:
        """Return run.json, which describes the pipeline of the published results."""
        return self.read_json(self.description_path)
