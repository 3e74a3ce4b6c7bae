"""Minimal images and degenerate cells, in each pixel encoding."""

import numpy as np
import pandas as pd
import pytest
from support.images import draw_nuclei, generate_centres, write_image

import cellflow

segmenters = pytest.mark.parametrize("segmenter", ["net", "watershed"])


@segmenters
@pytest.mark.parametrize("mpp", [None, 0.5])
def test_50_px_image_has_one_nucleus(tmp_path, segmenter, mpp):
    path = write_image(tmp_path / "tiny.png", draw_nuclei(50, 50, centres=[(22, 30)]))
    cells = cellflow.run(path, tmp_path / "out", segmenter=segmenter, mpp=mpp).cells
    np.testing.assert_allclose(cells[["y", "x"]], [[22, 30]], atol=1)


@segmenters
def test_noise_tile_has_no_cells(tmp_path, segmenter):
    image = draw_nuclei(256, 512, centres=[(100, 100)])
    image[:, 256:] = np.random.default_rng(0).integers(0, 256, (256, 256, 3))
    path = write_image(tmp_path / "noisy.tif", image, mpp=0.5)
    cells = cellflow.run(path, tmp_path / "out", segmenter=segmenter, tile_size=256).cells
    np.testing.assert_allclose(cells[["y", "x"]], [[100, 100]], atol=1)


@segmenters
def test_dim_signal_is_found_in_every_encoding(tmp_path, segmenter):
    grey = 255 - draw_nuclei(90, 120)[..., 1]
    stored = {
        "grey.png": grey,
        "as-rgb.png": np.dstack([grey] * 3),
        "blue.png": np.dstack([0 * grey, 0 * grey, grey]),
        "12-bits.tif": grey * np.uint16(16),
        "floats.tif": grey / np.float32(255),
    }
    for name, pixels in stored.items():
        write_image(tmp_path / "in" / name, pixels)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", "fluorescence", segmenter=segmenter)
    assert run.images["cells"].tolist() == [len(generate_centres(90, 120))] * len(stored)
    assert run.cells.filter(like="_nuclear_haralick_").notna().all(axis=None)
    assert (run.cells["nucleus_nuclear_std"] > 0).all()


def test_only_undefined_features_are_nan():
    labels = np.zeros((30, 30), np.int32)
    labels[3, 3], labels[10:16, 10:16], labels[20:28, 20:28] = 1, 2, 3
    image = np.random.default_rng(0).random(labels.shape, np.float32)
    image[labels == 2] = 0.5
    table = cellflow.measure(image, labels, ["shape", "intensity", "haralick"], mpp=0.5)
    pixel, flat, textured = (set(table.columns[row]) for row in table.isna().to_numpy())
    assert textured == set()
    assert flat == {"nucleus_grey_skewness", "nucleus_grey_kurtosis"}
    assert pixel == flat | set(table.filter(like="haralick"))


def test_features_are_translation_invariant():
    image = draw_nuclei(60, 60, centres=[(30, 30)])
    labels, features = np.int32(image[..., 1] < 100), ["shape", "intensity", "haralick", "melmp"]
    moved = np.pad(image, ((4001, 0), (37, 0), (0, 0))), np.pad(labels, ((4001, 0), (37, 0)))
    original, shifted = (
        cellflow.measure(*arrays, features).filter(like="nucleus_")
        for arrays in ((image, labels), moved)
    )
    pd.testing.assert_frame_equal(original, shifted, check_exact=True)
