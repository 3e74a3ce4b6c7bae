"""Every shipped stage passes the contract checks, and each check detects its violation."""

import base64
import shutil
import sys
import time

import numpy as np
import pytest
from classify import synthetic
from support import faulty_stages as stages
from support import isyntax_stub
from support.formats import write_lif, write_mcd
from support.images import draw_nuclei, write_image
from support.runs import run_cli

from cellflow import CellflowError
from cellflow.aggregate.diagnosis import TOP_COUNTS, CellScorer, Diagnosis
from cellflow.classify import storage
from cellflow.plugins import registry
from cellflow.testing import as_test, check_stage, collect_checks
from cellflow.testing.aggregators import generate_cell_table

SHIPPED = {registry.CORE_PACKAGE, "cellflow-example", "cellflow-imbalance", "cellflow-leaf"}
OFFERS = [entry.offer for entry in registry.list_entries() if entry.package in SHIPPED]
# Readers of formats that the checks cannot write: the optional library, and a real file.
REAL_FILE_EXAMPLES = {
    "czi": ("czifile", "nuc_small.czi"),
    "dicom": ("pydicom", "sm_image.dcm"),
    "nd2": ("nd2", "cluster.nd2"),
    "openslide": ("openslide", "CMU-1-Small-Region.svs"),
    "slideio": ("slideio", "CMU-1-Small-Region.svs"),
}
# Readers with no real file in the test data: the fixture that generates one.
EXAMPLE_FIXTURES = {
    "channel-files": "ndpis_example",
    "isyntax": "isyntax_example",
    "lif": "lif_example",
    "mcd": "mcd_example",
}
FAST_PARAMETERS = {"learner": "logistic", "learners": ["logistic", "knn"], "trees": 5, "rounds": 3}


@pytest.fixture
def lif_example(tmp_path):
    stack = np.random.default_rng(0).integers(0, 4096, (2, 3, 2, 40, 60), np.uint16)
    return write_lif(tmp_path / "a.lif", stack)


@pytest.fixture
def mcd_example(tmp_path):
    return write_mcd(tmp_path / "a.mcd", draw_nuclei(60, 90)[..., :2].astype(np.float32))


@pytest.fixture
def ndpis_example(tmp_path):
    for index, name in enumerate(["a-DAPI.tif", "a-FITC.tif"]):
        write_image(tmp_path / name, draw_nuclei(60, 90)[..., index])
    path = tmp_path / "a.ndpis"
    path.write_text(
        "[NanoZoomer Digital Pathology Image Set]\n"
        "NoImages=2\nImage0=a-DAPI.tif\nImage1=a-FITC.tif\n"
    )
    return path


