"""Classifiers for imbalanced classes: decompositions, resamplers and ensembles."""

from cellflow.hooks import Offer, hookimpl

_CLASSIFIERS = {
    "ovo": "decompositions:OneVsOne",
    "ova": "decompositions:OneVsAll",
    "ovo-smote": "decompositions:SmoteOneVsOne",
    "ova-smote": "decompositions:SmoteOneVsAll",
    "all-and-one": "decompositions:AllAndOne",
    "oaho": "decompositions:OneVsHigherOrder",
    "dovo": "diversified:DiversifiedOneVsOne",
    "decoc": "diversified:DiversifiedCodes",
    "fuzzy-imb": "fuzzy:FuzzyRoughNeighbours",
    "bbo": "bbo:BoostedOversampling",
    "smote": "resamplers:Smote",
    "borderline-smote": "resamplers:BorderlineSmote",
    "adasyn": "resamplers:Adasyn",
    "random-over": "resamplers:RandomOver",
    "random-under": "resamplers:RandomUnder",
    "tomek-links": "resamplers:TomekLinkRemoval",
    "enn": "resamplers:EditedNeighbours",
    "easy-ensemble": "ensembles:EasyEnsemble",
    "rusboost": "ensembles:RusBoost",
    "balanced-bagging": "ensembles:BalancedBagging",
    "balanced-forest": "ensembles:BalancedForest",
    "knn": "learners:NearestNeighbours",
    "tree": "learners:DecisionTree",
    "forest": "learners:Forest",
    "boosting": "learners:Boosting",
}


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [Offer("classifier", name, f"{__name__}.{path}") for name, path in _CLASSIFIERS.items()]
