"""The Python names in model files of format version 1. They are stored data: never rename them."""

from cellflow.stages import register_migrations

register_migrations(
    "cellflow_imbalance",
    tags={
        "bbo:BoostedOversampling": "bbo",
        "decompositions:AllAndOne": "all-and-one",
        "decompositions:HigherOrder": "oaho",
        "decompositions:OneVsAll": "ova",
        "decompositions:OneVsOne": "ovo",
        "decompositions:SmoteOneVsAll": "ova-smote",
        "decompositions:SmoteOneVsOne": "ovo-smote",
        "diversified:DiversifiedCodes": "decoc",
        "diversified:DiversifiedOneVsOne": "dovo",
        "ensembles:BalancedBagging": "balanced-bagging",
        "ensembles:BalancedForest": "balanced-forest",
        "ensembles:EasyEnsemble": "easy-ensemble",
        "ensembles:RusBoost": "rusboost",
        "fuzzy:FuzzyRoughNeighbours": "fuzzy-imb",
        "learners:Boosting": "boosting",
        "learners:DecisionTree": "tree",
        "learners:Forest": "forest",
        "learners:Neighbours": "knn",
        "resamplers:Adasyn": "adasyn",
        "resamplers:BorderlineSmote": "borderline-smote",
        "resamplers:EditedNeighbours": "enn",
        "resamplers:RandomOver": "random-over",
        "resamplers:RandomUnder": "random-under",
        "resamplers:Smote": "smote",
        "resamplers:Tomek": "tomek-links",
        "trees:TreeSum": "imbalance/tree-ensemble",
    },
    keys={"code_": "code_matrix", "members_": "class_rows", "sharpness_": "inverse_temperature"},
)
