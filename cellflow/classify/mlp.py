"""A multilayer perceptron with one tanh layer and a softmax output."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning

from cellflow.classify import calibration
from cellflow.classify.base import (
    CLASS_WEIGHT,
    POSITIVE,
    RANDOM_STATE,
    Classifier,
    TrainingData,
    make_integer_range,
    multiply_stably,
)
from cellflow.classify.model_selection import ValidationSample, get_candidates, search_grid
from cellflow.stages import stored_as

HIDDEN_SIZES = 8, 32, 128
DECAYS = 0.01, 0.1, 1.0, 10.0, 100.0
SEARCH_ROWS, CALIBRATION_ROWS = 2000, 10_000
LBFGS_MAX_ROWS, LBFGS_ITERATIONS = 20_000, 100
ADAM_BATCH_ROWS, ADAM_TOTAL_ROWS, ADAM_MIN_EPOCHS = 512, 3_000_000, 5
# The score of a class that has no training row in a fold.
ABSENT_CLASS_SCORE = -5.0


@stored_as("core/network", "hidden_weights", "hidden_biases", "output_weights", "output_biases")
@dataclass(frozen=True)
class Network:
    """Fitted weights. Calling it returns a score for each class."""

    hidden_weights: np.ndarray
    hidden_biases: np.ndarray
    output_weights: np.ndarray
    output_biases: np.ndarray

    @classmethod
    def fit(
        cls,
        X: np.ndarray,
        codes: np.ndarray,
        weights: np.ndarray,
        hidden: int,
        decay: float,
        *,
        class_count: int,
        seed: int,
    ) -> Self:
        """Fit scikit-learn's `MLPClassifier` and extract its weights."""
        from sklearn.neural_network import MLPClassifier

        model = MLPClassifier(hidden, "tanh", random_state=seed)
        if len(X) <= LBFGS_MAX_ROWS:
            X = X.astype(float)
            model.set_params(solver="lbfgs", alpha=decay, max_iter=LBFGS_ITERATIONS)
        else:
            # scikit-learn divides the penalty by the size of the batch, not of the table.
            model.set_params(batch_size=ADAM_BATCH_ROWS, alpha=decay * ADAM_BATCH_ROWS / len(X))
            model.set_params(max_iter=max(ADAM_MIN_EPOCHS, ADAM_TOTAL_ROWS // len(X)))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(X, codes, sample_weight=weights)
        output_weights = np.zeros((hidden, class_count), np.float32)
        output_biases = np.full(class_count, ABSENT_CLASS_SCORE, np.float32)
        output_biases[model.classes_] = 0
        if len(model.classes_) > 1:
            # With two classes, the only output is the logit of the second.
            outputs = model.classes_[-model.n_outputs_ :]
            output_weights[:, outputs] = model.coefs_[1]
            output_biases[outputs] = model.intercepts_[1]
        hidden_weights = model.coefs_[0].astype(np.float32)
        hidden_biases = model.intercepts_[0].astype(np.float32)
        return cls(hidden_weights, hidden_biases, output_weights, output_biases)

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        hidden = np.tanh(multiply_stably(scaled, self.hidden_weights) + self.hidden_biases)
        return multiply_stably(hidden, self.output_weights) + self.output_biases


@stored_as("mlp", "scaler", "network", "inverse_temperature", "class_prior", "decision_weights")
@dataclass(kw_only=True, eq=False, repr=False)
class MLP(Classifier):
    """A multilayer perceptron with one tanh layer.

    Parameters
    ----------
    hidden : int or None
        The number of hidden nodes. None selects it by 3-fold cross-validation.
    decay : float or None
        The strength of the L2 penalty. None selects it likewise.
    class_weight : "balanced", dict or None
        With None, the network is trained with balanced classes, and its probabilities and
        predicted class counts are then calibrated to the training frequencies. With class weights,
        they are those of the weighted data.
    random_state : int or None
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "hidden": [make_integer_range(1, 10_000), None],
        "decay": [POSITIVE, None],
        **CLASS_WEIGHT,
        **RANDOM_STATE,
    }

    hidden: int | None = None
    decay: float | None = None
    class_weight: str | dict[Any, float] | None = None
    random_state: Any = None

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's class index: the argmax, corrected for undercounted classes."""
        return (probabilities * getattr(self, "decision_weights_", 1)).argmax(axis=1)

    def _fit(self, data: TrainingData) -> None:
        for name in "class_prior_", "decision_weights_":  # from an earlier fit
            self.__dict__.pop(name, None)
        data = self._scale_data(data if self.class_weight else data.balance_classes())
        sample = data.draw_sample(fold_count=3, max_rows=SEARCH_ROWS)
        seed = int(data.rng.integers(2**31))
        fit_network = partial(Network.fit, class_count=data.class_count, seed=seed)
        best, scores = search_grid(
            partial(_cross_validate, fit_network, data.X[sample.rows], sample),
            get_candidates(self.hidden, HIDDEN_SIZES),
            get_candidates(self.decay, DECAYS),
        )
        self.network_ = fit_network(data.X, data.codes, data.weights, *best)
        if len(sample.rows) < len(data.X):
            # Networks fitted on the small search sample are weaker than the final one.
            sample = data.draw_sample(fold_count=3, max_rows=CALIBRATION_ROWS)
            _, scores = _cross_validate(fit_network, data.X[sample.rows], sample, *best)
        _, self.inverse_temperature_ = calibration.fit_inverse_temperature(
            scores, sample.codes, sample.weights
        )
        if not self.class_weight:
            self._calibrate_to_frequencies(scores, sample.codes, np.bincount(data.codes))

    def _calibrate_to_frequencies(
        self, held_out_scores: np.ndarray, codes: np.ndarray, class_counts: np.ndarray
    ) -> None:
        weights = (class_counts / np.bincount(codes))[codes]
        scores = self.inverse_temperature_ * held_out_scores
        self.class_prior_ = calibration.fit_class_prior(scores, codes, weights)
        probabilities = calibration.softmax(scores + np.log(self.class_prior_))
        self.decision_weights_ = calibration.fit_decision_weights(probabilities, codes, weights)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        scores = self.inverse_temperature_ * self.network_(scaled)
        if hasattr(self, "class_prior_"):
            scores = scores + np.log(self.class_prior_)
        return calibration.softmax(scores)


def _cross_validate(
    fit_network: partial[Network],
    X: np.ndarray,
    sample: ValidationSample,
    hidden: int,
    decay: float,
) -> tuple[float, np.ndarray]:
    """Return the held-out log loss and scores."""
    splits = list(sample.iterate_splits())
    networks = Parallel()(
        delayed(fit_network)(X[train], sample.codes[train], sample.weights[train], hidden, decay)
        for train, _ in splits
    )
    scores = np.empty((len(X), sample.class_count))
    for (_, test), network in zip(splits, networks, strict=True):
        scores[test] = network(X[test])
    # The loss is taken before temperature scaling, which would mask over-regularisation.
    log_probabilities = calibration.compute_log_probabilities(calibration.softmax(scores))
    losses = -log_probabilities[np.arange(len(X)), sample.codes]
    return np.average(losses, weights=sample.weights), scores
