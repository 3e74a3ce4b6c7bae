import shlex

import pytest
from support.viewer import serve_run

import cellflow
from cellflow.pipeline.model import Model

pytestmark = pytest.mark.slow


def get_label(client, cell, **query):
    [selected] = client.select_cell(cell, **query)["cells"]
    return selected["label"], selected["is_labelled"]


def test_undo_withdraws_only_its_own_edit(client, cells):
    normal = cells[cells["class"] == "normal"][:2]
    first_edit = client.label_cells(normal, "tumour")
    client.label_cells(normal[1:], "not a cell")
    assert get_label(client, normal.iloc[0]) == ("tumour", True)
    client.call("undo", {"id": first_edit})
    assert get_label(client, normal.iloc[0]) == ("normal", False)
    assert get_label(client, normal.iloc[1]) == ("not a cell", True)


def test_removing_an_applied_label_restores_the_predicted_class(client, run_copy, cells):
    normal = cells[cells["class"] == "normal"][-1:]
    client.label_cells(normal, "tumour")
    client.viewer.session.close()
    assert cellflow.open_run(run_copy).cells["class"][normal.index[0]] == "tumour"
    client.label_cells(normal, None)
    assert get_label(client, normal.iloc[0]) == ("normal", False)


def test_classes_are_validated_and_keep_their_order(client, cells):
    client.call("classes", {"add": "zeta"})
    assert client.call("classes", {"add": " a  b "})["classes"][2:] == ["zeta", "a b"]
    client.label_cells(cells[:1], "a b")
    for body in {"add": "Tumour"}, {"add": " "}, {"add": "Not a cell"}, {"remove": "a b"}:
        assert client.request("api/classes", body).status_code == 400
    assert client.call("classes", {"remove": "zeta"})["classes"] == ["normal", "tumour", "a b"]


def test_labels_follow_their_position_after_a_new_segmentation(unclassified_run, tmp_path):
    labelled = cellflow.open_run(unclassified_run).cells[5:6]
    with serve_run(unclassified_run) as client:
        client.call("classes", {"add": "a"})
        client.label_cells(labelled.assign(x=labelled["x"] + 2), "a")
        cellflow.run(tmp_path / "in", unclassified_run, settings=["pipeline.working_mpp=0.7"])
        client.call("run")
        assert get_label(client, labelled.iloc[0]) == ("a", True)
        assert dict(client.call("image", image="0.png")["counts"])["a"] == 1


def test_first_model_is_previewed_scored_and_applied(unclassified_run, tmp_path):
    cells = cellflow.open_run(unclassified_run).cells
    expected = (cells["nucleus_area_px2"] > 330).map({True: "large", False: "small"})
    with serve_run(unclassified_run) as client:
        for name in "large", "small":
            assert client.request("api/retrain", {}).status_code == 400
            client.call("classes", {"add": name})
            client.label_cells(cells[expected == name][::2], name)
        client.label_cells(cells[:1], "not a cell")
        preview = client.call("retrain", {})["id"]
        counts = dict(client.call("image", image="2.png", preview=preview)["counts"])
        assert counts["large"] == ((expected == "large") & (cells["image"] == "2.png")).sum() > 0
        scores = client.call("scores", preview=preview)
        assert scores["method"] == "3 folds of whole images" and scores["accuracy"] > 0.95
        assert client.call("gallery", preview=preview)["order"] == "uncertain"
        saved = client.call("model", {"preview": preview})
        assert client.call("model", preview=preview) == Model.load(saved["path"]).to_bytes()

    assert shlex.split(saved["command"])[:3] == ["cellflow", "run", str(tmp_path / "in")]
    cellflow.run(tmp_path / "in", unclassified_run, model=saved["path"])
    run = cellflow.open_run(unclassified_run)
    assert run.status["tiles"]["computed"] == 0
    assert run.cells["class"].tolist() == ["not a cell", *expected[1:]]


def test_command_for_a_saved_model_keeps_the_aggregators(client, cells):
    for name, labelled in cells[:40].groupby("class"):
        client.label_cells(labelled, name)
    saved = client.call("model", {"preview": client.call("retrain", {})["id"]})
    assert saved["command"].endswith("--aggregators hotspots --set hotspots.area_mm2=0.01")


def test_command_for_a_saved_model_omits_aggregators_that_need_other_classes(
    inputs, run_copy, cells
):
    cellflow.run(inputs, run_copy, settings={"hotspots.targets": "tumour"})
    with serve_run(run_copy) as client:
        client.call("classes", {"add": "new"})
        client.label_cells(cells[:10], "normal")
        client.label_cells(cells[10:20], "new")
        saved = client.call("model", {"preview": client.call("retrain", {})["id"]})
    assert saved["command"].endswith(".model")
    assert "omits the aggregator hotspots: targets names 'tumour'" in saved["notes"][0]
