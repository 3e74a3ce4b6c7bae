"""Bounds on memory, open files, tasks and inodes."""

import shutil
import time

import imagecodecs
import psutil
import pyarrow.parquet as pq
import pytest
import tifffile
from support.images import draw_nuclei, write_image
from support.runs import read_run_status, start_cli

import cellflow
from cellflow.processing.resampled_image import ResampledImage
from cellflow.runner.estimate import estimate_run

pytestmark = pytest.mark.slow


def test_memory_and_open_files_are_bounded_over_200_slides(tmp_path):
    first = write_image(tmp_path / "in/000.tif", draw_nuclei(300, 300), mpp=0.5)
    cellflow.run(first, tmp_path / "warm", tile_size=200)
    for index in range(1, 200):
        shutil.copyfile(first, first.with_stem(f"{index:03}"))
    process, usage = psutil.Process(), []

    def record_usage(status):
        if status["images"]["done"] > 20:
            usage.append((process.memory_info().rss, process.num_fds()))

    run = cellflow.run(tmp_path / "in", tmp_path / "out", tile_size=200, progress=record_usage)
    assert run.status["images"]["done"] == 200
    assert usage[-1][0] - usage[0][0] < 40e6
    assert max(fds for _, fds in usage) - min(fds for _, fds in usage) < 10


def write_sparse_slide(path, height, width, tissue, factors=(1, 4, 16)):
    """Only the tiles in `tissue`, given as rows and columns of tiles, are stored."""
    field = imagecodecs.zstd_encode(draw_nuclei(1024, 1024, spacing=200).tobytes())
    small = imagecodecs.zstd_encode(draw_nuclei(1024, 1024, centres=[(8, 8)]).tobytes())
    options = {"dtype": "u1", "tile": (1024, 1024), "compression": "zstd", "photometric": "rgb"}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor, tile in zip(factors, (field, small, small), strict=False):
            rows, columns = -(-height // factor // 1024), -(-width // factor // 1024)
            stored = {(row // factor, column // factor) for row, column in tissue}
            tiles = (tile * ((r, c) in stored) for r in range(rows) for c in range(columns))
            shape = height // factor, width // factor, 3
            tiff.write(
                tiles,
                shape=shape,
                subifds=(len(factors) - 1) * (factor == 1),
                subfiletype=int(factor > 1),
                **options,
            )
    return path


def test_tasks_and_files_scale_with_tissue_area(tmp_path):
    path = write_sparse_slide(tmp_path / "vast.tif", 100_000, 200_000, [(0, 0), (96, 192)])
    run = cellflow.run(path, tmp_path / "out", mpp=0.25, workers=2)
    assert run.status["tiles"]["total"] <= 5
    assert run.cells["x"].max() > 192 * 1024
    assert run.labels("vast.tif")[98_304:, 196_608:].max().compute() == len(run.cells)
    assert len(list((tmp_path / "out").rglob("*"))) < 600


def test_stats_of_huge_slide_without_pyramid_are_sampled(tmp_path, monkeypatch):
    path = write_sparse_slide(tmp_path / "vast.tif", 100_000, 200_000, [(0, 0)], factors=(1,))
    read, areas = ResampledImage.read_source, []
    monkeypatch.setattr(
        ResampledImage,
        "read_source",
        lambda view, box, *level: areas.append(box.area) or read(view, box, *level),
    )
    assert estimate_run(path, tmp_path / "out", mpp=0.5).megapixels == 20_000
    assert sum(areas) < 300e6


def test_memory_is_bounded_for_wide_image(tmp_path):
    path = write_sparse_slide(
        tmp_path / "wide.tif", 2000, 100_000, [(0, c) for c in range(97)], (1,)
    )
    warm = write_image(tmp_path / "warm.png", draw_nuclei(300, 300))
    cellflow.run(warm, tmp_path / "w", mpp=0.5, segmenter="watershed")
    options = ("--mpp", 0.5, "--segmenter", "watershed", "--workers", 1)
    driver = start_cli("run", path, "--out", tmp_path / "out", *options)
    max_rss = 0
    while driver.is_alive():
        try:
            processes = psutil.Process(driver.pid).children(recursive=True)
            max_rss = max([max_rss, *(process.memory_info().rss for process in processes)])
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    assert read_run_status(tmp_path / "out")["cells"] == 97 * 25
    assert max_rss < 1e9


def test_file_count_is_bounded_for_many_crops(tmp_path):
    first = write_image(tmp_path / "in/0.png", draw_nuclei(40, 40))
    for index in range(1, 5000):
        shutil.copyfile(first, first.with_stem(str(index)))
    options = {"mpp": 0.5, "segmenter": "whole-image", "features": "shape"}
    run = cellflow.run(tmp_path / "in", tmp_path / "out", **options)
    assert sum(pq.read_metadata(path).num_rows for path in run.list_table_files()) == 5000
    assert len(list((tmp_path / "out").rglob("*"))) < 5000 / 20
