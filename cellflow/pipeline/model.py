"""A trained model and its file: a zip archive of a JSON description and the classifier."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from cellflow import __version__
from cellflow.arrays.crops import Crops
from cellflow.errors import CellflowError
from cellflow.plugins import registry

FORMAT_VERSION = 2
BUILTIN_DIRECTORY = Path(__file__).with_name("models")
MAX_BYTES, MAX_DESCRIPTION_BYTES = 2**31, 2**25
# cellflow writes no compression. A repacked model is accepted within these bounds.
MAX_COMPRESSION_RATIO, MAX_UNCHECKED_BYTES = 20, 2**20
_DESCRIPTION, _WEIGHTS = "model.json", "classifier.bin"

# The keys of model.json in file order, and the field of `ModelCard` for each. A model's digest
# depends on that order, so a new key goes at the end and into `_OPTIONAL_KEYS`.
_CARD_FIELDS = {
    "format_version": "format_version",
    "pipeline": "pipeline",
    "needs_mpp": "needs_mpp",
    "columns": "columns",
    "covariates": "covariates",
    "classes": "classes",
    "classifier": "classifier",
    "classifier_version": "classifier_version",
    "counts": "counts",
    "scores": "scores",
    "cellflow_version": "cellflow_version",
    "reference": "reference",
    "calibration": "calibration",
}
# Omitted from the file when None.
_OPTIONAL_KEYS = {"calibration", "reference"}


@dataclass(frozen=True)
class ModelCard:
    """A model's metadata.

    Attributes
    ----------
    pipeline : dict or None
        The pipeline's description. None for a model trained on a table of features.
    needs_mpp : bool
        Whether the features are in micrometres, so that images need a pixel size.
    columns, covariates : list of str
        The classifier's input: these columns of the cell table, then these of the manifest. If
        the pipeline has crops, the classifier reads only those.
    classes : list of str
        Empty if no cell classifier was trained. The stage parameters in `pipeline` then hold the
        fitted state.
    classifier, classifier_version : str, int
        The classifier's registered name and version.
    counts : dict of str to int
        The number of training rows of each class.
    scores : dict
        Cross-validation results.
    reference : dict or None
        Statistics of the training features, for detecting distribution shift.
    calibration : dict or None
        The value range and nuclear size of the training images. See `TrainingCalibration`.
    format_version : int
        A loaded model keeps the version of its file, and therefore its digest.
    """

    pipeline: dict[str, Any] | None
    needs_mpp: bool
    columns: list[str]
    covariates: list[str]
    classes: list[str]
    classifier: str
    classifier_version: int
    counts: dict[str, int]
    scores: dict[str, Any] = field(default_factory=dict)
    cellflow_version: str = __version__
    reference: dict[str, Any] | None = None
    calibration: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Model:
    """A model's `card`, and its serialised classifier in `weights`."""

    card: ModelCard
    weights: bytes = field(repr=False)

    @classmethod
    def of(cls, card: ModelCard, estimator: Any) -> Self:
        """Create a model from a fitted estimator."""
        from cellflow.classify import storage

        return cls(card, storage.dumps(estimator))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a model.

        Parameters
        ----------
        path : str or Path
            A model file or, if no such file exists, the name of a built-in model.

        Returns
        -------
        Model

        Raises
        ------
        CellflowError
            If the model is missing, damaged, too large, or from a newer release.
        """
        try:
            path = resolve_model_path(path)
            with zipfile.ZipFile(path) as archive:
                _check_archive_size(archive, path)
                description = json.loads(_read_member(archive, _DESCRIPTION))
                if description["format_version"] > FORMAT_VERSION:
                    raise CellflowError(f"{path} was made by a newer cellflow; upgrade to use it")
                keys = description.keys() & _CARD_FIELDS
                fields = {_CARD_FIELDS[key]: description[key] for key in keys}
                card = TypeAdapter(ModelCard).validate_python(fields)
                return cls(card, _read_member(archive, _WEIGHTS))
        except OSError as error:
            raise CellflowError(f"cannot read the model {path}: {error.strerror}") from None
        except CellflowError:
            raise
        except Exception:  # zipfile, zlib, json and pydantic each raise their own types
            raise CellflowError(f"{path} is not a cellflow model, or it is damaged") from None

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        description = {
            key: value
            for key, name in _CARD_FIELDS.items()
            if (value := getattr(self.card, name)) is not None or key not in _OPTIONAL_KEYS
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            # A default ZipInfo has a constant timestamp, so equal models give identical files.
            archive.writestr(zipfile.ZipInfo(_DESCRIPTION), json.dumps(description, indent=1))
            archive.writestr(zipfile.ZipInfo(_WEIGHTS), self.weights)
        return buffer.getvalue()

    @cached_property
    def digest(self) -> str:
        """The content hash that identifies the model in a run directory."""
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]

    @cached_property
    def estimator(self) -> Any:
        """The deserialised classifier."""
        from cellflow.classify import storage

        name, required = self.card.classifier, self.card.classifier_version
        installed = getattr(registry.find_stage("classifier", name).load(), "version", 1)
        if installed != required:
            raise CellflowError(
                f"the model needs version {required} of the classifier '{name}', and version "
                f"{installed} is installed; install the matching package, or train it again"
            )
        return storage.loads(self.weights)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index, and its probability of each class."""
        return predict(self.estimator, features)


