import json
import shutil

import pytest
from support.images import draw_nuclei, generate_centres, write_archive, write_image

import cellflow


def write_rectangle(path, width):
    ring = [[0, 0], [width, 0], [width, 500], [0, 500], [0, 0]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    path.write_text(json.dumps([feature | {"properties": {"name": "left"}}]))


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """Three crops and a slide in "in", two models, two ROI files, and a manifest."""
    root = tmp_path_factory.mktemp("template")
    write_archive(root / "in", crop_count=3, slide_size=160)
    write_image(root / "field.png", draw_nuclei(200, 200))
    for name, classes in (("first", "ab"), ("second", "xyz")):
        centres = enumerate(generate_centres(200, 200))
        rows = [f"field.png,{x},{y},{classes[index % len(classes)]}" for index, (y, x) in centres]
        (root / "points.csv").write_text("\n".join(["image,x,y,class", *rows]))
        options = {"segmenter": "watershed", "features": "shape", "classifier": "elm", "folds": 0}
        cellflow.train(root / "points.csv", root / f"{name}.model", mpp=0.5, **options)
    write_rectangle(root / "narrow.geojson", 60)
    write_rectangle(root / "wide.geojson", 100)
    rows = [f"in/{path.name},0.5,P{i // 2}" for i, path in enumerate(sorted(root.glob("in/*")))]
    (root / "cohort.csv").write_text("\n".join(["image,mpp,patient", *rows]))
    return root


@pytest.fixture
def workspace(template, tmp_path, monkeypatch):
    """A copy of `template` as the working directory."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
