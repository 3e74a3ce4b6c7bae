"""Write the built-in model `tissue-cells`, for the weights that export.py wrote.

The class logits are columns of the embedding, fitted for each size by export.py, so the classifier
is only their softmax. The other columns have no weight, and serve to detect distribution shift.
"""

import argparse
from pathlib import Path

import numpy as np
from class_logits import TYPING_WEIGHTS
from export import PIPELINE_MPP, load_images

from cellflow.classify.logistic import Logistic
from cellflow.features.embedding import TISSUE_CLASSES
from cellflow.pipeline.model import BUILTIN_DIRECTORY, Model, ModelCard
from cellflow.pipeline.selection import choose_pipeline
from cellflow.report.drift import fit_reference
from cellflow.stages import Patch

REFERENCE_DATASETS = [
    *(name for name in TYPING_WEIGHTS if name != "ki67"),
    "monuseg/train",
    "nuinsseg",
]
"""H&E only, since immunostains have training points of just one class."""
REFERENCE_SIDE_PX = 256


def embed_images(pipeline, images) -> list[np.ndarray]:
    """Return the embedding of the nuclei in a corner of each image."""
    segmenter, extractor, tables = pipeline.segmenter.stage, pipeline.extractors[-1].stage, []
    for image in images:
        patch = Patch.of(image.pixels[:REFERENCE_SIDE_PX, :REFERENCE_SIDE_PX], mpp=PIPELINE_MPP)
        cells = segmenter.segment(patch, segmenter.survey([patch]))
        tables.append(extractor.measure(patch, cells, extractor.survey([patch])))
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public datasets")
    parser.add_argument("--out", type=Path, default=BUILTIN_DIRECTORY / "tissue-cells.model")
    args = parser.parse_args()
    features = [config.name for config in choose_pipeline("histology").extractors]
    pipeline = choose_pipeline("histology", features=[*features, "embedding"])
    columns = [column.name for column in pipeline.extractors[-1].stage.columns()]
    images, class_count = load_images(args.data, REFERENCE_DATASETS), len(TISSUE_CLASSES)
    classes = np.concatenate([image.source.points[:, 2] for image in images]).astype(int)
    counts = np.bincount(classes[classes >= 0])
    classifier = Logistic.from_weights(
        range(class_count),
        np.eye(class_count, len(columns)),
        np.zeros(class_count),
        class_prior=counts,
    )
    tables = embed_images(pipeline, images)
    rows, groups = np.concatenate(tables), np.repeat(range(len(tables)), list(map(len, tables)))
    card = ModelCard(
        pipeline=pipeline.describe(),
        needs_mpp=False,
        columns=columns,
        covariates=[],
        classes=list(TISSUE_CLASSES),
        classifier="logistic",
        classifier_version=getattr(classifier, "version", 1),
        counts=dict(zip(TISSUE_CLASSES, counts.tolist(), strict=True)),
        reference=fit_reference(rows, classifier.predict(rows), groups),
    )
    args.out.write_bytes(Model.of(card, classifier).to_bytes())


if __name__ == "__main__":
    main()
