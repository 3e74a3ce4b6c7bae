"""Write the built-in model `pap-bethesda` or `leukocytes`, for the weights that export.py wrote.

    python -m cytology.build_model pap-bethesda|leukocytes DATA_DIRECTORY

The class logits are the first columns of the embedding, so the classifier is their softmax. The
other columns have no weight, and serve to detect distribution shift.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import cellflow
from cellflow.aggregate import screening
from cellflow.classify.logistic import Logistic
from cellflow.pipeline.model import BUILTIN_DIRECTORY, Model, ModelCard
from cellflow.pipeline.selection import choose_pipeline
from cellflow.report.drift import fit_reference
from cytology import prepare_blood
from cytology.splits import (
    CRIC_MPP,
    GRADE_BY_CLASS,
    HERLEV_MPP,
    assign_cric_splits,
    assign_herlev_splits,
)

BIASES = {
    "pap-bethesda": dict.fromkeys(screening.CLASSES, 0.0),
    "leukocytes": {
        "neutrophil": 0.0,
        "eosinophil": -0.9,
        "basophil": -1.2,
        "lymphocyte": -0.2,
        "monocyte": -0.7,
    },
}
"""Each class, in the order of the embedding's columns, and a constant that is added to its logit.

The Pap classes need none, judged by `benchmarks/pap_screening.py --split validation`.
Those of the leukocytes are 0.3 times the log frequencies of a normal differential, so that a
doubtful cell gets the commoner class.
"""


def list_pap_images(data: Path) -> tuple[list[tuple[Path, float | None]], pd.Series]:
    """Return a sample of the training images with their pixel sizes, and all graded labels."""
    cric = assign_cric_splits(data).query("split == 'train'")
    herlev = assign_herlev_splits(data).query("split == 'train'")
    images = [(data / "cric" / name, CRIC_MPP) for name in cric["image"].unique()[::4]]
    images += [(data / "herlev" / name, HERLEV_MPP) for name in herlev["image"][::5]]
    for source in ("bttfa", "cervix93"):
        images += [(path, None) for path in sorted((data / source).glob("images/*"))[::8]]
    return images, pd.concat([cric["class"], herlev["class"]]).map(GRADE_BY_CLASS)


def list_blood_images(data: Path) -> tuple[list[tuple[Path, float | None]], pd.Series]:
    images = prepare_blood.list_images(data)
    return [(path, None) for path, *_ in images[::2]], pd.Series([row[2] for row in images])


def measure_cells(images: list[tuple[Path, float | None]], preset: str) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "manifest.csv")
        pd.DataFrame(images, columns=["image", "mpp"]).to_csv(manifest, index=False)
        cellflow.run(manifest, out=Path(directory, "run"), pipeline=preset, workers=1)
        return pd.read_parquet(Path(directory, "run/cells"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(BIASES))
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    args = parser.parse_args()
    is_pap, biases = args.name == "pap-bethesda", BIASES[args.name]
    preset = "cervical-cell" if is_pap else "blood"
    images, labels = (list_pap_images if is_pap else list_blood_images)(args.data)
    pipeline = choose_pipeline(preset, aggregators=["screening"] if is_pap else None)
    columns = [column.name for column in pipeline.extractors[-1].stage.columns()]
    weights = np.eye(len(biases), len(columns))
    classifier = Logistic.from_weights(range(len(biases)), weights, list(biases.values()))
    cells = measure_cells(images, preset)
    rows = cells[columns].to_numpy()
    card = ModelCard(
        pipeline=pipeline.describe(),
        needs_mpp=False,
        columns=columns,
        covariates=[],
        classes=list(biases),
        classifier="logistic",
        classifier_version=getattr(classifier, "version", 1),
        counts={name: int((labels == name).sum()) for name in biases},
        reference=fit_reference(rows, classifier.predict(rows), cells["image"].factorize()[0]),
    )
    (BUILTIN_DIRECTORY / f"{args.name}.model").write_bytes(Model.of(card, classifier).to_bytes())


if __name__ == "__main__":
    main()
