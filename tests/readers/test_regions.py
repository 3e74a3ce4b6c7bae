import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
import shapely
from support.labelled_data import make_feature

from cellflow.errors import CellflowError, ImageError
from cellflow.readers.regions import RegionFiles, read_regions


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_square(start, end):
    return [[start, start], [end, start], [end, end], [start, end]]


def read_region_areas(name, text):
    Path(name).write_text(text)
    regions = read_regions(name)
    assert all(region.is_valid for region in regions.values())
    return {name: region.area for name, region in regions.items()}


def make_imagescope_xml(*layers):
    def format_region(points, **attributes):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        text = " ".join(f'{key}="{value}"' for key, value in attributes.items())
        return f"<Region {text}><Vertices>{vertices}</Vertices></Region>"

    body = "".join(
        f'<Annotation Name="{name}"><Regions>{"".join(format_region(p, **a) for p, a in shapes)}'
        "</Regions></Annotation>"
        for name, shapes in layers
    )
    return f"<Annotations>{body}</Annotations>"


def test_qupath_names_classes_holes_and_ignore_class():
    named = make_feature("Polygon", [make_square(200, 210)], "Tumor")
    named["properties"]["name"] = "core A"
    features = [
        make_feature("Polygon", [make_square(0, 100), make_square(10, 20)], "Tumor"),
        make_feature("MultiPolygon", [[make_square(90, 110)], [make_square(300, 301)]], "Tumor"),
        make_feature("Polygon", [make_square(30, 35)], "Ignore*"),
        make_feature("Polygon", [[[0, 0], [10, 10], [10, 0], [0, 10]]]),
        make_feature("Polygon", [make_square(0, 5)], "Stroma", "cell"),
        make_feature("LineString", make_square(0, 5), "Stroma"),
        make_feature("Point", [1, 1], "Stroma"),
        named,
    ]
    expected = {"Tumor": 10_000 - 100 + 300 + 1 - 25, "Region 1": 50, "core A": 100}
    assert read_region_areas("a.geojson", json.dumps({"features": features})) == expected
    Path("b.json").write_text(json.dumps(features[2]))
    [(name, rest)] = read_regions("b.json").items()
    assert name == "Rest" and (rest & shapely.box(0, 0, 100, 100)).area == 10_000 - 25


def test_imagescope_shapes_and_negative_regions():
    tumour = [
        (make_square(0, 100), {"Type": 0}),
        (make_square(10, 50), {"Type": 0, "NegativeROA": 1}),
        (make_square(20, 30), {"Type": 1}),
        ([[0, 0], [500, 500]], {"Type": 4}),
    ]
    other = [
        ([[0, 0], [40, 20]], {"Type": 2, "Text": "gland"}),
        ([[60, 60], [0, "0,0"]], {"Type": 1}),
    ]
    actual = read_region_areas("a.xml", make_imagescope_xml(("tumour", tumour), ("", other)))
    expected = {"tumour": 10_000 - 1600 + 100, "gland": math.pi * 200, "Layer 2": 3600}
    assert actual == pytest.approx(expected, rel=1e-4)
    folds = [(make_square(0, 10), {"NegativeROA": 1})]
    assert read_region_areas("b.xml", make_imagescope_xml(("a", tumour[:1]), ("folds", folds))) == {
        "a": 9900
    }


def test_asap_points_are_ordered():
    corners = zip((0, 2, 1, 3), ((0, 0), (8, 4), (8, 0), (0, 4)), strict=True)
    points = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in corners)
    shapes = "".join(
        f'<Annotation Name="own" Type="{kind}" PartOfGroup="{group}">{points}</Annotation>'
        for kind, group in (("Rectangle", "None"), ("Polygon", "tumour"), ("PointSet", "marks"))
    )
    text = f"<ASAP_Annotations>{shapes}</ASAP_Annotations>"
    assert read_region_areas("a.xml", text) == {"own": 32, "tumour": 32}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", "<Annotations>", "cannot be read"),
        ("a.xml", "<OME/>", "neither ASAP nor ImageScope"),
        ("a.xml", make_imagescope_xml(("a", [([[0, "nan"]], {})])), "cannot be read"),
        ("a.json", '{"settings": 1}', "cannot be read"),
        ("a.geojson", '{"features": []}', "no annotation with an area"),
    ],
)
def test_error_names_the_file(name, text, cause):
    with pytest.raises(ImageError, match=f"{name}.*{cause}"):
        read_region_areas(name, text)


