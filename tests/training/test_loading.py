import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.labelled_data import (
    KINDS,
    draw_crop,
    make_circle,
    make_crops,
    make_feature,
    save_image,
    write_csv,
)

import cellflow
from cellflow import CellflowError
from cellflow.training.datasets.class_map import ClassMap
from cellflow.training.datasets.feature_tables import FeatureTable
from cellflow.training.datasets.loading import load_labelled_data


def test_spellings_that_differ_by_case_or_spaces_are_one_class():
    classes = ClassMap.from_labels(["B cell", "b  cell", "B cell", "Bcell", "T cell"])
    assert classes.names == ["B cell", "T cell"] and classes.get_code("Bcell") == 0


def test_label_table_saved_by_a_spreadsheet_is_parsed(rows):
    Path("p.csv").write_text(
        "\ufeffMy labels;;;;\r\nImage;X;Y;Class;MPP\r\n"
        "images\\0.png;32,5;32;small;0,25\r\n\r\n./images/0.png;96;32;Large ;\r\n"
    )
    [image] = load_labelled_data("p.csv").images
    assert (image.name, image.mpp) == ("images/0.png", 0.25)
    assert [(label.name, label.point) for label in image.labels] == [
        ("small", (32.5, 32)),
        ("Large", (96, 32)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,class\n", "no rows"),
        ("slide,diagnosis\nimages/0.png,benign", "has no column 'image'"),
        ("image,class\nimages/0.png,", "line 2: the class is missing"),
        ("image,class\nimages/0.png,a\nimages/0.png,b", "line 3: an earlier row"),
        ("image,class,mpp\nimages/0.png,a,0", "line 2: mpp is 0"),
        ("image,class,group\nimages/0.png,a,", "group is missing"),
        ("image,x,class\nimages/0.png,1,a", "no column 'y'"),
        ("image,x,y,class\nimages/0.png,1,,a", "x or y is missing"),
        ("image,x,y,class,mpp\nimages/0.png,1,1,a,1\nimages/0.png,9,9,a,2", "another mpp"),
        ("file,class\nimages/0.png,a", "no column 'image'"),
        ("image,class,age\ngone.png,a,31", "missing, such as gone.png"),
        ("image,class,group,diagnosis\nimages/0.png,a,1,no\nimages/1.png,a,1,yes", "'slide'"),
    ],
)
def test_label_table_errors_name_the_line(rows, text, message):
    Path("p.csv").write_text(text)
    with pytest.raises(CellflowError, match=message):
        load_labelled_data("p.csv")


def test_feature_table_may_have_an_image_column():
    write_csv(
        Path("t.csv"), "image,a,b,c,class", [("a.png", 1, 2, 3, "p"), ("b.png", 4, 5, 6, "q")]
    )
    table = load_labelled_data("t.csv")
    assert isinstance(table, FeatureTable) and table.columns == ["a", "b", "c"]


def test_split_directories_are_rejected_as_classes(tmp_path):
    for split in ("train", "test"):
        make_crops(tmp_path / split, 1)
    with pytest.raises(CellflowError, match="splits and not classes"):
        load_labelled_data(tmp_path)


@pytest.mark.slow
def test_qupath_points_detections_and_regions(rows):
    for index in range(4):
        own = rows[16 * index : 16 * index + 16]
        features = [
            make_feature("Polygon", [make_circle(128, 128, 500)], "Region*"),
            make_feature("Polygon", [[[0, 128], [256, 128], [256, 256], [0, 256]]], "stroma"),
            *(
                make_feature("Polygon", [make_circle(x, y, 9)], kind, "detection")
                for _, x, y, kind in own[:4]
            ),
            make_feature("MultiPoint", [[32, 224], [96, 224]], "dot"),
        ]
        Path(f"images/{index}.geojson").write_text(json.dumps({"features": features}))
    counts = cellflow.train(".", "m", mpp=0.25, classifier="elm", folds=0).card.counts
    assert (counts["stroma"], counts["dot"], counts["small"] + counts["large"]) == (24, 8, 16)
    Path("images/0.geojson").write_text("{")
    with pytest.raises(CellflowError, match=r"0\.geojson"):
        load_labelled_data(".")


@pytest.mark.slow
def test_herlev_layout_is_loaded():
    for seed, kind in enumerate([*KINDS] * 4):
        pixels, nucleus = draw_crop(kind, seed)
        colours = np.full(pixels.shape, (255, 0, 0), np.uint8)
        colours[10:70, 10:70], colours[10:20, 10:70] = (0, 0, 128), 0
        colours[nucleus > 0] = 0, 0, 255
        stem = f"smear/{kind}/15395834{seed // 4}-153958392-00{seed}"
        save_image(Path(f"{stem}.BMP"), pixels)
        save_image(Path(f"{stem}-d.bmp"), colours)
    report = cellflow.train("smear", "m", segmenter="masks", classifier="elm", work="work").report
    assert (report["images"], report["cells"], report["groups"]) == (8, 8, 2)
    assert (cellflow.open_run("work").cells.cell_area_px2 == 3600).all()


@pytest.mark.parametrize("cropped", [True, False])
@pytest.mark.slow
def test_sipakmed_layout_is_loaded(cropped):
    def write_contour(path, radius):
        path.write_text("\r\n".join(f"{x:.2f},{y:.2f}" for x, y in make_circle(40.5, 40.5, radius)))

    for seed, kind in enumerate([*KINDS] * 2):
        directory, field = Path(f"set/im_{kind}/im_{kind}"), f"00{seed // 2}"
        stems = {field: "01"} | {f"CROPPED/{field}_0{n}": "" for n in (1, 2) if cropped}
        for stem, number in stems.items():
            save_image(
                directory / f"{stem}.bmp",
                cv2.add(draw_crop(kind, seed)[0], int(stem[-1]) * np.ones(3)),
            )
            write_contour(directory / f"{stem}_nuc{number}.dat", KINDS[kind][0])
            write_contour(directory / f"{stem}_cyt{number}.dat", 30)
    model = cellflow.train("set", "m", segmenter="masks", classifier="elm", work="work")
    assert model.card.counts == dict.fromkeys(KINDS, 4 if cropped else 2)
    assert model.report["groups"] == 4
    assert np.allclose(cellflow.open_run("work").cells.cell_area_px2, np.pi * 900, rtol=0.02)


def test_herlev_groups_are_those_of_the_public_labels(data):
    with (data / "herlev/labels.csv").open() as file:
        expected = {row["image"]: (row["class"], row["group"]) for row in csv.DictReader(file)}
    images = load_labelled_data(data / "herlev").images
    assert {f"images/{image.name}": image.labels[0][:2] for image in images} == expected
    assert len(load_labelled_data(data / "herlev/as_published").images) == 7


def test_patient_may_have_slides_with_different_diagnoses(rows):
    Path("d.csv").write_text(
        "image,diagnosis,group\nimages/0.png,benign,P1\nimages/1.png,cancer,P1\n"
        "images/2.png,Benign.,P2\nimages/3.png,,P3\n"
    )
    data = load_labelled_data("d.csv")
    assert [image.group for image in data.images] == ["P1", "P1", "P2", "P3"]
    expected = {"images/0.png": "benign", "images/1.png": "cancer", "P2": "benign"}
    assert data.get_diagnoses() == expected
    assert data.notes == ["these images have no diagnosis: images/3.png"]
