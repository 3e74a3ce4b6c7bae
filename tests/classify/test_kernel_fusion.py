import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from cellflow.classify.kernel_elm import KernelELM
from cellflow.classify.kernel_fusion import PCASVM, KernelFusion
from cellflow.classify.reduction import fit_principal_axes
from cellflow.testing import check_stage

COLUMN_GROUPS = [[0, 1], list(range(2, 1002))]


def generate_signal_and_noise(rows, seed):
    rng = np.random.default_rng(seed)
    codes, X = rng.integers(2, size=rows), rng.standard_normal((rows, 1002)).astype(np.float32)
    X[:, 0] += 4 * codes
    return X, codes


def test_components_match_pca_with_unit_mean_variance():
    rows = np.random.default_rng(0).standard_normal((40, 90)) * np.linspace(0.1, 3, 90)
    rows -= rows.mean(axis=0)
    actual, expected = (
        rows @ fit_principal_axes(rows, 5),
        PCA(5, svd_solver="full").fit_transform(rows),
    )
    np.testing.assert_allclose(pdist(actual), pdist(expected / expected.std()), rtol=1e-4)
    assert fit_principal_axes(rows, 256).shape == (90, 39)


@pytest.mark.parametrize("classifier_class", [KernelFusion, PCASVM])
def test_wide_descriptor_does_not_dominate(classifier_class):
    train, test = generate_signal_and_noise(100, 0), generate_signal_and_noise(200, 1)
    fused = classifier_class(column_groups=COLUMN_GROUPS, components=8, random_state=0).fit(*train)
    assert [projection.output_width for projection in fused.scaler_.projections] == [2, 8]
    assert fused.score(*test) > 0.9 > KernelELM(random_state=0).fit(*train).score(*test)


def test_single_descriptor_equals_kernel_elm():
    X, y = generate_signal_and_noise(60, 0)
    searched = {"C": None, "gamma": None, "random_state": 0}
    fitted = (
        classifier_class(**searched).fit(X[:, :5], y)
        for classifier_class in (KernelFusion, KernelELM)
    )
    np.testing.assert_allclose(*(model.predict_proba(X[:, :5]) for model in fitted), atol=1e-5)


@pytest.mark.parametrize("classifier_class", [KernelFusion, PCASVM])
def test_passes_contract_checks(classifier_class):
    check_stage(classifier_class, parameters={"components": 3}, skip=["worker", "speed"])


def test_empty_wide_descriptor_is_ignored():
    X, y = generate_signal_and_noise(60, 0)
    X[:, 2:] = np.nan
    assert KernelFusion(column_groups=COLUMN_GROUPS, random_state=0).fit(X, y).score(X, y) > 0.9
