"""The Python interface to a run directory's results."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellflow.arrays.box import Box
from cellflow.errors import CellflowError
from cellflow.store import commit, images_table, labels, published_table
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import read_status

if TYPE_CHECKING:
    import dask.array
    import pandas as pd
    import zarr

_MAX_READ_ATTEMPTS, _RETRY_DELAY_S = 5, 0.05


class Run:
    """The results in a run directory. Each table is read on first use.

    Parameters
    ----------
    path : str or Path
        The run directory.
    """

    def __init__(self, path: str | Path) -> None:
        self.directory = RunDirectory.open(path)

    def __repr__(self) -> str:
        return f"Run({str(self.directory.root)!r})"

    @property
    def status(self) -> dict[str, Any]:
        """The status, as `cellflow status --json` prints it."""
        return read_status(self.directory.root)

    def list_table_files(self) -> list[Path]:
        """Return the Parquet files of the cell table, for reading it one partition at a time."""
        return sorted(self._require_path(self.directory.cells).glob("[!._]*.parquet"))

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The cell table, sorted by image and cell_id. It is consistent even during a run."""
        import pandas as pd

        for _ in range(_MAX_READ_ATTEMPTS):
            generation = published_table.read_generation(self.directory)
            try:
                table = pd.read_parquet(self.directory.cells)
            except FileNotFoundError:
                time.sleep(_RETRY_DELAY_S)
                continue
            if published_table.read_generation(self.directory) == generation:
                return table.sort_values(["image", "cell_id"], ignore_index=True)
        raise CellflowError(f"{self.directory.root} has no cells yet; let the run finish")

    @cached_property
    def images(self) -> pd.DataFrame:
        """The table of images.csv, with a row per image."""
        return self._read_csv(self.directory.images_csv, images_table.NUMERIC_COLUMNS)

    @cached_property
    def regions(self) -> pd.DataFrame:
        """The table of regions.csv, with a row per image and region."""
        directory = self.directory
        has_regions = directory.roi_directory.exists() and directory.regions_csv.exists()
        if directory.images_csv.exists() and not has_regions:
            raise CellflowError(f"the run in {directory.root} has no regions; see --regions")
        return self._read_csv(directory.regions_csv, images_table.ROI_AREA_COLUMNS)

    def _read_csv(self, path: Path, numeric_columns: Sequence[str]) -> pd.DataFrame:
        import pandas as pd

        path = self._require_path(path)
        description = self.directory.read_description()
        totals = {*description["totals"], *description.get("region_totals", ())}
        numeric = [*numeric_columns, *totals.difference(description.get("text_totals", ()))]
        dtypes = defaultdict(lambda: "str", dict.fromkeys(numeric, "float64"), cells="int64")
        table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
        for name in table.columns.difference([*numeric, "cells"]):
            table[name] = table[name].map(images_table.unescape_formula, na_action="ignore")
        return table

    def _require_path(self, path: Path) -> Path:
        if not path.exists():
            raise CellflowError(f"{self.directory.root} has no {path.name} yet; let the run finish")
        return path

    @cached_property
    def finished(self) -> dict[str, tuple[str, ImageRecord]]:
        """The partition name and the record of each finished image, grouped by partition."""
        return {
            record.image: (partition.name, record)
            for partition in commit.load_partitions(self.directory)
            for record in partition.finished
        }

    def open_label_array(self, partition_name: str, layer: str) -> zarr.Array:
        """Open the full-resolution label array of one layer of a partition."""
        import zarr

        path = self._require_path(self.directory.get_labels_path(partition_name))
        return zarr.open_array(path / layer / "0", mode="r")

    def labels(self, image: str, layer: str | None = None) -> dask.array.Array:
        """Return an image's labels at full resolution.

        Parameters
        ----------
        image : str
            A value of the `image` column.
        layer : {"nuclei", "cells"}, optional
            By default, the segmenter's first region.

        Returns
        -------
        dask.array.Array
            A (y, x) uint32 array of `cell_id`, with 0 for the background.
        """
        import dask.array

        if image not in self.finished:
            raise CellflowError(f"{self.directory.root} has no finished image '{image}'")
        partition_name, record = self.finished[image]
        layers = list(map(labels.get_layer_name, record.regions))
        layer = labels.get_layer_name(layer) if layer else layers[0]
        if layer not in layers:
            raise CellflowError(f"there is no layer '{layer}'; the run has {', '.join(layers)}")
        array = self.open_label_array(partition_name, layer)
        window = get_label_window(record).to_slices()
        return dask.array.from_array(array, chunks=2048, name=False)[window]


def get_label_window(record: ImageRecord) -> Box:
    """Return an image's position in its partition's label arrays."""
    top, left = record.label_offset
    return Box(top, left, top + record.height, left + record.width)


def open_run(path: str | Path) -> Run:
    """Open the results in a run directory.

    Parameters
    ----------
    path : str or Path
        The directory that was given as `--out`.

    Returns
    -------
    Run
        Has `cells`, `images`, `regions`, `status` and `labels(image)`.
    """
    return Run(path)
