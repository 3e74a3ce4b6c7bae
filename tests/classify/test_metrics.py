import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from cellflow import metrics

CONFUSION = [[5, 2, 0], [10, 200, 1], [3, 5, 300]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cba", 0.733224),
        ("iam", 0.466447),
        ("mcc", 0.921993),
        ("confusion_entropy", 0.098135),
        ("relevance_recall", 0.727215),
        ("relevance_precision", 0.314880),
        ("relevance_cba", 0.313817),
    ],
)
def test_scores_match_worked_example(name, expected):
    assert metrics.CONFUSION_SCORES[name](CONFUSION) == pytest.approx(expected, abs=1e-6)


@given(st.integers(3, 6), st.integers(0, 1000))
def test_scores_match_sklearn(count, seed):
    rng, classes = np.random.default_rng(seed), np.array(list("abcdef")[:count])
    true = np.r_[classes, rng.choice(classes, 60)]
    tied = rng.integers(1, 4, (len(true), count)) + 2.0 * (true[:, None] == classes)
    probabilities = tied / tied.sum(axis=1, keepdims=True)
    predicted = classes[probabilities.argmax(axis=1)]
    expected = {
        "accuracy": reference.accuracy_score(true, predicted),
        "balanced_accuracy": reference.balanced_accuracy_score(true, predicted),
        "g_mean": reference.recall_score(true, predicted, average=None).prod() ** (1 / count),
        "macro_f1": reference.f1_score(true, predicted, average="macro"),
        "micro_f1": reference.f1_score(true, predicted, average="micro"),
        "kappa": reference.cohen_kappa_score(true, predicted),
        "mcc": reference.matthews_corrcoef(true, predicted),
        "auc": reference.roc_auc_score(true, probabilities, multi_class="ovo"),
    }
    scores = metrics.classification_scores(true, predicted, probabilities, classes)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_empty_class_is_excluded_from_means():
    confusion = [[3, 0, 1], [0, 4, 0], [0, 0, 0]]
    assert metrics.g_mean(confusion) == pytest.approx(0.75**0.5)
    assert all(np.isfinite(score(confusion)) for score in metrics.CONFUSION_SCORES.values())


@pytest.mark.filterwarnings("error")
def test_degenerate_confusion_matrices():
    assert metrics.g_mean([[5, 0], [2, 0]]) == metrics.mcc([[5, 0], [2, 0]]) == 0
    scores = metrics.classification_scores(["a"], ["a"], [[1, 0]], ["a", "b"])
    assert scores["accuracy"] == 1
    assert np.isnan([scores["auc"], scores["kappa"]]).all()


def test_equal_relevance_gives_unweighted_mean():
    weighted = metrics.relevance_recall(CONFUSION, relevance=[1, 1, 1])
    assert weighted == pytest.approx(metrics.balanced_accuracy(CONFUSION))


def test_unknown_label_is_named():
    with pytest.raises(ValueError, match="'z'"):
        metrics.confusion_matrix(["a"], ["z"], ["a", "b"])
