import json
from pathlib import Path

import numpy as np
import pytest
from support.labelled_data import make_fields, write_csv
from support.reports import read_report_data

import cellflow
from cellflow.aggregate.diagnosis import MAX_CANDIDATES, Diagnosis
from cellflow.stages import CellSchema, CellTable
from cellflow.training.slide_classifier import fit_cell_scorer

pytestmark = pytest.mark.slow

OPTIONS = {"segmenter": "watershed", "features": "shape,intensity", "mpp": 0.25}


@pytest.fixture
def diagnoses(tmp_path):
    """Write slides.csv, of 16 images. Those with an odd index have 2 large nuclei among 16."""
    make_fields(tmp_path, 16, lambda index: index % 2 / 8)
    rows = [(f"images/{index}.png", ("benign", "cancer")[index % 2]) for index in range(16)]
    write_csv(tmp_path / "slides.csv", "image,diagnosis", rows)
    return dict(rows)


def test_run_predicts_diagnoses_and_reports_the_cells_behind_them(diagnoses, invoke_cli):
    options = "--segmenter watershed --features shape,intensity --mpp 0.25 --work work"
    completed = invoke_cli(f"train slides.csv {options} --out m")
    assert "16 diagnosed slides" in completed.stdout and "AUC 1.000" in completed.stdout
    run = cellflow.run("slides.csv", "out", model="m", mpp=0.25)
    images = run.images.set_index("image")
    assert images.predicted_diagnosis.to_dict() == diagnoses
    assert np.allclose(images.p_benign + images.p_cancer, 1)
    ranked = read_report_data(Path("out/report.html"))["images"]
    assert [diagnoses[name] for name in ranked] == ["cancer"] * 8 + ["benign"] * 8
    top_cells = run.cells.nlargest(16, "diagnosis_score")
    assert set(top_cells.index) == set(run.cells.nlargest(16, "nucleus_area_um2").index)

    result = json.loads(invoke_cli("evaluate slides.csv --model m --mpp 0.25 --json").stdout)
    assert result["level"] == "slide" and result["classifiers"][0]["confusion"] == [[8, 0], [0, 8]]
    with pytest.raises(cellflow.CellflowError, match="default-mpp"):
        cellflow.run("images", "unscaled", model="m")


def test_cell_model_adds_classes_and_stays_in_the_model(diagnoses):
    cell_model = cellflow.train("points.csv", "cells", classifier="elm", folds=0, **OPTIONS)
    options = {"cell_model": "cells", "aggregators": "proximity", "classifier": "svm", "folds": 0}
    stage = cellflow.train("slides.csv", "m", mpp=0.25, **options).card.pipeline["aggregators"][-1]
    assert "enrichment_large_with_small" in stage["parameters"]["values"]
    run = cellflow.run("images", "out", model="m", mpp=0.25)
    assert run.cells["class"].value_counts().to_dict() == cell_model.card.counts
    assert ((run.images.predicted_diagnosis == "cancer") == (run.images.count_large > 0)).all()


def test_cross_validation_does_not_leak_through_the_cell_scorer(tmp_path):
    make_fields(tmp_path, 30)
    labels = np.random.default_rng(0).permutation(["benign", "cancer"] * 15)
    rows = [(f"images/{index}.png", label) for index, label in enumerate(labels)]
    result = cellflow.evaluate(write_csv(Path("s.csv"), "image,diagnosis", rows), **OPTIONS)
    assert result["classifiers"][0]["two_class"]["auc"] < 0.75


@pytest.mark.slow
def test_class_per_image_is_refused_for_images_of_many_cells(rows, invoke_cli):
    write_csv(Path("t.csv"), "image,class", [(f"images/{i}.png", "ab"[i % 2]) for i in range(4)])
    for command in ("train t.csv --out m", "evaluate t.csv"):
        completed = invoke_cli(f"{command} --segmenter watershed --mpp 0.25 --work work")
        assert completed.exit_code == 2 and "image,diagnosis" in completed.stderr


def test_cell_scorer_finds_one_positive_cell_per_image():
    bags = np.random.default_rng(0).normal(size=(80, 50, 20)).astype(np.float32)
    targets = np.arange(80) % 2
    bags[targets == 1, 0, :3] += 4
    scorer = fit_cell_scorer(list(bags[:60]), targets[:60], 1)
    scores = scorer.standardize_values(bags[61::2]) @ np.ravel(scorer.weights)
    assert (scores.argmax(axis=1) == 0).mean() >= 0.8


def test_candidates_include_rare_cells_of_a_large_slide():
    values = np.random.default_rng(0).normal(size=(3, 50_000)).astype(np.float32)
    values[2, [7, 40_001]] = 9
    columns = {"x": np.abs(values[0]) * 999, "y": np.abs(values[1]) * 999, "a": values[2]}
    cells = CellTable(CellSchema(tuple(columns)), columns, None, 5000, 5000, 1e6)
    stage = Diagnosis(columns=("a",))
    statistics, candidates = stage.pool_cells(cells)
    assert len(statistics) == stage.statistic_count and len(candidates) <= MAX_CANDIDATES
    assert np.count_nonzero(candidates == 9) == 2
