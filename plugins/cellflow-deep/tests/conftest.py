import csv

import cv2
import numpy as np
import pytest
import tifffile

BACKGROUND, STAIN = (235, 205, 225), (70, 40, 130)


def draw_field(seed, grid_size=5):
    """Return nuclei that differ only in chromatin texture, their labels, and (x, y, class) rows."""
    rng, side = np.random.default_rng(seed), 48 * grid_size
    labels, rows = np.zeros((side, side), np.int32), []
    pixels = np.full((side, side, 3), BACKGROUND, float)
    for number, (row, column) in enumerate(np.ndindex(grid_size, grid_size), 1):
        x, y, coarse = 24 + 48 * column, 24 + 48 * row, rng.random() < 0.5
        inside = cv2.circle(labels, (x, y), int(rng.integers(7, 10)), number, -1) == number
        pixels[inside] = STAIN + rng.normal(0, 22 if coarse else 2, (inside.sum(), 1))
        rows.append((x, y, "coarse" if coarse else "fine"))
    return (pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8), labels, rows


@pytest.fixture(scope="session")
def field():
    return draw_field(99)


@pytest.fixture(scope="session")
def points(tmp_path_factory):
    """A table of image,x,y,class. Its tiled images, at 0.5 µm per pixel, are in images/."""
    directory, table = tmp_path_factory.mktemp("fields"), [("image", "x", "y", "class")]
    (directory / "images").mkdir()
    for seed in range(3):
        pixels, _, rows = draw_field(seed)
        options = {"tile": (64, 64), "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
        tifffile.imwrite(directory / f"images/{seed}.tif", pixels, **options)
        table += [(f"images/{seed}.tif", *row) for row in rows]
    with (directory / "points.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    return directory / "points.csv"


@pytest.fixture(scope="module")
def client():
    """A worker in this process, which has already imported PyTorch."""
    from distributed import Client

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(processes=False, set_as_default=False, **options) as client:
        yield client


@pytest.fixture(scope="module")
def small_cnn(client):
    """The training options of a fast `cnn`."""
    settings = {"cnn.side_px": 32, "cnn.width": 8, "cnn.steps": 200, "cnn.turns": 2}
    return {"segmenter": "watershed", "features": "shape", "settings": settings, "client": client}


@pytest.fixture(scope="module")
def cnn_model(points, small_cnn, tmp_path_factory):
    import cellflow

    path = tmp_path_factory.mktemp("model") / "cnn.model"
    cellflow.train(points, path, classifier="cnn", folds=0, **small_cnn)
    return path