def load_classifier(path: str | Path) -> tuple[Any, Crops | None]:
    """Load the fitted classifier of a model.

    Parameters
    ----------
    path : str or Path
        A model file, or the name of a built-in model.

    Returns
    -------
    estimator : sklearn.base.BaseEstimator
    crops : Crops or None
        The crops that it was trained on, or None if it reads feature columns.
    """
    model = Model.load(path)
    if not model.card.classes:
        raise CellflowError(f"the model {path} has no cell classifier")
    crops = (model.card.pipeline or {}).get("crops")
    return model.estimator, Crops(**crops) if crops else None


def predict(estimator: Any, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return class indices and probabilities. An estimator's `decide` replaces the argmax."""
    probabilities = estimator.predict_proba(features)
    if hasattr(estimator, "decide"):
        return estimator.decide(probabilities), probabilities
    return probabilities.argmax(axis=1), probabilities


def balance_probabilities(estimator: Any, probabilities: np.ndarray) -> np.ndarray:
    """Return the probabilities to rank and flag cells by, which favour no frequent class.

    An estimator without a `balance_probabilities` method keeps its probabilities.
    """
    if hasattr(estimator, "balance_probabilities"):
        return estimator.balance_probabilities(probabilities)
    return probabilities


def list_builtin_models() -> list[str]:
    """Return the names of the models that are shipped in the package."""
    return sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.model"))


def find_builtin_name(model: Model) -> str | None:
    """Return the name of the built-in model that equals `model`, or None."""
    paths = BUILTIN_DIRECTORY.glob("*.model")
    return next((path.stem for path in paths if Model.load(path).digest == model.digest), None)


def resolve_model_path(model: str | Path) -> Path:
    """Return the file for a path or a built-in model's name. An existing file takes precedence."""
    path = Path(model)
    if path.is_file():
        return path
    names = list_builtin_models()
    if str(path).lower() in names:
        return BUILTIN_DIRECTORY / f"{str(path).lower()}.model"
    if names and len(path.parts) == 1 and not path.exists():
        raise CellflowError(
            f"cannot read the model {path}: there is no such file or built-in model; "
            f"the built-in models are {', '.join(names)}"
        )
    return path


def _check_archive_size(archive: zipfile.ZipFile, path: Path) -> None:
    """Reject an oversized model or a zip bomb from the headers, before anything is unpacked."""
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > MAX_BYTES:
        raise CellflowError(f"{path} unpacks to more than the 2 GB that a model may")
    if archive.getinfo(_DESCRIPTION).file_size > MAX_DESCRIPTION_BYTES:
        raise CellflowError(f"{path} has a description of more than 32 MB")
    file_bytes = path.stat().st_size
    if unpacked_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * file_bytes):
        raise CellflowError(
            f"{path} is not a cellflow model: its {file_bytes:,} bytes unpack to "
            f"{unpacked_bytes:,}, more than {MAX_COMPRESSION_RATIO} times as many"
        )


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read at most the declared size. zipfile enforces such a bound only for these two methods."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"unsupported compression method {member.compress_type}")
    with archive.open(member) as stream:
        return stream.read(member.file_size)
