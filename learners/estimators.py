"""A scikit-learn classifier as a model.

Within a study its "weights" are its training rows, and each party fits it for itself: a crafted tree
could read beyond its own row, so a hospital takes no fitted model. A saved student holds the fitted
classifiers, in the format of skops, which runs no code on loading.
"""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from learners.architecture import Architecture, Weights
from learners.examples import Examples, made_up
from learners.plugins import plugin_factory
from learners.specs import FITTED
from protocols.arrays import Floats, Ints
from protocols.errors import InputError

MIN_PROBABILITY = 1e-6
TRAINING_SET = {"inputs", "shares", "row_weights", "seed"}
MADE_UP_ROWS = 60  # for each class


def training_set(examples: Examples, targets: Floats, rows: Ints, seed: int) -> Weights:
    """An estimator's "weights" in a study: its rows, their targets and weights, and a seed."""
    return {
        "inputs": examples.inputs[rows],
        "shares": targets[rows],
        "row_weights": examples.weights[rows],
        "seed": np.array([seed % 2**32], np.float64),
    }


@dataclass(frozen=True)
class Estimator:
    architecture: Architecture
    trained_weights = 0

    def logits(self, weights: Weights, inputs: Floats) -> Floats:
        """Predict, after fitting if need be. Each finding has a classifier of its own."""
        models = self._loaded(weights[FITTED]) if FITTED in weights else self._fitted(weights)
        flat, kind = inputs.reshape(len(inputs), -1), self.architecture
        classes = kind.link.questions(np.zeros((0, kind.outputs)))[0].shape[1]
        return kind.link.joined([_log_risks(model, flat, classes) for model in models])

    def stored(self, weights: Weights) -> Weights:
        """Return the fitted model in place of its training rows, if it loads and predicts the same."""
        import skops.io

        with contextlib.suppress(Exception):
            fitted: dict[str, Any] = {
                FITTED: np.frombuffer(skops.io.dumps(self._fitted(weights)), np.uint8)
            }
            rows = weights["inputs"][:1_000]
            if np.allclose(
                self.logits(fitted, rows), self.logits(weights, rows), rtol=0, atol=1e-6
            ):
                return fitted
        return weights

    def _loaded(self, stored: Floats) -> list[Any]:
        """Trust only what skops does, and the types in this machine's own copy of the classifier."""
        import skops.io

        kind, examples = self.architecture, made_up(self.architecture, MADE_UP_ROWS)
        rows = training_set(
            examples, examples.target_matrix(kind), np.arange(len(examples.inputs)), 0
        )
        with warnings.catch_warnings(action="ignore"):
            own = skops.io.dumps(self._fitted(rows))
        try:
            models = skops.io.loads(stored.tobytes(), skops.io.get_untrusted_types(data=own))
        except Exception as error:
            raise InputError(f"These weights are not those of {kind.name!r}: {error}") from None
        return list(models)

    def _fitted(self, weights: Weights) -> list[Any]:
        if not set(weights) >= TRAINING_SET:
            raise InputError(f"These weights are not those of {self.architecture.name!r}.")
        questions = self.architecture.link.questions(weights["shares"])
        return [self._fit(weights, targets) for targets in questions]

    def _fit(self, weights: Weights, targets: Floats) -> Any:
        """Return the fitted classifier, or the class itself if there is only one."""
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        model = clone(plugin_factory(self.architecture.name)(self.architecture))
        seeds = [name for name in model.get_params() if name.endswith("random_state")]
        model.set_params(**dict.fromkeys(seeds, int(weights["seed"][0])))
        mass = targets * weights["row_weights"][:, None]
        if has_fit_parameter(model, "sample_weight"):
            rows, classes = np.nonzero(mass)
            options = {"sample_weight": mass[rows, classes]}
        else:
            rows = np.flatnonzero(mass.any(1))
            classes, options = mass[rows].argmax(1), {}
        if len(np.unique(classes)) == 1:  # Common in a small shard, and most estimators refuse it.
            return int(classes[0])
        model.fit(weights["inputs"][rows].reshape(len(rows), -1), classes, **options)
        return model


def _log_risks(model: Any, inputs: Floats, classes: int) -> Floats:
    risks = np.zeros((len(inputs), classes), np.float32)
    if isinstance(model, int):
        risks[:, model] = 1
    elif hasattr(model, "predict_proba"):
        risks[:, model.classes_] = model.predict_proba(inputs)
    else:
        risks[np.arange(len(inputs)), model.predict(inputs)] = 1
    return np.log(np.maximum(risks, MIN_PROBABILITY))
