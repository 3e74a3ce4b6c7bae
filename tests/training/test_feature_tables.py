import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from cellflow.errors import CellflowError
from cellflow.training.datasets.feature_tables import read_feature_table

KEEL = """@relation cells
@attribute 'area' real [0, 9]
@attribute stain{pap, he}
@attribute kind {normal, odd}
@inputs area, stain
@outputs kind
@data
1.5, pap, normal
% a remark
?, he, odd
3, <null>, normal
"""


def write_and_read_table(directory, text, name="t.csv"):
    (directory / name).write_text(text)
    return read_feature_table(directory / name)


@pytest.mark.parametrize("form", ["csv", "keel", "parquet"])
def test_formats_give_the_same_features(tmp_path, form):
    if form == "csv":
        table = write_and_read_table(
            tmp_path, "ID;Class;area;stain\n1;normal;1,5;pap\n2;odd;NA;he\n3;Normal;3;\n"
        )
    elif form == "keel":
        table = write_and_read_table(tmp_path, KEEL, "t.dat")
    else:
        columns = {"area": [1.5, None, 3], "stain": ["pap", "he", None]}
        pq.write_table(pa.table(columns | {"y": ["normal", "odd", "normal"]}), tmp_path / "t.pq")
        table = read_feature_table(tmp_path / "t.pq")
    assert (table.columns, table.groups) == (["area", "stain=he", "stain=pap"], None)
    assert table.features.dtype == np.float32
    assert_array_equal(table.features, [[1.5, 0, 1], [np.nan, 1, 0], [3, np.nan, np.nan]])
    assert table.classes.tolist() == ["normal", "odd", "normal"]


def test_cell_table_yields_only_measurement_columns(tmp_path):
    table = write_and_read_table(
        tmp_path, "image,cell_id,x,y,area,class,p_a,p_b\ns.svs,1,5,6,70,a,0.9,0.1\n"
    )
    assert (table.columns, table.groups.tolist()) == (["area"], ["s.svs"])


def test_x_and_y_are_features_without_an_image(tmp_path):
    table = write_and_read_table(tmp_path, "x,y,p_value,Group,label\n1,2,3,g,1.0\n4,5,6,h,1\n")
    assert (table.columns, table.groups.tolist()) == (["x", "y", "p_value"], ["g", "h"])
    assert table.classes.tolist() == ["1", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,class\n1,x\noops,y\n3,x\n", "line 3: 'oops' in column 'a'"),
        ("a,class\n1,x\n2,\n", "line 3: 'class' is missing"),
        ("1.5,2,x\n2.5,3,y\n", "add a header"),
        ("id,class\n1,x\n", "no column of features"),
        ("a,class\n", "no rows"),
        ("a,class\n" + "".join(f"{n // 2}%,x\n" for n in range(30)), "'0%' in column 'a'"),
        ("name,class\n" + "".join(f"n{n},x\n" for n in range(30)), "'name' has 30 different"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(CellflowError, match=message):
        write_and_read_table(tmp_path, text)


def test_short_keel_row_is_refused(tmp_path):
    with pytest.raises(CellflowError, match="line 12: 2 values for 3"):
        write_and_read_table(tmp_path, KEEL + "1, pap\n", "t.dat")


def test_keel_outputs_name_the_class(tmp_path):
    table = write_and_read_table(
        tmp_path, KEEL.replace("@outputs kind", "@Outputs 'KIND'"), "t.dat"
    )
    assert table.columns == ["area", "stain=he", "stain=pap"]
    with pytest.raises(CellflowError, match="@outputs is 'kind, stain'"):
        write_and_read_table(
            tmp_path, KEEL.replace("@outputs kind", "@outputs kind, stain"), "t.dat"
        )


def test_public_tables(data):
    for path in data.glob("keel/*/*"):
        table = read_feature_table(path)
        rows = [line for line in path.read_text().splitlines() if line.strip() and line[0] != "@"]
        assert len(table.features) == len(rows) - (path.suffix == ".csv")
        assert (len(set(table.classes)) == 2) == (path.parent.name == "binary")
    assert read_feature_table(data / "herlev/authors_features.csv").features.shape == (681, 20)
