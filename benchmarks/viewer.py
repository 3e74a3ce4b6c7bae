"""Time `cellflow view` in headless Chromium, on a 50,176 x 50,176 slide of 2.6 million cells.

    python benchmarks/viewer.py [--work DIR]

One synthetic field is analysed with `tissue-cells`. Its JPEG tiles, masks and table rows are then
repeated to make the slide and its run directory, which takes a few GB of disk.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import simplejpeg
import tifffile
from commands import print_table, run_cellflow

from cellflow.readers.signatures import compute_signature
from cellflow.store import commit, masks
from cellflow.store.corrections import Correction, save_edit
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import ROW_GROUP

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import launch_chromium
from support.images import draw_nuclei, write_image
from support.viewer import ViewerPage

FIELD_SIZE, REPEAT_COUNT, TIFF_TILE_SIZE = 1024, 49, 256
SIZE, LABEL_COUNT, IMAGE = FIELD_SIZE * REPEAT_COUNT, 5000, "slide.tif"
# Resolves with the milliseconds from an action until all tiles have loaded and a frame is drawn.
TIME_ACTION = """(async () => {
  const start = performance.now(), waitForFrame = () => new Promise(requestAnimationFrame);
  await (%s);
  do await waitForFrame(); while (page.isLoading());
  await waitForFrame();
  return performance.now() - start;
})()"""


def write_slide(path, field):
    """Write a JPEG pyramid that repeats `field`, encoding each distinct tile once."""
    downsamples = 1, 4, 16, 64
    options = {"dtype": "uint8", "tile": (TIFF_TILE_SIZE,) * 2, "compression": "jpeg"}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in downsamples:
            size, factor = SIZE // downsample, 1 / downsample
            level = cv2.resize(field, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
            level = np.tile(level, (downsample, downsample, 1))
            encoded = {}
            for y, x in itertools.product(range(0, FIELD_SIZE, TIFF_TILE_SIZE), repeat=2):
                tile = level[y : y + TIFF_TILE_SIZE, x : x + TIFF_TILE_SIZE].copy()
                encoded[y, x] = simplejpeg.encode_jpeg(tile, 80, "RGB", "420")
            corners = itertools.product(range(0, size, TIFF_TILE_SIZE), repeat=2)
            tiles = (encoded[y % FIELD_SIZE, x % FIELD_SIZE] for y, x in corners)
            role = {"subifds": len(downsamples) - 1} if downsample == 1 else {"subfiletype": 1}
            tiff.write(tiles, shape=(size, size, 3), **options, **role)


def shift_table(table, suffixes, offset):
    for index, name in enumerate(table.column_names):
        if name in suffixes or name.endswith(suffixes[1:]):
            shifted = pc.add(table[name], pa.scalar(offset).cast(table[name].type))
            table = table.set_column(index, name, shifted)
    return table


def repeat_rows(path, order, open_writer):
    """Replace a field's Parquet file with the slide's. `order` sorts one band by anchor row."""
    field, offsets = pq.read_table(path), range(0, SIZE, FIELD_SIZE)
    band = pa.concat_tables(shift_table(field, ("x", "anchor_x", ".left"), x) for x in offsets)
    band = band.take(order)
    with open_writer(path, band.schema) as writer:
        for index, y in enumerate(offsets):
            table = shift_table(band, ("y", "anchor_y", ".top"), y)
            if "cell_id" in table.column_names:
                ids = pa.array(np.arange(len(band)) + index * len(band) + 1)
                table = table.set_column(1, "cell_id", ids)
            writer.write_table(table, ROW_GROUP)


def create_run(work):
    """Create work/out, with `LABEL_COUNT` labels that are spread over the whole slide."""
    field, path = draw_nuclei(FIELD_SIZE, FIELD_SIZE), work / IMAGE
    write_image(path, field, mpp=0.5)
    run_cellflow("run", path, "--out", work / "out", "--model", "tissue-cells", "--workers", 1)
    write_slide(path, field)
    directory = RunDirectory.open(work / "out")
    [partition] = commit.load_partitions(directory)
    masks_path = directory.get_masks_path(partition.name)
    table_path = directory.get_table_path(partition.name)
    anchors = np.tile(pq.read_table(masks_path)["anchor_y"].to_numpy(), REPEAT_COUNT)
    order = np.argsort(anchors, kind="stable")
    repeat_rows(masks_path, order, masks.open_writer)
    # Repeated floats would otherwise be dictionary-encoded, unlike those of a real table.
    options = {"use_dictionary": ["image", "class"], "write_statistics": ["x", "y"]}
    repeat_rows(table_path, order, lambda *arguments: pq.ParquetWriter(*arguments, **options))
    row_count, signature = len(order) * REPEAT_COUNT, compute_signature(str(path)) + "-"
    [record] = partition.images
    record = replace(record, height=SIZE, width=SIZE, row_count=row_count, signature=signature)
    commit.commit_partition(directory, replace(partition, images=[record]))

    rows = np.random.default_rng(0).choice(row_count, LABEL_COUNT, replace=False)
    cells = pq.read_table(table_path, columns=["x", "y", "nucleus_area_um2"]).take(rows).to_pandas()
    classes = np.array(["inflammatory", "stromal", "epithelial"])
    names = classes[3 * cells["nucleus_area_um2"].argsort().argsort() // LABEL_COUNT]
    labels = zip(cells["x"], cells["y"], names.tolist(), strict=True)
    save_edit(directory, (Correction(IMAGE, *label) for label in labels))


def measure_page(page, url):
    """Return the times of each kind of action, in milliseconds."""

    def time_view(x, y, zoom):
        action = f"void page.map.setView([{y}, {x}], {zoom}, {{animate: false}})"
        return page.evaluate(TIME_ACTION % action)

    page.open_url(url, image=IMAGE)
    times = {"First view": [page.evaluate("performance.now()")]}
    rng = np.random.default_rng(0)
    for zoom in range(-5, 3):
        positions = rng.integers(SIZE // 4, 3 * SIZE // 4, (5, 2)).tolist()
        times[f"A new position at {20 * 2**zoom:g}x"] = [time_view(*p, zoom) for p in positions]
    time_view(SIZE // 2, SIZE // 2, 0)
    times["Pan by half a window at 20x"] = [
        time_view(SIZE // 2 + 400 * step, SIZE // 2 + 350 * step, 0) for step in range(1, 11)
    ]
    times["Retrain and preview at 20x"] = []
    for _ in range(3):
        times["Retrain and preview at 20x"].append(page.evaluate(TIME_ACTION % "retrainModel()"))
        page.wait_until("retraining.scores && getPreviewId()")
    page.open_url(url, gallery="suspicious")
    page.wait_until("[...document.images].every(image => image.complete)")
    times["Gallery"] = [page.evaluate("performance.now()")]
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, help="keeps the run directory, for another time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        if not (work / "out").exists():
            create_run(work)
        [partition] = commit.load_partitions(directory := RunDirectory.open(work / "out"))
        column_count = len(pq.read_schema(directory.get_table_path(partition.name)))
        print(f"{partition.images[0].row_count:,} cells, {column_count} columns")
        # The child process that applies labels would compete for the cores, and rewrite the table.
        serve = "from cellflow.viewer import session; session._APPLY_DELAY_S = 1e6; "
        serve += "from cellflow.cli import main; main()"
        command = [sys.executable, "-P", "-c", serve, "view", str(directory.root)]
        with launch_chromium() as browser:
            started_at = time.perf_counter()
            server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            try:
                url = server.stdout.readline().strip()
                times = {"Server start": [1000 * (time.perf_counter() - started_at)]}
                times |= measure_page(ViewerPage(browser), url)
                status = Path(f"/proc/{server.pid}/status").read_text()
            finally:
                server.kill()
    rows = [[name, f"{statistics.median(ms):.0f}", f"{max(ms):.0f}"] for name, ms in times.items()]
    print_table(["Action", "Median, ms", "Maximum, ms"], rows)
    print(f"Peak server memory: {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f} MB")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.process_cpu_count()} cores")


if __name__ == "__main__":
    main()
