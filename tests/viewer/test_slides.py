import json
import shutil

import cv2
import numpy as np
import pytest
import simplejpeg
import tifffile
from support.images import draw_nuclei, write_image
from support.reports import REPORT_PIPELINE
from support.viewer import serve_run

import cellflow

pytestmark = pytest.mark.slow
RED, BLUE = (255, 0, 0), (0, 0, 255)


def read_overlay(client, image, zoom, column=0, labels=None, **parameters):
    labels = labels or {"tumour": "ff0000", "normal": "0000ff"}
    parameters |= {"palette": json.dumps({"labels": list(labels.items())}), "region": "nucleus"}
    png = client.call("overlay", image=image, zoom=zoom, column=column, row=0, **parameters)
    return cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)[..., [2, 1, 0, 3]]


def read_pixels(client, image, zoom=0, column=0, row=0, **parameters):
    jpeg = client.call("pixels", image=image, zoom=zoom, column=column, row=row, **parameters)
    return simplejpeg.decode_jpeg(jpeg).astype(int)


def test_cohort_is_ranked_searched_and_lists_failures(client):
    def list_names(**query):
        return [item["image"] for item in client.call("images", **query)["images"]]

    assert list_names() == ["a.png", "<img src=x>.png", "slide.tif", "broken.tif"]
    assert list_names(sort="-cells")[0] == "slide.tif"
    [broken] = client.call("images", search="BROK", page=7)["images"]
    assert broken["status"] == "failed" and broken["error"]


@pytest.mark.parametrize(("zoom", "column", "row"), [(0, 8, 2), (-1, 1, 0), (-3, 0, 0)])
def test_pixel_tiles_match_the_file(client, inputs, zoom, column, row):
    size = 512 << -zoom
    source = tifffile.imread(inputs / "slide.tif")[row * size :, column * size :][:size, :size]
    width, height = (round(length * 2**zoom) for length in source.shape[1::-1])
    expected = cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA)
    actual = read_pixels(client, "slide.tif", zoom, column, row)
    assert np.abs(actual[: expected.shape[0], : expected.shape[1]] - expected).mean() < 8


@pytest.mark.parametrize("image", ["slide.tif", "a.png", "<img src=x>.png"])
def test_outlines_follow_the_labels_in_class_colours(client, classified_run, cells, image):
    labels = cellflow.open_run(classified_run).labels(image)[:512, :512].compute()
    overlay = read_overlay(client, image, 0)
    y, x = np.nonzero(overlay[..., 3])
    ids = labels[y, x]
    assert np.mean(ids > 0) > 0.99 and set(np.unique(labels)) - set(ids) <= {0}
    classes = cells[cells["image"] == image].set_index("cell_id")["class"][ids[ids > 0]]
    expected = np.where((classes == "tumour").to_numpy()[:, None], RED, BLUE)
    np.testing.assert_array_equal(overlay[y, x, :3][ids > 0], expected)


def test_hidden_classes_are_not_drawn_at_any_zoom(client, monkeypatch):
    monkeypatch.setattr("cellflow.viewer.overlay._MAX_CELLS_FOR_DOTS_ONLY", 0)
    for zoom in 2, 0, -2, -4:
        overlay = read_overlay(client, "slide.tif", zoom, labels={"tumour": "ff0000"})
        assert {tuple(rgb) for rgb in overlay[overlay[..., 3] > 0, :3]} == {RED}
    # The density covers the slide's 69 by 263 pixels, and nothing else.
    alpha = read_overlay(client, "slide.tif", -4)[..., 3]
    assert alpha[5:60, 5:255].min() > 100 and not alpha[85:].any() and not alpha[:, 280:].any()


