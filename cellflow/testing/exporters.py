"""The checks of an exporter."""

import functools
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import cellflow
from cellflow.errors import CellflowError
from cellflow.export.destination import run_exporter
from cellflow.readers.signatures import compute_signature
from cellflow.stages import Exporter
from cellflow.store.results import open_run
from cellflow.testing import sample_images
from cellflow.testing.base import ContractViolation, StageChecks, assert_contract

_USER_DATA = b"image,patient\na.svs,P1\n"


class ExporterChecks(StageChecks):
    CHECK_NAMES = (
        "parameters",
        "output",
        "empty_input",
        "deterministic",
        "unchanged_input",
        "overwrite",
    )

    @cached_property
    def run_directory(self) -> Path:
        if self.example is not None:
            return Path(self.example).absolute()
        pixels = sample_images.draw_brightfield(150, 210)
        return self._create_run(
            {"a.png": pixels, "sub/a.png": pixels[::-1], "µ 2.png": pixels[:80]}
        )

    def _create_run(self, images: dict[str, np.ndarray]) -> Path:
        root = Path(tempfile.mkdtemp(dir=self.directory))
        for name, pixels in images.items():
            (root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / "in" / name)
        cellflow.run(root / "in", root / "out", segmenter="watershed", features="shape", mpp=0.5)
        return root / "out"

    def _export_once(self, run_directory: Path) -> tuple[Path, Path]:
        """Export to a new directory. Return that directory, and the path that `export` returned."""
        root = Path(tempfile.mkdtemp(dir=self.directory))
        return root, run_exporter(self.stage, open_run(run_directory), root)

    def make_task(self) -> Callable[[Any], Any]:
        return functools.partial(_export_and_read, self.run_directory, self.directory)

    def check_output(self) -> None:
        """`export` writes at least one file, and returns a path within the destination."""
        root, path = self._export_once(self.run_directory)
        assert_contract(
            isinstance(path, Path) and path.exists() and path.is_relative_to(root),
            f"export() must return the file or directory that it wrote, got {path!r}",
        )
        assert_contract(_list_output_files(root), "export() wrote no file")

    def check_empty_input(self) -> None:
        """A run without cells can be exported."""
        self._export_once(self._create_run({"blank.png": np.full((40, 40, 3), 240, np.uint8)}))

    def check_unchanged_input(self) -> None:
        """Exporting does not modify the run directory."""
        before = compute_signature(str(self.run_directory))
        self._export_once(self.run_directory)
        assert_contract(
            compute_signature(str(self.run_directory)) == before,
            "the exporter modified the run directory, which may be read-only",
        )

    def check_overwrite(self) -> None:
        """An earlier export is replaced, and a file with other content is not."""
        root, _ = self._export_once(self.run_directory)
        run_exporter(self.stage, open_run(self.run_directory), root)
        for path in (paths := _list_output_files(root)):
            path.write_bytes(_USER_DATA)
        try:
            run_exporter(self.stage, open_run(self.run_directory), root)
        except CellflowError:
            if all(path.read_bytes() == _USER_DATA for path in paths):
                return
        raise ContractViolation(
            "the exporter overwrote a user's file; write only through `destination`, and return "
            "True from is_own_output() only for this exporter's own files"
        )


def _list_output_files(root: Path) -> list[Path]:
    return sorted(path for path in root.rglob("[!.]*") if path.is_file())


def _export_and_read(run_directory: Path, scratch: Path, exporter: Exporter) -> list[Any]:
    root = Path(tempfile.mkdtemp(dir=scratch))
    run_exporter(exporter, open_run(run_directory), root)
    # Sizes and not contents, because many formats store the time of writing.
    return [(path.relative_to(root), path.stat().st_size) for path in _list_output_files(root)]
