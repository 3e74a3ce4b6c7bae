import numpy as np
import pytest

from cellflow.aggregate.screening import Screening, compute_screening_score
from cellflow.stages import CellflowError, CellSchema


def score_high_grade(probabilities):
    return compute_screening_score(np.zeros(len(probabilities)), probabilities)


def test_few_clear_cells_outrank_many_doubtful_ones():
    rng = np.random.default_rng(0)

    def draw_normal_slide(false_positive_count):
        doubtful = rng.uniform(0.5, 0.9, false_positive_count)
        return np.concatenate([rng.uniform(0, 0.1, 50_000), doubtful])

    positive = np.append(draw_normal_slide(100), [0.99, 0.99, 0.99])
    assert score_high_grade(positive) > score_high_grade(draw_normal_slide(1000))


def test_high_grade_outranks_low_grade():
    assert compute_screening_score([0.0], [0.9]) > compute_screening_score([0.9], [0.0])


def test_score_is_finite_for_saturated_probabilities_and_null_without_cells():
    assert np.isfinite(score_high_grade([1.0, 0.0, np.nan]))
    assert np.isnan(score_high_grade([]))


def test_model_without_grades_is_rejected():
    with pytest.raises(CellflowError, match="class NILM"):
        Screening().outputs(CellSchema(("x", "y"), {"class": ("normal", "abnormal")}))
