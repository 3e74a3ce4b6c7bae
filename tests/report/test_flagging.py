import types

import numpy as np
import pytest

from cellflow.report.flagging import FlaggedClasses


def make_model(classes, prior=None):
    counts = {name: 100 - index for index, name in enumerate(classes)}
    estimator = types.SimpleNamespace()
    if prior:
        estimator.balance_probabilities = lambda probabilities: probabilities / prior
    card = types.SimpleNamespace(classes=classes, counts=counts)
    return types.SimpleNamespace(card=card, estimator=estimator)


@pytest.mark.parametrize(
    "names",
    [
        "normal_columnar normal_superficiel !light_dysplastic !carcinoma_in_situ",
        "NILM !LSIL !HSIL !other",
        "benign !grade_2 stroma lymphocyte debris",
        "Dyskeratotic! Koilocytotic! Metaplastic Parabasal Superficial-Intermediate",
        "!Tumor Stroma Immune fibroblast",
        "nontumour !tumour",
        "0 !1",
        "negative !lymphocyte",
        "epithelial inflammatory !spindle",
        "!epithelial inflammatory stromal",
        "adenoma !carcinoma",
        "normal !non-keratinizing_SCC !keratinizing_SCC",
        "!non-Hodgkin_lymphoma !Hodgkin_lymphoma reactive",
        "benign !no_special_type !normal-like !negative_for_HER2 !notochordal",
        "healthy !lymphocytic_infiltrate !stromal_invasion Stromal_cells",
        "Non-Neoplastic no_tumor Negative_for_malignancy !grade_1",
        "NILM !high-grade !low-grade other",
    ],
)
def test_default_flagged_classes_follow_names_or_rarity(names):
    """A "!" marks the classes that are expected to be flagged."""
    model = make_model([name.strip("!") for name in names.split()])
    expected = tuple(name.strip("!") for name in names.split() if "!" in name)
    assert FlaggedClasses.choose(model).flagged == expected


def test_cell_scores_divide_out_the_training_prior():
    flagging = FlaggedClasses.choose(make_model(["normal", "tumour"], prior=[0.99, 0.01]))
    scores = flagging.score_cells(np.zeros(2, int), np.array([[0.99, 0.01], [np.nan, np.nan]]))
    assert scores == pytest.approx([0.5, 0])


def test_high_grade_cells_outrank_more_certain_low_grade_cells():
    model = make_model(["NILM", "high-grade", "low-grade", "other"])
    probabilities = np.array([[0, 0, 1, 0], [0.3, 0.5, 0.1, 0.1], [0, 0, 0, 1]])
    codes = probabilities.argmax(axis=1)
    scores = FlaggedClasses.choose(model).score_cells(codes, probabilities)
    assert np.argsort(-scores).tolist() == [1, 0, 2]
    assert FlaggedClasses.choose(model, "low-grade").score_cells(codes, probabilities).argmax() == 0