def test_cells_are_coloured_by_a_column(client, cells):
    legend = client.call("legend", image="slide.tif", column="p_tumour")
    overlay = read_overlay(client, "slide.tif", -2, colour="p_tumour")
    visible = cells.query("image == 'slide.tif' and x < 2000").sort_values("p_tumour")
    assert len({tuple(rgb) for rgb in legend["scale"]}) == 32
    for index in 0, -1:
        x, y = ((visible.iloc[index][axis] + 0.5) / 4 for axis in "xy")
        assert overlay[int(y), int(x), :3].tolist() == legend["scale"][index]


def test_click_gives_the_row_of_the_table(client, cells):
    for _, cell in cells.groupby("image").tail(1).iterrows():
        response = client.select_cell(cell)
        details, values = response["details"], dict(response["details"]["values"])
        assert (response["cells"][0]["label"], details["cell_id"]) == tuple(
            cell[["class", "cell_id"]]
        )
        assert dict(details["probabilities"])["tumour"] == cell["p_tumour"]
        assert values["nucleus_area_um2"] == cell["nucleus_area_um2"]
    assert not client.call("select", {"image": "a.png", "point": [40, 40]})["cells"]


def test_lasso_selects_the_visible_cells_inside(client, cells):
    query = {"image": "slide.tif", "polygon": [[0, 0], [1000, 0], [0, 1000]], "visible": ["tumour"]}
    expected = cells.query("image == 'slide.tif' and x + y < 999 and `class` == 'tumour'")
    assert [cell["x"] for cell in client.call("select", query)["cells"]] == expected["x"].tolist()


def test_hot_spots_are_layers(client):
    layers = client.call("image", image="slide.tif")["layers"]
    assert "hotspot_tumour" in [layer["name"] for layer in layers]


def test_gallery_ranks_the_whole_cohort(client, cells):
    def list_probabilities(**query):
        listed = client.call("gallery", **query)["cells"]
        by_position = cells.set_index(["image", "x", "y"])["p_tumour"]
        return np.array([by_position[cell["image"], cell["x"], cell["y"]] for cell in listed])

    descending = np.sort(cells["p_tumour"])[::-1]
    np.testing.assert_allclose(list_probabilities(page=1), descending[48:96], atol=1e-6)
    margins = np.abs(list_probabilities(order="uncertain") - 0.5)
    np.testing.assert_allclose(margins, np.sort(np.abs(descending - 0.5))[:48], atol=1e-6)
    assert {cell["image"] for cell in client.call("gallery", image="a.png")["cells"]} == {"a.png"}


def test_channels_and_contrast(fluorescence_run):
    with serve_run(fluorescence_run) as client:
        channels = client.call("image", image="field.ome.tif")["channels"]
        assert [channel["name"] for channel in channels] == ["DAPI", "CD3"]
        pixels = read_pixels(client, "field.ome.tif", channel="1:00ff00:500:1500")
        np.testing.assert_allclose(pixels[100, [50, 200]], [(0, 128, 0), (0, 0, 0)], atol=4)
        assert not read_pixels(client, "field.ome.tif", channel="")[:200, :200].any()


def test_offline_image_keeps_its_cells_and_new_images_appear(unclassified_run, tmp_path):
    with serve_run(unclassified_run) as client:
        shutil.move(tmp_path / "in/0.png", tmp_path / "0.png")
        assert "0.png" in client.call("image", image="0.png")["offline"]
        assert read_overlay(client, "0.png", 0, labels={None: "ff0000"})[..., 3].any()
        shutil.move(tmp_path / "0.png", tmp_path / "in/0.png")
        assert "offline" not in client.call("image", image="0.png")

        write_image(tmp_path / "in/empty.png", draw_nuclei(100, 100, centres=[]))
        cellflow.run(tmp_path / "in", unclassified_run, mpp=0.5, **REPORT_PIPELINE)
        assert client.call("run")["image_count"] == 4
        assert not read_overlay(client, "empty.png", 0)[..., 3].any()
        assert not client.call("select", {"image": "empty.png", "point": [5, 5]})["cells"]
        assert client.call("image", image="empty.png")["previous"] == "2.png"
