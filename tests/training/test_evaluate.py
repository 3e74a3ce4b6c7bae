import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.labelled_data import make_crops, make_fields, write_csv

import cellflow
from cellflow import CellflowError
from cellflow.runner import fit_pool
from cellflow.training import cross_validation, plots

pytestmark = pytest.mark.slow


def test_classifiers_are_ranked_with_spread_recall_and_confusion(table, invoke_cli):
    result = json.loads(invoke_cli("evaluate table.csv --classifier elm,svm --json").stdout)
    first, second = result["classifiers"]
    assert first["scores"]["macro_f1"] >= second["scores"]["macro_f1"] > 0.9
    assert result["classes"] == ["mild", "normal", "severe"]
    assert np.sum(first["confusion"], axis=1).tolist() == [40, 60, 20]
    assert first["spread"]["accuracy"] == pytest.approx(
        np.std(first["by_fold"]["accuracy"], ddof=1)
    )
    text = invoke_cli("evaluate table.csv --classifier elm,svm").stdout
    assert all(part in text for part in ("±", "Recall", f"Confusion matrix of {first['name']}"))
    assert not list(Path().glob(".*"))


def test_grouped_folds_prevent_leakage():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 5)
    values = rng.normal(size=(40, 6))[patients] + rng.normal(0, 0.01, (200, 6))
    rows = [(*row, patient % 2, patient) for row, patient in zip(values, patients, strict=True)]
    write_csv(Path("grouped.csv"), "a,b,c,d,e,f,class,group", rows)
    write_csv(Path("loose.csv"), "a,b,c,d,e,f,class", [row[:-1] for row in rows])
    grouped, loose = (
        cellflow.evaluate(name, classifier="elm")["classifiers"][0]["scores"]["accuracy"]
        for name in ("grouped.csv", "loose.csv")
    )
    assert grouped < 0.7 and loose > 0.95


def test_cells_of_an_image_are_one_group(rows):
    result = cellflow.evaluate("points.csv", mpp=0.25, classifier="elm")
    assert result["data"]["groups"] == result["folds"] == 4
    assert result["segmentation"]["scores"]["f1"] == 1
    write_csv(Path("one.csv"), "image,x,y,class", rows[:16])
    with pytest.raises(CellflowError, match="one group"):
        cellflow.evaluate("one.csv", mpp=0.25)
    assert "not cross-validated" in cellflow.train("one.csv", "m", mpp=0.25).report["notes"][0]


def test_predicted_counts_are_compared_with_true_counts_per_image(tmp_path, invoke_cli):
    rows = make_fields(tmp_path, 4, lambda index: index / 4)
    cellflow.train("points.csv", "m", mpp=0.25, folds=0, work="work", classifier="elm")
    write_csv(Path("points.csv"), "image,x,y,class", [(*row[:3], "small") for row in rows])
    [result] = cellflow.evaluate("points.csv", model="m", mpp=0.25, work="work")["classifiers"]
    assert result["counts"]["by_image"]["images/1.png"] == {"true": [0, 16], "predicted": [4, 12]}
    assert result["counts"]["fraction_error"] == {"large": 0.375, "small": 0.375}
    output = invoke_cli("evaluate points.csv --model m --mpp 0.25 --work work").stdout
    assert "images/3.png 12 / 0 4 / 16 all 24 / 0 40 / 64" in " ".join(output.split())


def test_default_classifier_stays_sensitive_to_a_rare_class():
    is_rare = np.arange(2000) < 60
    values = np.random.default_rng(0).normal(2 * is_rare)
    rows = zip(values, np.where(is_rare, "tumour", "normal"), strict=True)
    path = write_csv(Path("rare.csv"), "a,class", rows)
    [result] = cellflow.evaluate(path, folds=2)["classifiers"]
    assert result["recall"]["tumour"] < 0.6 and result["two_class"]["sensitivity"] > 0.75


def test_class_that_starts_with_non_is_positive(table):
    table.write_text(table.read_text().replace("severe", "non-keratinizing SCC"))
    [result] = cellflow.evaluate(table, classifier="elm")["classifiers"]
    assert result["two_class"]["positive"] == ["mild", "non-keratinizing SCC"]


def test_copies_of_a_file_are_one_group(tmp_path):
    make_crops(tmp_path / "crops")
    shutil.copy("crops/small/0.png", "crops/small/copy.png")
    data = cellflow.evaluate("crops", mpp=0.25, classifier="elm")["data"]
    assert (data["cells"], data["groups"]) == (13, 12)


def test_two_class_scores_follow_positive_and_merge(table):
    [best] = cellflow.evaluate(table, positive="mild,sev*", classifier="elm")["classifiers"]
    confusion, positive = np.array(best["confusion"]), [0, 2]
    assert best["two_class"]["sensitivity"] == confusion[np.ix_(positive, positive)].sum() / 60
    assert best["two_class"]["specificity"] == best["recall"]["normal"]
    merged = cellflow.evaluate(table, merge=["normal=normal", "abnormal=*"], classifier="elm")
    assert merged["data"]["counts"] == {"abnormal": 60, "normal": 60}
    assert merged["classifiers"][0]["two_class"]["positive"] == ["abnormal"]


