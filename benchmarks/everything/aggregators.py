"""Each aggregator on a synthetic cell table. A peer computes its main result with a library."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from aggregators import MPP, create_chain, generate_slide
from scipy.spatial import KDTree
from skimage.filters import threshold_otsu

from cellflow.stages import CellTable
from everything.inputs import Inputs
from everything.timing import Case, Task

CELL_COUNTS = 2000, 100_000, 1_000_000


def query_neighbours(table: CellTable) -> None:
    points = np.column_stack([table["x"], table["y"]]) * MPP
    for code in range(len(table.schema.classes)):
        tree = KDTree(points[table["class"] == code])
        tree.query(points, 2), tree.query_ball_point(points, 50, return_length=True)


def find_hot_spot(table: CellTable) -> None:
    """Try every twentieth cell as the centre of 500 cells."""
    points = np.column_stack([table["x"], table["y"]])[is_tumour := table["class"] == 0]
    indices = KDTree(points).query(points[::20], 500)[1]
    table["nucleus_dab_positive"][is_tumour][indices].mean(axis=1).argmax()


def gate_marker(table: CellTable) -> None:
    values = np.log1p(table["nucleus_cd3_mean"])
    pd.Series(values > threshold_otsu(values)).value_counts()


PEERS = {
    "density": ("pandas", lambda table: pd.Series(table["class"]).value_counts()),
    "proximity": ("SciPy's KDTree", query_neighbours),
    "compartments": ("", None),
    "hotspots": ("SciPy's KDTree", find_hot_spot),
    "gating": ("scikit-image's Otsu threshold", gate_marker),
    "screening": ("", None),
}


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_tasks(name: str, cell_count: float) -> tuple[Task, Task | None]:
        table, peer = generate_slide(int(cell_count), pap=name == "screening"), PEERS[name][1]
        ours = functools.partial(create_chain(name, table).run, table)
        return ours, peer and functools.partial(peer, table)

    for name, (library, _) in PEERS.items():
        yield Case(f"`{name}`", "cells", CELL_COUNTS, functools.partial(make_tasks, name), library)
