import math
import zipfile

import numpy as np
import pytest
from support.runs import train_model

from cellflow import CellflowError
from cellflow.arrays.grid import Grid
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import parse_covariates
from cellflow.tables.class_names import select_classes


@pytest.mark.parametrize(
    ("text", "number"),
    [("1.234", 1.234), ("12,5", 12.5), ("1,234.5", 1234.5), ("NA", math.nan), ("", math.nan)],
)
def test_covariate_number_formats(text, number):
    np.testing.assert_equal(parse_covariates(["leaf_age"], {"Leaf Age": text}), [number])


@pytest.mark.parametrize(("text", "message"), [("1,234", "thousands"), ("old", "not a number")])
def test_ambiguous_covariate_is_rejected(text, message):
    with pytest.raises(CellflowError, match=message):
        parse_covariates(["age"], {"age": text})


def test_class_names_are_unicode_normalized():
    assert select_classes("le\u0301sion", ["l\u00e9sion", "normal"], "--flag") == {"l\u00e9sion"}


def test_excessive_downsample_is_rejected():
    with pytest.raises(CellflowError, match="too fine"):
        Grid.from_mpp(100, 100, 0.001, 1000)


@pytest.mark.slow
def test_corrupt_model_raises_cellflow_error(tmp_path):
    data, path = train_model(tmp_path / "a.model").read_bytes(), tmp_path / "b.model"
    rejected_count = 0
    for offset in (*range(40), *range(len(data) - 140, len(data))):
        for value in (1, 14, 255):
            path.write_bytes(data[:offset] + bytes([value]) + data[offset + 1 :])
            try:
                Model.load(path)
            except CellflowError:
                rejected_count += 1
    assert rejected_count > 100


def test_oversized_model_description_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", "[" + "[]," * 12_000_000 + "[]]")
    with pytest.raises(CellflowError, match="more than 32 MB"):
        Model.load(tmp_path / "a.model")
