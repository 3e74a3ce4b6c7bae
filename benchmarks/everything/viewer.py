"""`cellflow view` from its start to the end of one activity, through its HTTP API.

`benchmarks/viewer.py` gives the latencies in a browser.
"""

import functools
import io
import itertools
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import openslide
from openslide.deepzoom import DeepZoomGenerator

import cellflow
from cellflow.store.corrections import Correction, save_edit
from cellflow.viewer.pixels import TILE_SIZE
from everything.inputs import SLIDE_MPX, Inputs
from everything.timing import Case, Task, without_peer

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.viewer import Client

PALETTE = json.dumps(
    {"labels": [["epithelial", "ff0000"], ["inflammatory", "00ff00"], ["stromal", "0000ff"]]}
)
LABEL_COUNT = 300


@contextmanager
def start_viewer(out: Path) -> Iterator[Client]:
    command = [sys.executable, "-m", "cellflow", "view", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield Client(server.stdout.readline().decode().strip())
        finally:
            server.kill()


def fetch_tiles(out: Path, image: str, zoom: int | None) -> None:
    """Fetch all pixel and overlay tiles of `zoom`, which by default fits the slide in a window."""
    with start_viewer(out) as client:
        client.call("run")
        side = client.call("image", image=image)["width"]
        zoom = min(round(math.log2(1000 / side)), 0) if zoom is None else zoom
        for column, row in itertools.product(
            range(math.ceil(side * 2**zoom / TILE_SIZE)), repeat=2
        ):
            tile = {"image": image, "zoom": zoom, "column": column, "row": row}
            client.call("pixels", **tile)
            client.call("overlay", **tile, palette=PALETTE, region="nucleus")


def encode_tiles_with_openslide(path: Path) -> None:
    with openslide.OpenSlide(path) as slide:
        tiles = DeepZoomGenerator(slide, TILE_SIZE, overlap=0)
        level = tiles.level_count - 2
        for address in itertools.product(*map(range, tiles.level_tiles[level])):
            tiles.get_tile(level, address).save(io.BytesIO(), "JPEG", quality=90)


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_tile_task(zoom: int | None, megapixels: float) -> Task:
        out, slide = inputs.get_finished_run(megapixels), inputs.get_slide(megapixels)
        return functools.partial(fetch_tiles, out, slide.name, zoom)

    def make_browsing_tasks(megapixels: float) -> tuple[Task, Task]:
        peer = functools.partial(encode_tiles_with_openslide, inputs.get_slide(megapixels))
        return make_tile_task(-1, megapixels), peer

    def make_labelled_task(action: Callable[[Path], object], megapixels: float) -> Task:
        """Call `action` on a copy of the run, with some cells' classes saved as corrections."""
        cells = cellflow.open_run(inputs.get_finished_run(megapixels)).cells
        rows = cells.sample(LABEL_COUNT, random_state=0)[["image", "x", "y", "class"]].to_numpy()

        def label_and_act() -> None:
            out = inputs.copy_finished_run(megapixels)
            save_edit(cellflow.open_run(out).directory, itertools.starmap(Correction, rows))
            action(out)

        return label_and_act

    def retrain_in_viewer(out: Path) -> None:
        with start_viewer(out) as client:
            client.call("retrain", {})

    def train_on_corrections(out: Path) -> None:
        cellflow.train(out, inputs.make_unique_path(".model"), work=inputs.make_unique_path())

    yield Case(
        "The first view", "Mpx", SLIDE_MPX, without_peer(functools.partial(make_tile_task, None))
    )
    yield Case(
        "Every tile at 10x", "Mpx", SLIDE_MPX, make_browsing_tasks, "OpenSlide's pixel tiles"
    )
    for name, action in {
        "Retrain": retrain_in_viewer,
        "Apply corrections, by `write_report`": cellflow.write_report,
        "`train` on corrections": train_on_corrections,
    }.items():
        yield Case(
            name, "Mpx", SLIDE_MPX, without_peer(functools.partial(make_labelled_task, action))
        )