@pytest.fixture
def isyntax_example(tmp_path, monkeypatch):
    """An iSyntax header, with the library stubbed in this process and on the worker's path."""
    shutil.copy(isyntax_stub.__file__, tmp_path / "isyntax.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "isyntax", isyntax_stub)
    path = tmp_path / "a.isyntax"
    path.write_text('<DataObject ObjectType="DPUfsImport">')
    return path


def fit_diagnosis_parameters():
    """Return the parameters of a `diagnosis` stage that is fitted on random inputs."""
    stage = Diagnosis(
        diagnoses=("benign", "malignant"),
        positive=("malignant",),
        columns=("nucleus_area_um2",),
        classes=generate_cell_table().schema.classes,
        scorer=CellScorer(median=[33], gain=[0.1], weights=[[1]], bias=[0]),
    )
    X = np.random.default_rng(0).normal(size=(20, stage.statistic_count + len(TOP_COUNTS) + 1))
    estimator = registry.make_classifier("elm").fit(X, np.array(stage.diagnoses * 10))
    return stage.model_dump() | {"classifier": base64.b64encode(storage.dumps(estimator)).decode()}


def get_fast_parameters(offer):
    if offer.name == "diagnosis":
        return fit_diagnosis_parameters()
    if not offer.target.startswith("cellflow_imbalance"):
        return synthetic.FAST_PARAMETERS.get(offer.name)
    known = registry.make_classifier(offer.name).get_params()
    return {key: value for key, value in FAST_PARAMETERS.items() if key in known}


@pytest.mark.slow
@pytest.mark.parametrize("offer", OFFERS, ids=lambda offer: offer.name)
def test_shipped_stage_passes_checks(offer, request):
    options = {"kind": offer.kind, "parameters": get_fast_parameters(offer)}
    if offer.kind != "exporter":  # exporters have no speed check
        options["skip"] = ["speed"]
    expected_skips = (
        {"tiling"}
        if getattr(registry.find_stage(offer.kind, offer.name).load(), "whole_image", 0)
        else set()
    )
    if offer.name in REAL_FILE_EXAMPLES:
        library, example = REAL_FILE_EXAMPLES[offer.name]
        pytest.importorskip(library)
        options["example"] = request.getfixturevalue("data") / "formats" / example
    elif offer.name in EXAMPLE_FIXTURES:
        options["example"] = request.getfixturevalue(EXAMPLE_FIXTURES[offer.name])
    if "example" in options:
        expected_skips = {"one_pixel", "dtypes"}
    assert {
        o.check for o in check_stage(offer.name, **options) if o.status == "skipped"
    } == expected_skips


test_as_test_creates_cases = as_test("shape", skip=["speed", "worker"])


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """A function that runs one check, with a fake CPU clock that only the stage advances."""
    monkeypatch.setattr(time, "process_time", lambda: stages.CLOCK[0])
    np.save(tmp_path / "example.npy", draw_nuclei(60, 90))

    def run_named_check(stage, name):
        example = tmp_path / "example.npy" if issubclass(stage, stages.NpyReader) else None
        return next(c for c in collect_checks(stage, example=example) if c.name == name).run()

    return run_named_check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "check", "message"), stages.FAULTY, ids=[row[0].__name__ for row in stages.FAULTY]
)
def test_check_detects_violation(stage, check, message, run_check):
    result = run_check(stage, check)
    assert (result.status, message in result.detail) == ("failed", True), result.detail
    # Only the classes of an installed package can be stored.
    assert check == "model_file" or run_check(stage.__base__, check).status == "passed"


@pytest.mark.parametrize(
    "valid_stage",
    [stages.MeanExtractor, stages.ThresholdSegmenter, stages.NpyReader, stages.NearestCentroid],
)
def test_every_check_has_a_faulty_stage(valid_stage):
    covered = {check for stage, check, _ in stages.FAULTY if issubclass(stage, valid_stage)}
    shared = (
        set()
        if valid_stage in (stages.MeanExtractor, stages.NearestCentroid)
        else {"parameters", "speed"}
    )
    assert {check.name for check in collect_checks(valid_stage)} <= covered | shared


@pytest.mark.slow
def test_check_stage_reports_all_failures():
    with pytest.raises(AssertionError, match=r"(?s)deterministic: .*worker: .*tiling: "):
        check_stage(stages.Noisy, skip=["speed"])
    with pytest.raises(CellflowError, match="no check 'sped'"):
        collect_checks("shape", skip=["sped"])
    with pytest.raises(CellflowError, match="no setting 'region'"):
        collect_checks("shape", parameters={"region": "cell"})
    with pytest.raises(CellflowError, match="no example file"):
        collect_checks("elm", example="table.csv")


@pytest.mark.slow
def test_check_without_detected_cells_is_skipped():
    results = {
        o.check: o
        for o in check_stage(stages.ThresholdSegmenter, example=np.full((300, 300), 255.0))
    }
    assert results["tiling"].status == "skipped"
    assert "give an example" in results["tiling"].detail


def test_aggregator_that_rejects_synthetic_tables_is_skipped():
    parameters_result, *results = check_stage("diagnosis")
    assert (parameters_result.check, parameters_result.status) == ("parameters", "passed")
    assert all(r.status == "skipped" and "must be trained" in r.detail for r in results)
    with pytest.raises(AssertionError, match=r"declared_outputs: .*must be trained"):
        check_stage("diagnosis", example=generate_cell_table(), skip=["worker"])


@pytest.mark.slow
def test_check_command_prints_results(tmp_path):
    example = write_image(tmp_path / "example.png", draw_nuclei(150, 300))
    output = run_cli("plugins", "check", "blobs", "--example", example, exit_code=1)
    assert "passed   tiling" in output
    assert "failed   dtypes" in output
    assert "megapixels per CPU second" in output
    assert "did you mean 'blobs'" in run_cli("plugins", "check", "blob", exit_code=2)
