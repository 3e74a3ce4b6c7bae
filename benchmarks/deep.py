"""Herlev's classes from pixels with cellflow-deep's stages, as a Markdown table.

python benchmarks/deep.py [DATA] [--only TRIAL]... [--work FOLDER]

The folds and scores are those of `cellflow evaluate`, and are also given for each fixed half of
the groups. Settings were chosen on the half that `rgvf` is fitted on.
"""

import argparse
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cytology_data import HERLEV_MPP

from cellflow.runner.fit_pool import FitPool, open_fit_pool
from cellflow.runner.options import RunOptions
from cellflow.store.run_directory import RunDirectory
from cellflow.training.config import ClassifierConfig, TrainingConfig
from cellflow.training.cross_validation import assign_folds, predict_out_of_fold
from cellflow.training.datasets.builder import DatasetBuilder
from cellflow.training.datasets.samples import Samples

HAND_MADE = "shape,relations,colour,haralick"


class Trial(NamedTuple):
    pipeline: str
    features: str | None = None
    classifiers: str | None = None
    seeds: int = 3
    merged: bool = True


TRIALS = {
    "cervical-deep": Trial("cervical-deep", classifiers="kernel-fusion,pca-svm"),
    "hand-made": Trial("cervical-deep", HAND_MADE),
    "defaults": Trial("cervical-cell", f"{HAND_MADE},deep"),
    "cnn": Trial("cervical-deep", "", "cnn", seeds=1, merged=False),
}


def predict_classes(
    classifier: ClassifierConfig, samples: Samples, seeds: int, pool: FitPool
) -> np.ndarray:
    """Return each cell's out-of-fold class code, in a row per seed."""
    codes_by_seed = []
    for seed in range(seeds):
        classifier.estimator.set_params(random_state=seed)
        folds = assign_folds(samples.codes, samples.groups, folds=5, seed=seed)
        codes_by_seed.append(predict_out_of_fold([classifier], samples, folds, pool)[0].codes)
    return np.array(codes_by_seed)


def format_scores(predicted: np.ndarray, truth: np.ndarray, tuned: np.ndarray) -> list[str]:
    is_correct = predicted == truth
    low, high = is_correct.mean(axis=1).min(), is_correct.mean(axis=1).max()
    halves = [f"{is_correct[:, rows].mean():.1%}" for rows in (tuned, ~tuned)]
    is_screen = truth.dtype == bool
    rates = [
        f"{is_correct[:, truth == side].mean():.1%}" if is_screen else "" for side in (True, False)
    ]
    return [f"{is_correct.mean():.1%}", f"{low:.1%} to {high:.1%}", *halves, *rates]


def print_trial(name: str, data: Path, work: Path) -> None:
    trial, options = TRIALS[name], RunOptions(mpp=HERLEV_MPP, workers=1)
    directory = RunDirectory.create(work / name)
    config = TrainingConfig(
        data=data / "herlev/labels.csv",
        pipeline=trial.pipeline,
        classifier=trial.classifiers,
        segmenter="rgvf",
        features=trial.features,
        run_options=options,
    )
    builder = DatasetBuilder(config, scratch=work)
    builder.select_columns()
    builder.measure_images(directory)
    seven = builder.build_samples(directory)
    abnormal = np.array([not each.startswith("normal_") for each in seven.classes])
    is_abnormal, tuned = abnormal[seven.codes], seven.groups % 2 == 0
    two = replace(seven, codes=1 - is_abnormal, classes=["abnormal", "normal"])
    with open_fit_pool(RunOptions(), directory) as pool:
        for classifier in builder.classifiers:
            predicted = predict_classes(classifier, seven, trial.seeds, pool)
            rows = {
                "seven": (predicted, seven.codes),
                "two, from seven": (abnormal[predicted], is_abnormal),
            }
            if trial.merged:
                rows["two"] = predict_classes(classifier, two, trial.seeds, pool) == 0, is_abnormal
            for task, pair in rows.items():
                print(
                    "|",
                    " | ".join([name, classifier.name, task, *format_scores(*pair, tuned)]),
                    "|",
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", action="append", choices=TRIALS)
    parser.add_argument("--work", type=Path, help="a directory that caches the features")
    options = parser.parse_args()
    header = ["Trial", "Classifier", "Classes", "Accuracy", "Range", "Tuned half", "Other half"]
    header += ["Sensitivity", "Specificity"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    with nullcontext(options.work) if options.work else tempfile.TemporaryDirectory() as work:
        for name in options.only or TRIALS:
            print_trial(name, options.data, Path(work))


if __name__ == "__main__":
    main()
