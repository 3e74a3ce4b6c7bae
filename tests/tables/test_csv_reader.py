import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cellflow.errors import CellflowError
from cellflow.tables.csv_reader import read_table
from cellflow.tables.values import unify_spellings

CLEAN = "image,x,class\na.png,1.5,normal\nb c.png,1200,odd\n"
EQUIVALENT_FILES = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"'),
    "thousands": CLEAN.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200"),
    "full width": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "padded": CLEAN.replace("normal", "normal\0\0").replace("a.png", "a.png\0"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces and capitals": CLEAN.replace("image,x", " Image ,X").replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Cells of March,,\n\n" + CLEAN,
    "title with a comma": "Cells, March\n" + CLEAN.replace(",", ";"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "total": CLEAN + "Total,1201.5,\n",
    "statistics": CLEAN + "\nMean:,600.75,2\n,848,SD\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "two files joined": CLEAN.replace("b c", "image,x,class\nb c"),
    "row names": ",image,x,class\n0,a.png,1.5,normal\n1,b c.png,1200,odd",
}


def write_and_read_table(directory, text, **options):
    (directory / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(directory / "t.csv", **options)


@pytest.mark.parametrize("required", [(), ("image", "class")])
@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_table(tmp_path, form, required):
    table = write_and_read_table(tmp_path, EQUIVALENT_FILES[form], required=required)
    assert [name.lower() for name in table.columns] == ["image", "x", "class"]
    assert (table["image"], table["class"]) == (["a.png", "b c.png"], ["normal", "odd"])
    assert table.parse_numbers("x").tolist() == [1.5, 1200]


def test_missing_values_and_line_numbers(tmp_path):
    table = write_and_read_table(tmp_path, 'id,x\n\n"two\nlines",NA\nb\nc,?\nd,-2e3\n')
    assert list(table.lines) == [3, 5, 6, 7]
    assert_array_equal(table.parse_numbers("x"), [np.nan, np.nan, np.nan, -2000])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,y\na,1\n", "no column 'x'; its header has 'id', 'y'"),
        ("x,X\n1,2\n", "two columns called 'X'"),
        ("id,x\na,1\nb,big\n", "line 3: 'big' in column 'x' is not a number"),
        ("id,x\na,1_0\n", "line 2: '1_0'"),
        ("id,x\na,1,5\n", "line 2: '5' is in a column with no name"),
        ("id;x\na;1,5\nb;2.5\n", "line 3: '2.5'.*one decimal mark"),
        ('id,x\na,"1,234"\n', "line 2: '1,234'.*write 1.2340 or 1234"),
        ("id;x\na;1.234\n", "line 2: '1.234'.*thousands"),
        ('x,id\n1,"a\n2,b\n', "line 2: a quotation mark is not closed"),
        ("id,x\nü,1\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(CellflowError, match=message):
        write_and_read_table(tmp_path, text, required=["x"]).parse_numbers("x")


def test_repeated_label_is_not_a_footer(tmp_path):
    assert len(write_and_read_table(tmp_path, "x,class\n1,Average\n2,good\n3,average\n")) == 3
    assert len(write_and_read_table(tmp_path, "image,part\na.png,left\nb.png,total\n")) == 2


@pytest.mark.parametrize(
    "text",
    [
        "image,mpp\na.tif,0.5\nMax (2).tif,0.5\n",
        "image\na.tif\nTotal: left.png\n",
        "image\na.tif\nMean.tif\n",
        "image,mpp\ncase1,0.25\ncase2,0.5\nMax,0.3\n",
        "x,y,class\n1,5,PD\n2,6,CR\n3,7,SD\n",
        "x,y,class\n1,5,PD\n2,6,CR\n3,,SD\n",
        "class,x\nPartial,1\nNone,2\nTotal,7\n",
        "x,class\n1,Mid\n2,Min\n3,Max\n",
    ],
)
def test_data_row_with_a_summary_label_is_kept(tmp_path, text):
    assert len(write_and_read_table(tmp_path, text)) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("rows", "footer"),
    [
        ("image\na.tif\nb.tif\n", "Total\n"),
        ("image,mpp\na.tif,0.5\nb.tif,1\n", "Total (2 files),9\n"),
        ("id,x\n1,5\n2,6\n", "Mean,0\n"),
        ("class;x\nPD;1,5\nCR;2,5\n", "Sum;4\nMean;2,0\nSD;0,71\nCount;2\n"),
        ("x,class\n1,PD\n3,SD\n", "4,Total\n"),
    ],
)
def test_footer_is_dropped(tmp_path, rows, footer):
    assert (
        write_and_read_table(tmp_path, rows + footer).cells
        == write_and_read_table(tmp_path, rows).cells
    )
    assert len(write_and_read_table(tmp_path, rows)) == 2


def test_long_digit_run_does_not_backtrack(tmp_path):
    with pytest.raises(CellflowError, match="not a number"):
        write_and_read_table(tmp_path, f"x,y\n{'1' * 100_000}z,1\n").parse_numbers("x")


def test_wide_header_over_short_rows_is_refused(tmp_path):
    header = ",".join(f"c{n}" for n in range(10_000))
    with pytest.raises(CellflowError, match="10,000 columns"):
        write_and_read_table(tmp_path, header + "\n1" * 100_000, required=["c0"])


def test_unify_spellings():
    assert unify_spellings(["Round.", "round"]) == ["round"] * 2
    assert unify_spellings(["cafe\u0301", "caf\u00e9"]) == ["caf\u00e9"] * 2
    names = ["round.", "round", "Round", "round", "Aa", "AA"]
    assert unify_spellings(names) == [*["round"] * 4, "Aa", "AA"]


def test_short_header_is_not_a_title(tmp_path):
    with pytest.raises(CellflowError, match="line 2"):
        write_and_read_table(tmp_path, "area,class\n1,5,a\n2,5,b\n3,5,a\n")


@given(
    st.lists(st.tuples(st.text('ab,;"\t\n é').map(str.strip), st.floats(-1e9, 1e9)), min_size=1),
    st.sampled_from(",\t"),
)
def test_csv_writer_round_trip(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("name", "x"), *rows])
    table = read_table(path, required=["name"])
    assert list(zip(table["name"], table.parse_numbers("x"), strict=True)) == rows
