"""A scikit-learn classifier as a model.

Within a study its "weights" are its training rows, and each party fits it for itself: a crafted tree
could read beyond its own row, so a hospital takes no fitted model. A saved student holds the fitted
classifiers, in the format of skops, which runs no code on loading.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from learners.architecture import Architecture, Weights
from learners.examples import Examples, made_up
from learners.plugins import Factory, plugin_factory
from learners.specs import FITTED
from protocols.arrays import Floats, Ints
from protocols.errors import InputError

MIN_PROBABILITY = 1e-6
TRAINING_SET = {"inputs", "shares", "row_weights", "seed"}
MADE_UP_ROWS = 60  # for each class
LEAST_ROWS = 200  # Boosted trees want leaves of 20 rows, and cross-validation 5 of each class.
COPIES = 400  # of a shard's rows, from which a forest finds their direction better than from 200
MOST_WEIGHT = 4  # of a row, which binds only with more than two classes
JITTER = 2.0  # of each feature's standard deviation among the queries
STEPS = 8  # in such a deviation. With fewer distinct values, boosted trees fit in half the time.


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
        return self.predictor(weights)(inputs)

    def predictor(self, weights: Weights) -> Callable[[Floats], Floats]:
        """Return the function from inputs to logits. Each finding has a classifier of its own."""
        models = self._loaded(weights[FITTED]) if FITTED in weights else self._fitted(weights)
        link = self.architecture.link
        classes = link.questions(np.zeros((0, self.architecture.outputs)))[0].shape[1]

        def logits(inputs: Floats) -> Floats:
            flat = inputs.reshape(len(inputs), -1)
            # A pipeline may scale its inputs in place, and the other findings share them.
            return link.joined([_logs(_risks(model, flat.copy(), classes)) for model in models])

        return logits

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
        weights, that works for any classifier. Its logits may be infinite, so they are stood in for
        by its probabilities at each query, less those at the query's mirror image. That cancels what
        all teachers share: a shard's few events are a point, and its other rows a cloud around it.
        It abstains, with NaN, if its shard has only one class.
        """
        from sklearn import config_context

        link, flat = self.architecture.link, inputs.reshape(len(inputs), -1)
        questions, queries = link.questions(targets), queries.reshape(len(queries), -1)
        expected = questions if offsets is None else link.questions(link.probabilities(offsets))
        asked = queries if offsets is None else np.r_[queries, 2 * queries.mean(axis=0) - queries]
        found = []
        for truth, risks in zip(questions, expected, strict=True):
            if offsets is None:
                rows: Ints = np.tile(np.arange(len(flat)), math.ceil(LEAST_ROWS / len(flat)))
                copies = flat[rows]
            else:
                rows = _case_control(truth, risks, generator)
                copies = _among(queries, flat[rows], truth[rows].argmax(1), generator)
            # The trial before approval has checked the parameters, and features are finite.
            with config_context(assume_finite=True, skip_parameter_validation=True):
                model = self._fit(copies, truth[rows].argmax(1), int(generator.integers(2**32)))
                # A pipeline may scale the queries in place, and other teachers share them.
                found.append(_risks(model, asked.copy(), truth.shape[1]))
        if offsets is None:
            return link.joined(list(map(_logs, found)))
        found = [np.subtract(*np.split(each, 2)) for each in found]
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
            if has_fit_parameter(self._factory(self.architecture), "sample_weight"):
                rows, classes = np.nonzero(mass)
                options = {"sample_weight": mass[rows, classes]}
            else:
                rows = np.flatnonzero(mass.any(1))
                classes = mass[rows].argmax(1)
            models.append(self._fit(inputs[rows], classes, int(weights["seed"][0]), **options))
        return models

    @cached_property
    def _factory(self) -> Factory:
        return plugin_factory(self.architecture.name)

    def _fit(self, inputs: Floats, classes: Ints, seed: int, **options: Floats) -> Any:
        """Return the fitted classifier, or the class itself if there is only one."""
        from sklearn.base import clone

        if len(np.unique(classes)) < 2:  # Common in a small shard, and most estimators refuse it.
            return int(classes.max(initial=0))
        model = clone(self._factory(self.architecture))
        seeds = [name for name in model.get_params() if name.endswith("random_state")]
        model.set_params(**dict.fromkeys(seeds, seed))
        model.fit(inputs, classes, **options)
        return model


def _case_control(truth: Floats, risks: Floats, generator: np.random.Generator) -> Ints:
    """Return a systematic sample with equal classes. Of two classes, a row's weight is |y − p|."""
    own = (truth * risks).sum(axis=1).clip(MIN_PROBABILITY)
    weights = ((risks * (1 - risks)).mean(axis=1) / own).clip(MIN_PROBABILITY, MOST_WEIGHT)
    classes = truth.argmax(axis=1)
    weights /= np.bincount(classes, weights)[classes]
    shares = np.r_[0, weights.cumsum()] / weights.sum()
    edges = np.floor(max(COPIES, 2 * len(truth)) * shares + generator.random())
    return np.repeat(np.arange(len(truth)), np.diff(edges).astype(int))


def _among(queries: Floats, rows: Floats, classes: Ints, generator: np.random.Generator) -> Floats:
    """Return the rows jittered, and moved as one so that their classes lie around the queries' mean.

    Without jitter a tree or a nearest neighbour takes no notice of a row's copies. Every class gets
    the same draws, so that chance does not tell them apart. And a shard may have one event, which
    would leave nearly all the queries on one side of its boundary.
    """
    middle = np.mean([rows[classes == each].mean(axis=0) for each in np.unique(classes)], axis=0)
    spread, shared = queries.std(axis=0), generator.standard_normal(rows.shape, np.float32)
    jitter = np.empty_like(shared)
    for own in (classes == each for each in np.unique(classes)):
        jitter[own] = JITTER * shared[: own.sum()]
    scores = ((rows - middle) / (spread + 1e-9) + jitter) / math.hypot(1, JITTER)
    return np.asarray(queries.mean(axis=0) + spread * np.rint(scores * STEPS) / STEPS)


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