def test_real_files(data):
    directory = data / "annotations"
    assert list(read_regions(directory / "qupath05.geojson")) == ["UT", "I"]
    assert list(read_regions(directory / "CMU-1_classification.xml")) == ["malignant", "benign"]
    [holed] = read_regions(directory / "holed.geojson").values()
    assert holed.bounds == (10098, 16763, 13369, 19491) and len(holed.interiors) == 1
    with pytest.raises(ImageError, match="cells are not regions"):
        read_regions(directory / "test_object_classification.geojson")
    file = directory / "TCGA-EJ-5518-01Z-00-DX1.xml"
    regions = read_regions(file)
    stated = [float(region.get("Area")) for region in ElementTree.parse(file).iter("Region")]
    assert list(regions) == ["CaP", "Layer 3", "Layer 4"]
    expected = [stated[0] + stated[1], *stated[2:]]
    assert [region.area for region in regions.values()] == pytest.approx(expected, rel=0.01)


def pair_paths(files, images, scene=""):
    for name in files:
        Path("r", name).parent.mkdir(parents=True, exist_ok=True)
        Path("r", name).write_text("[]")
    regions = RegionFiles.find("r", images)
    paths = (regions.get_path(image, scene) for image in images)
    return [path and str(path.relative_to(Path("r").absolute())) for path in paths]


def test_files_are_paired_by_name():
    pairs = {
        "a.svs": "A.XML",
        "p1/a.svs": "p1/a.svs.geojson",
        "p2/b.ome.tif": "b.json",
        "c.v2.png": "drawn/c.v2.xml",
        "../d#1.png": "_up/d#1.geojson",
        "p3/e.svs": None,
    }
    assert pair_paths([*filter(None, pairs.values()), "p4/e.xml", "._a.xml"], pairs) == [
        *pairs.values()
    ]


@pytest.mark.parametrize(
    ("file", "scene"),
    [
        ("a.qptiff - resolution #1.geojson", ""),
        ("a.qptiff - Image0.geojson", ""),
        ("saved/A.qptiff - 20x_BF_01.geojson", ""),
        ("a.qptiff - Scene #2.geojson", "s1"),
    ],
)
def test_qupath_default_file_name_is_paired(file, scene):
    assert pair_paths([file], ["a.qptiff", "b.qptiff"], scene) == [file, None]


def test_exact_name_beats_a_qupath_series_name():
    file = "a.tif - Copy.geojson"
    assert pair_paths([file], ["a.tif", "a.tif - Copy.png"]) == [None, file]


def test_scene_file_overrides_image_file():
    files = ["a.czi#s1.xml", "a.xml"]
    assert [pair_paths(files, ["a.czi"], scene)[0] for scene in ("s1", "s2")] == files


@pytest.mark.parametrize(
    ("files", "images", "cause"),
    [
        (["a.xml"], ["p1/a.svs", "p2/a.svs"], "could belong to p1/a.svs or to p2/a.svs"),
        (["a.xml", "a.geojson"], ["a.svs"], "keep one"),
        (["b.xml"], ["a.svs"], "named after an image"),
        ([], ["a.svs"], "does not exist"),
    ],
)
def test_ambiguous_pairing_is_refused(files, images, cause):
    with pytest.raises(CellflowError, match=cause):
        pair_paths(files, images)


def test_single_file_applies_to_every_image():
    Path("r.geojson").write_text(json.dumps(make_feature("Polygon", [make_square(0, 9)])))
    assert RegionFiles.find("r.geojson", ["a.svs"]).get_path("b.svs", "s0").name == "r.geojson"


def test_names_that_differ_in_case_are_one_region():
    squares = {"Tumor": (0, 10), "TUMOR ": (20, 30), "ignore*": (2, 4)}
    features = [make_feature("Polygon", [make_square(*s)], name) for name, s in squares.items()]
    assert read_region_areas("a.geojson", json.dumps(features)) == {"Tumor": 196}


def test_geojson_syntax_error_gives_its_position_without_python_names():
    with pytest.raises(ImageError, match=r"cannot be read \(Expecting value: line 2 column 1"):
        read_region_areas("a.geojson", "[\n")