def test_slides_are_scored_on_all_their_cells(tmp_path):
    rows = make_fields(tmp_path, 6, lambda index: 0.6 if index % 2 else 0.1)
    diagnosis = {f"images/{index}.png": "cancer" if index % 2 else "Normal" for index in range(6)}
    # One labelled cell of each kind on each slide, so the labels alone say nothing about it.
    few = {(row[0], row[3]): (*row, diagnosis[row[0]]) for row in rows}.values()
    write_csv(Path("few.csv"), "image,x,y,class,diagnosis", few)
    result = cellflow.evaluate("few.csv", mpp=0.25, positive="large", classifier="elm", work="work")
    slides = result["classifiers"][0]["slides"]
    assert result["data"]["cells"] == 12 and slides["positive"] == ["cancer"]
    assert [slides[key] for key in ("count", "sensitivity", "specificity", "auc")] == [6, 1, 1, 1]

    cellflow.train("few.csv", "m", mpp=0.25, classifier="elm", work="work")
    write_csv(Path("slides.csv"), "image,diagnosis", diagnosis.items())
    result = cellflow.evaluate("slides.csv", model="m", mpp=0.25, positive="small", work="work")
    assert result["classifiers"][0]["slides"]["auc"] == 0


def test_stored_model_is_scored_by_column_name_and_in_any_spelling(table):
    cellflow.train(table, "m", classes="normal,mild")
    rows = [line.split(",") for line in table.read_text().split()[1:]]
    write_csv(Path("new.csv"), "c,b,a,class", [(c, b, a, name.upper()) for a, b, c, name in rows])
    result = cellflow.evaluate("new.csv", model="m")
    recall = result["classifiers"][0]["recall"]
    assert recall["SEVERE"] == 0 and min(recall["mild"], recall["normal"]) > 0.9
    assert "does not know SEVERE" in result["data"]["notes"][0]
    merged = cellflow.evaluate("new.csv", model="m", merge={"ill": ["mild", "severe"]})
    assert merged["classifiers"][0]["recall"]["ill"] > 0.6
    write_csv(Path("less.csv"), "a,b,class", [(a, b, name) for a, b, _, name in rows])
    with pytest.raises(CellflowError, match="lacks the column 'c'"):
        cellflow.evaluate("less.csv", model="m")


def test_inapplicable_model_is_rejected_before_processing(rows):
    cellflow.train("points.csv", "m", mpp=0.25, folds=0)
    with pytest.raises(CellflowError, match="--default-mpp"):
        cellflow.evaluate("points.csv", model="m", work="work")
    with pytest.raises(CellflowError, match="features that this run does not measure"):
        cellflow.evaluate("points.csv", model="m", mpp=0.25, features="shape", work="work")
    assert not Path("work").exists()


def test_dask_gives_the_same_results(table, monkeypatch):
    from distributed import Client

    scores = cellflow.evaluate(table, classifier="elm,pairwise-vote", folds=2)
    model = cellflow.train(table, "m", classifier="svm", folds=0)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(
        processes=False, host="127.0.0.1", protocol="tcp://", set_as_default=False, **options
    ) as client:
        worker_state = client.cluster.workers[0].state
        assert (
            cellflow.evaluate(table, client=client, classifier="elm,pairwise-vote", folds=2)
            == scores
        )
        assert worker_state.executed_count == 4
        assert cellflow.train(table, "m", client=client, classifier="svm", folds=0) == model
        assert (task_count := worker_state.executed_count) > 4
        monkeypatch.setattr(fit_pool, "LARGE_TABLE", 0)
        assert (
            cellflow.evaluate(table, client=client, classifier="elm,pairwise-vote", folds=2)
            == scores
        )
        assert worker_state.executed_count > task_count
        with pytest.raises(CellflowError, match="class_weight names 'nobody'"):
            settings = {"svm.class_weight": {"nobody": 2}}
            cellflow.evaluate(table, client=client, classifier="svm", settings=settings)


def test_plots_are_written_for_each_section(rows):
    pytest.importorskip("matplotlib")
    paths = cellflow.evaluate("points.csv", mpp=0.25, classifier="elm", plots="plots")["plots"]
    names = {"ranking", "recall", "confusion-elm", "roc-cells", "segmentation"}
    assert {Path(path).stem for path in paths} == names
    assert all(np.array(Image.open(path)).std() > 0 for path in paths)


def test_missing_matplotlib_is_named_before_any_work(table, monkeypatch):
    monkeypatch.setattr(plots, "find_spec", lambda name: None)
    monkeypatch.delattr(cross_validation, "fit_classifier")
    with pytest.raises(CellflowError, match="pip install matplotlib"):
        cellflow.evaluate(table, plots="plots")


def test_cli_module_imports_are_lazy():
    code = "import sys, cellflow.cli.training; print({'numpy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
