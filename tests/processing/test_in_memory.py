import dask.array
import numpy as np
import pytest
import zarr
from support.images import draw_nuclei, generate_centres, write_image

import cellflow


@pytest.mark.parametrize("mpp", [None, 0.5, 0.4])
def test_find_cells_matches_labels_of_run(tmp_path, mpp):
    image = draw_nuclei(200, 300)
    run = cellflow.run(write_image(tmp_path / "a.png", image), tmp_path / "out", mpp=mpp)
    segmentation = cellflow.find_cells(image, mpp=mpp)
    assert len(segmentation) == len(generate_centres(200, 300))
    np.testing.assert_array_equal(segmentation.nuclei, run.labels("a.png").compute())


def test_measure_matches_features_of_run(tmp_path):
    image = draw_nuclei(200, 300)
    run = cellflow.run(write_image(tmp_path / "a.png", image), tmp_path / "out", mpp=0.5)
    table = cellflow.measure(image, run.labels("a.png"), mpp=0.5)
    assert table.index.tolist() == run.cells["cell_id"].tolist()
    np.testing.assert_array_equal(table, run.cells[table.columns])


def test_expansion_gives_whole_cells():
    segmentation = cellflow.find_cells(draw_nuclei(99, 99), mpp=0.5, settings={"net.expand_um": 2})
    inside = segmentation.nuclei > 0
    np.testing.assert_array_equal(segmentation.cells[inside], segmentation.nuclei[inside])
    assert np.count_nonzero(segmentation.cells) > inside.sum()


def test_measure_keeps_sparse_and_huge_labels():
    labels = np.zeros((10, 10), np.uint64)
    labels[:2, :3], labels[5:, 5:] = 2**40, 7
    table = cellflow.measure(np.ones((10, 10)), labels, "shape")
    assert table["nucleus_area_px2"].to_dict() == {7: 25, 2**40: 6}
    assert not [name for name in table if "_um" in name]


def test_measure_without_labels_returns_empty_table_with_columns():
    table = cellflow.measure(np.ones((10, 10)), np.zeros((10, 10), int), ["shape"])
    assert table.empty
    assert "nucleus_area_px2" in table


@pytest.mark.parametrize(
    ("image", "labels", "message"),
    [
        (np.ones((3, 50, 50)), np.ones((50, 50), int), "channels first"),
        (np.ones(5), np.ones(5, int), "array must be"),
        (np.ones((5, 5)), np.ones((6, 5), int), "labels must be"),
        (np.ones((5, 5)), np.ones((5, 5)), "labels must be"),
    ],
)
def test_measure_rejects_invalid_arrays(image, labels, message):
    with pytest.raises(cellflow.CellflowError, match=message):
        cellflow.measure(image, labels)


@pytest.mark.parametrize("channel", [0, 1, 2])
@pytest.mark.parametrize("offset", [0, 20])
def test_fluorescence_selects_the_channel_with_signal(channel, offset):
    image = np.random.default_rng(0).normal(offset, 6, (200, 200, 3))
    image[..., channel] += 90 * (draw_nuclei(200, 200)[..., 0] < 150)
    segmentation = cellflow.find_cells(image.clip(0, 255).astype(np.uint8), "fluorescence")
    assert len(segmentation) == len(generate_centres(200, 200))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [zarr.array, dask.array.from_array])
def test_find_cells_reads_lazy_array_by_tile(monkeypatch, wrap):
    image = np.full((300, 15_000), 240, np.uint8)
    image[:, 1950:2150] = draw_nuclei(300, 200)[..., 1]
    lazy = wrap(image, chunks=(300, 1000))
    load_array, loaded_sizes = type(lazy).__array__, []

    def record_size(array, *args, **kwargs):
        loaded_sizes.append(array.size)
        return load_array(array, *args, **kwargs)

    monkeypatch.setattr(type(lazy), "__array__", record_size)
    segmentation = cellflow.find_cells(lazy, mpp=0.5, segmenter="watershed")
    assert max(loaded_sizes, default=0) < image.size / 4
    assert len(segmentation) == len(generate_centres(300, 200))
    expected = cellflow.find_cells(image, mpp=0.5, segmenter="watershed")
    np.testing.assert_array_equal(segmentation.nuclei, expected.nuclei)
