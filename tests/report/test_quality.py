import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from support.images import draw_nuclei, write_image
from support.reports import (
    REPORT_PIPELINE,
    draw_two_class_field,
    read_quality_flags,
    write_point_labels,
)

import cellflow
from cellflow.cli import main
from cellflow.pipeline.model import Model, ModelCard
from cellflow.report import quality
from cellflow.report.drift import DriftScorer, fit_reference
from cellflow.report.rendering import Display


@pytest.mark.slow
def test_each_defect_raises_its_flag_and_good_images_raise_none(tmp_path, model):
    images = {f"good{seed}": draw_two_class_field(300, 300, seed=seed + 5)[0] for seed in range(8)}
    good = images["good0"]
    images["blurred"] = cv2.GaussianBlur(good, (0, 0), 5)
    images["odd stain"] = good[..., [0, 2, 1]]
    images["no specimen"] = draw_nuclei(300, 300, centres=[])
    images["unlike training"] = cv2.resize(good, None, fx=1, fy=2)
    for name, image in images.items():
        write_image(tmp_path / "in" / f"{name}.png", image)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", model=model, mpp=0.5)
    column = run.images.set_index("image").qc_flags.fillna("")
    assert column["good0.png"] == "" and "unlike training" in column["unlike training.png"].split(
        ";"
    )
    assert (
        "no specimen: no specimen.png"
        in CliRunner().invoke(main, ["status", str(tmp_path / "out")]).stdout
    )
    for image, raised in read_quality_flags(run.directory.report).items():
        assert not raised if image.startswith("good") else image[:-4] in raised


def test_sharpness_matches_its_definition_and_ignores_noise():
    sharp = draw_nuclei(72, 72, 20)[..., 1:2].copy()
    plane, at = sharp[..., 0].astype(float), np.arange(0, 64, 4)

    def sum_squares(lag):
        shifted = plane[np.ix_(at + lag, at)], plane[np.ix_(at, at + lag)]
        return sum(np.square(other - plane[np.ix_(at, at)]).sum() for other in shifted)

    expected = (sum_squares(2) - sum_squares(1)) / (sum_squares(8) - sum_squares(1))
    assert quality.measure_image_quality([sharp], Display(), None)[0] == pytest.approx(expected)
    soft = cv2.GaussianBlur(draw_nuclei(400, 400), (0, 0), 5)
    noisy = cv2.subtract(soft, np.random.default_rng(0).integers(0, 20, soft.shape, np.uint8))
    assert quality.measure_image_quality([noisy], Display(), None)[0] < 0.075


def score_rows(scorer, rows):
    return scorer.score_images(rows, np.zeros(len(rows), int), 1)[0]


def make_model(estimator, reference=None):
    model = Model(ModelCard(None, False, [], [], [], "elm", 1, {}, reference=reference), b"")
    vars(model)["estimator"] = estimator
    return model


@pytest.mark.parametrize("name", ["elm", "least-cost"])
def test_model_without_reference_uses_its_scaler(name):
    rows = np.random.default_rng(0).normal(50, 3, (400, 12))
    scorer = DriftScorer(make_model(cellflow.make_classifier(name).fit(rows, rows[:, 0] > 52)))
    assert score_rows(scorer, rows) == pytest.approx(1, abs=0.05)
    assert score_rows(scorer, rows + 9) > 2
    assert np.isnan(score_rows(DriftScorer(make_model(object())), rows))


@pytest.mark.slow
def test_training_data_is_not_flagged_after_resampling(tmp_path):
    points, options = write_point_labels(tmp_path / "in"), {"mpp": 0.5, **REPORT_PIPELINE}
    model = cellflow.train(points, tmp_path / "m", classifier="smote", folds=0, **options)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", model=model, mpp=0.5)
    assert not any(read_quality_flags(run.directory.report).values())
    rows = run.cells[model.card.columns].to_numpy()
    assert np.isnan(score_rows(DriftScorer(make_model(model.estimator)), rows))


@pytest.mark.parametrize("row_count", [60, 2000])
def test_reference_detects_rows_off_a_low_rank_embedding(row_count):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, 128))
    rows = rng.normal(size=(2 * row_count, 4)) @ basis + rng.normal(0, 0.3, (2 * row_count, 128))
    rows[:, 0], rows[:, 1], rows[::7, 2] = np.nan, 3, np.inf
    training, test = np.split(rows, 2)
    reference = fit_reference(training, training[:, 5] > 0, np.arange(row_count) % 6)
    scorer = DriftScorer(make_model(None, reference))
    assert score_rows(scorer, test) == pytest.approx(1, abs=0.25)
    # Shuffling each column keeps its distribution, so a per-column test would detect nothing.
    assert score_rows(scorer, rng.permuted(test, axis=0)) > 2


def test_common_shift_is_detected_below_the_distance_limit():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 64))
    reference = fit_reference(rows[:2000], np.zeros(2000, int), np.arange(2000) % 20)
    scorer = DriftScorer(make_model(None, reference))
    assert score_rows(scorer, rows[2000:]) < 1.1 and score_rows(scorer, rows[2000:] + 0.7) > 1.6


def test_cohort_of_single_cell_images_is_flagged_together():
    def count_flagged(drift):
        ones, metrics = np.ones(len(drift)), np.full((len(drift), 4), np.nan)
        return np.count_nonzero(quality.compute_flag_bits(ones, ones, drift, metrics))

    noise = np.random.default_rng(0).normal(0, 0.15, 100)
    assert (count_flagged(1 + noise), count_flagged(1.8 + noise)) == (0, 100)


@pytest.mark.slow
def test_unlabelled_cells_of_the_training_images_do_not_raise_the_flag(tmp_path):
    points = write_point_labels(tmp_path / "in")
    lines = [line for line in points.read_text().split() if not line.endswith("tumour")]
    rows = [line.replace("normal", "ab"[index % 2]) for index, line in enumerate(lines)]
    points.write_text("\n".join(rows))
    options = {"mpp": 0.5, "classifier": "elm", "folds": 0, **REPORT_PIPELINE}
    model = cellflow.train(points, tmp_path / "m", **options)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", model=model, mpp=0.5)
    assert not any(read_quality_flags(run.directory.report).values())
