"""The built-in classifiers, which are scikit-learn estimators."""

from cellflow.hooks import Offer, hookimpl

DEFAULT_CLASSIFIER = "mlp"

_CLASSIFIERS = {
    "elm": "elm:ELM",
    "weighted-elm": "elm:WeightedELM",
    "cs-elm": "cost_elm:CostSensitiveELM",
    "elm-adacx": "cost_elm:BoostedELM",
    "kernel-elm": "kernel_elm:KernelELM",
    "kernel-fusion": "kernel_fusion:KernelFusion",
    "svm": "svm:SVM",
    "pca-svm": "kernel_fusion:PCASVM",
    "fuzzy-svm": "svm:FuzzySVM",
    "mixed-kernel-svm": "svm:MixedKernelSVM",
    "svm-rfe": "rfe:RFESVM",
    "rfe-fuzzy-svm": "rfe:RFEFuzzySVM",
    "pairwise-vote": "pairwise_vote:PairwiseVote",
    "fusion": "fusion:Fusion",
    "fusion-boost": "fusion:BoostedFusion",
    "mlp": "mlp:MLP",
    "logistic": "logistic:Logistic",
    "one-class": "one_class:OneClass",
    "least-cost": "wrappers:LeastCost",
    "covariate-weighted": "wrappers:CovariateWeighted",
}


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [Offer("classifier", name, f"{__name__}.{path}") for name, path in _CLASSIFIERS.items()]
