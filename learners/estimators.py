"""A scikit-learn classifier as a model.

Within a study its "weights" are its training rows, and each party fits it for itself: a crafted tree
could read beyond its own row, so a hospital takes no fitted model. A saved student holds the fitted
classifiers, in the format of skops, which runs no code on loading.
"""

import contextlib
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from learners.architecture import Architecture, Weights
from learners.examples import Examples, made_up
from learners.plugins import plugin_factory
from learners.specs import FITTED
from protocols.arrays import Floats, Ints
from protocols.errors import InputError

MIN_PROBABILITY = 1e-6
TRAINING_SET = {"inputs", "shares", "row_weights", "seed"}
MADE_UP_ROWS = 60  # for each class
COPIES, MOST_COPIES = 3, 12  # of a row that the student gets wholly wrong, and of any row
JITTER = 0.5  # of each feature's standard deviation among the queries
LEAST_ROWS = 80  # Boosted trees want leaves of 20 rows, and cross-validation 5 of each class.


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
        return kind.link.joined([_logs(_risks(model, flat, classes)) for model in models])

    def teacher_logits(
        self,
        inputs: Floats,
        targets: Floats,
        offsets: Floats | None,
        queries: Floats,
        generator: np.random.Generator,
    ) -> Floats:
        """Fit a teacher to its shard, and return its logits for the queries.

        With the student's logits as `offsets`, it learns a correction: rows are resampled so that
        every class is equally likely wherever the student is right (Fithian and Hastie 2014). Unlike
        weights, that works for any classifier, and for trees whose leaves are pure. The teacher's
        probabilities then stand for its logits, which may be infinite. It abstains, with NaN, if
        only one class is left.
        """
        link, flat = self.architecture.link, inputs.reshape(len(inputs), -1)
        questions, queries = link.questions(targets), queries.reshape(len(queries), -1)
        expected = questions if offsets is None else link.questions(link.probabilities(offsets))
        found, jitter = [], JITTER * queries.std(axis=0)
        for truth, risks in zip(questions, expected, strict=True):
            rows = np.arange(len(truth))
            if offsets is not None:
                rows = _case_control(truth, risks, generator)
            rows = np.tile(rows, math.ceil(LEAST_ROWS / max(len(rows), 1)))
            copies = flat[rows]
            if offsets is not None:
                copies += jitter * generator.standard_normal(copies.shape, np.float32)
            model = self._fit(copies, truth[rows].argmax(1), int(generator.integers(2**32)))
            found.append(_risks(model, queries, truth.shape[1]))
        if offsets is None:
            return link.joined(list(map(_logs, found)))
        varies = any(np.ptp(each, axis=0).any() for each in found)
        return link.joined(found) * (1 if varies else np.nan)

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
        from sklearn.utils.validation import has_fit_parameter

        if not set(weights) >= TRAINING_SET:
            raise InputError(f"These weights are not those of {self.architecture.name!r}.")
        questions = self.architecture.link.questions(weights["shares"])
        inputs, models = weights["inputs"].reshape(len(weights["inputs"]), -1), []
        for targets in questions:
            mass, options = targets * weights["row_weights"][:, None], {}
            if has_fit_parameter(self._unfitted, "sample_weight"):
                rows, classes = np.nonzero(mass)
                options = {"sample_weight": mass[rows, classes]}
            else:
                rows = np.flatnonzero(mass.any(1))
                classes = mass[rows].argmax(1)
            models.append(self._fit(inputs[rows], classes, int(weights["seed"][0]), **options))
        return models

    @property
    def _unfitted(self) -> Any:
        return plugin_factory(self.architecture.name)(self.architecture)

    def _fit(self, inputs: Floats, classes: Ints, seed: int, **options: Floats) -> Any:
        """Return the fitted classifier, or the class itself if there is only one."""
        from sklearn.base import clone

        if len(np.unique(classes)) < 2:  # Common in a small shard, and most estimators refuse it.
            return int(classes.max(initial=0))
        model = clone(self._unfitted)
        seeds = [name for name in model.get_params() if name.endswith("random_state")]
        model.set_params(**dict.fromkeys(seeds, seed))
        model.fit(inputs, classes, **options)
        return model


def _case_control(truth: Floats, risks: Floats, generator: np.random.Generator) -> Ints:
    """Return rows, each about `COPIES` × its weight times. Of two classes, the weight is |y − p|."""
    own = (truth * risks).sum(axis=1).clip(MIN_PROBABILITY)
    copies = (COPIES * (risks * (1 - risks)).mean(axis=1) / own).clip(0, MOST_COPIES)
    edges = np.floor(np.r_[0, copies.cumsum()] + generator.random())  # a systematic sample
    return np.repeat(np.arange(len(truth)), np.diff(edges).astype(int))


def _risks(model: Any, inputs: Floats, classes: int) -> Floats:
    risks = np.zeros((len(inputs), classes), np.float32)
    if isinstance(model, int):
        risks[:, model] = 1
    elif hasattr(model, "predict_proba"):
        risks[:, model.classes_] = model.predict_proba(inputs)
    elif hasattr(model, "decision_function"):
        margins = model.decision_function(inputs)
        margins = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
        risks[:, model.classes_] = special.softmax(margins, axis=1)
    else:
        risks[np.arange(len(inputs)), model.predict(inputs)] = 1
    return risks


def _logs(risks: Floats) -> Floats:
    return np.log(np.maximum(risks, MIN_PROBABILITY))
