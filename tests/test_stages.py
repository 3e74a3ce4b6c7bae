"""The plugin contract."""

from typing import get_args

import numpy as np
import pytest

from cellflow.hooks import Kind
from cellflow.plugins import registry
from cellflow.stages import BASE_CLASSES, Cells, Column, Patch, TrainableSegmenter, per_cell


@per_cell(Column("total", "Sum"), channel="all", version=3)
def sum_pixels(pixels, mask, *, power: int = 1):
    pixels **= power
    return pixels[mask].sum()


def test_per_cell_creates_extractor():
    patch, labels = Patch.of(np.full((2, 2, 3), 200, np.uint8)), np.array([[1, 0], [2, 2]])
    cells = Cells.from_labels(nucleus=labels, cell=labels)
    stage = sum_pixels(power=2, regions=("nucleus", "cytoplasm"))
    assert (stage.version, stage.columns()[1].name) == (3, "cytoplasm_total")
    expected = [[120_000, np.nan], [240_000, np.nan]]
    np.testing.assert_array_equal(stage.measure(patch, cells, {}), expected)
    assert (patch.pixels == 200).all()
    assert sum_pixels.function(np.ones((2, 2)), labels > 0) == 3


def test_per_cell_rejects_invalid_functions():
    with pytest.raises(TypeError, match="declare the columns"):
        per_cell(lambda pixels, mask: 0)
    with pytest.raises(TypeError, match="already has 'version'"):
        per_cell(Column("a", "A"))(lambda pixels, mask, version=1: 0)
    short = per_cell(Column("a", "A"), Column("b", "B"))(lambda pixels, mask: 0)
    with pytest.raises(ValueError, match="a number for each column"):
        short().measure(Patch.of(np.eye(2)), Cells.from_labels(nucleus=np.eye(2)), {})


def test_every_kind_but_classifier_has_base_class():
    assert {*BASE_CLASSES, "classifier"} == set(get_args(Kind))


@pytest.mark.parametrize(("name", "expected"), [("elm-pixels", True), ("watershed", False)])
def test_segmenter_with_fit_is_trainable(name, expected):
    assert issubclass(registry.find_stage("segmenter", name).load(), TrainableSegmenter) == expected
