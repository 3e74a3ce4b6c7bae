"""The `cnn` classifier."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cellflow.stages import Crops, register_migrations, stored_as
from cellflow_deep import devices, vgg

_EPOCHS, _STEP_RANGE = 50, (200, 10_000)
_SAMPLE_ROWS = 500


register_migrations("cellflow_deep", {"cnn:CNN": "cnn"})


@stored_as("cnn", "weights", "means", "deviations")
@dataclass(kw_only=True, eq=False, repr=False)
class CNN(ClassifierMixin, BaseEstimator):
    """A small VGG-like network, trained from scratch on each cell's crop, mask and size.

    X holds the rows of `crops.cut`, which cellflow supplies. See `Crops` for `side_px`,
    `margin_px`, `region` and `planes`. `width` is the channel count of the first block. `steps` is
    the number of batches of 32; the default is 50 epochs, clipped to 200..10,000 steps. A
    prediction is the mean over `turns` of the crop's eight rotations and reflections.
    """

    version: ClassVar[int] = 1
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "side_px": [Integral],
        "margin_px": [Integral, None],
        "region": [str, None],
        "planes": [list, tuple, str],
        "width": [Interval(Integral, 2, 256, closed="both")],
        "steps": [Interval(Integral, 1, 10**6, closed="both"), None],
        "learning_rate": [Interval(Real, 0, 1, closed="right")],
        "turns": [Interval(Integral, 1, 8, closed="both")],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "random_state": ["random_state"],
    }

    side_px: int = 80
    margin_px: int | None = None
    region: str | None = None
    planes: Sequence[str] = ()
    width: int = 16
    steps: int | None = None
    learning_rate: float = 0.003
    turns: int = 4
    class_weight: str | dict[Any, float] | None = None
    random_state: Any = None

    @property
    def crops(self) -> Crops:
        """The crops that cellflow passes as X, in place of features."""
        return Crops(self.side_px, self.margin_px, self.region, self.planes)  # type: ignore[arg-type]

    def fit(self, X: Any, y: Any) -> Self:
        """Train the network. X may be memory-mapped, since only one batch is copied at a time."""
        self._validate_params()
        X, y = validate_data(self, X, y, ensure_all_finite=False)
        check_classification_targets(y)
        if X.shape[1] != self.crops.row_length:
            raise ValueError(
                f"X must have {self.crops.row_length:,} columns (flattened crops), got "
                f"{X.shape[1]:,}; train it on images, and not inside another classifier"
            )
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y must have at least 2 classes, got 1 class")
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        self._fit_normalization(X[np.sort(rng.permutation(len(X))[:_SAMPLE_ROWS])])
        weights = compute_sample_weight(self.class_weight, y)
        steps = self.steps or int(np.clip(_EPOCHS * len(X) // vgg.BATCH_SIZE, *_STEP_RANGE))
        with devices.limit_to_one_thread(), torch.random.fork_rng():
            torch.manual_seed(rng.integers(2**31))
            network = vgg.Vgg(self.width, len(self.classes_))
            load_inputs = functools.partial(self._load_batch, X)
            sampling_probabilities = weights / weights.sum()
            vgg.train_network(
                network, load_inputs, codes, sampling_probabilities, steps, self.learning_rate, rng
            )
        self.weights_ = {name: w.cpu().numpy().copy() for name, w in network.state_dict().items()}
        self.__dict__.pop("_network", None)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a row for each crop and a column for each of `classes_`."""
        check_is_fitted(self)
        return self._run_network(X, lambda out: out[-1].softmax(1), len(self.classes_), self.turns)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each crop."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def get_layer_widths(self) -> list[int]:
        return vgg.get_layer_widths(self.width)

    def compute_activations(self, X: Any, layers: Sequence[int], *, turns: int = 1) -> np.ndarray:
        """Concatenate `layers`: 1 to 4 are the pooled blocks, and 5 is the first dense layer."""
        columns = sum(self.get_layer_widths()[layer - 1] for layer in layers)
        return self._run_network(
            X, lambda out: torch.cat([out[n - 1] for n in layers], 1), columns, turns
        )

    def _run_network(
        self,
        X: Any,
        select_output: Callable[[list[torch.Tensor]], torch.Tensor],
        columns: int,
        turns: int,
    ) -> np.ndarray:
        X = validate_data(self, X, reset=False, ensure_all_finite=False, ensure_min_samples=0)

        def average_turns(images: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
            images = torch.cat([devices.apply_dihedral(images, turn) for turn in range(turns)])
            outputs = self._network(images, sizes.repeat(turns, 1))
            return select_output(outputs).unflatten(0, (turns, -1)).mean(0)

        load_inputs = functools.partial(self._load_batch, X)
        shape = len(X), columns
        return devices.predict_in_fixed_batches(
            average_turns, load_inputs, shape, devices.select_device()
        )

    @functools.cached_property
    def _network(self) -> vgg.Vgg:
        with torch.device("meta"):
            network = vgg.Vgg(self.width, len(self.classes_))
        network.load_state_dict({k: torch.tensor(w) for k, w in self.weights_.items()}, assign=True)
        return network.to(devices.select_device(), memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_network"}

    def _unpack_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return images and log sizes. The longer side is first, for invariance to rotation."""
        images, sizes = self.crops.split(np.nan_to_num(rows.astype(np.float32), copy=False))
        return images, np.log(np.sort(sizes)[:, ::-1].clip(1e-3))

    def _fit_normalization(self, sample: np.ndarray) -> None:
        images, sizes = self._unpack_rows(sample)
        tables = images.reshape(-1, 4), sizes
        self.means_ = [table.mean(0, float).astype(np.float32) for table in tables]
        self.deviations_ = [
            table.std(0, float).clip(minimum).astype(np.float32)
            for table, minimum in zip(tables, (1e-4, 0.05), strict=True)
        ]

    def _load_batch(self, X: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = zip(self._unpack_rows(X[rows]), self.means_, self.deviations_, strict=True)
        images, sizes = ((values - mean) / deviation for values, mean, deviation in inputs)
        return images.transpose(0, 3, 1, 2), sizes
