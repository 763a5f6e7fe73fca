"""The arms that fedpate is measured against: without privacy, or with one trusted party."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import TypeVar

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from learners.devices import choose_device
from learners.linear.objective_perturbation import (
    ObjectivePerturbation,
    objective_perturbation,
    train_perturbed,
)
from learners.model import Model, class_probabilities
from learners.settings import Preset, PrivateTraining, preset_training, private_training
from learners.training import train
from protocols.arrays import Bools, Floats, Ints
from protocols.privacy import accounting
from protocols.privacy.noise import Entropy
from protocols.records import cells
from simulations.audits.utility import utility
from simulations.comparison.trial import EncodedRecords, Trial
from student.training.fitting import fit_model

PENALTIES = (3000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 0.3)
DEFAULT_PENALTY = 30.0
TUNING_FRACTION = 0.2
MIN_TO_TUNE = 20
GRID_EPOCHS, GRID_FACTORS = (5, 10, 15, 20), (0.3, 1.0, 3.0)

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Fitted:
    """A trained arm. `risk` maps records to (records, heads) probabilities.

    The influence audit needs `model`, its ridge `penalty` and its gradient `clip`.
    """

    risk: Callable[[EncodedRecords], Floats]
    epsilon: float = math.inf
    model: Model | None = None
    penalty: float | None = None
    clip: float | None = None
    hospitals: dict[str, "Fitted"] = field(default_factory=dict)


@lru_cache(maxsize=1)
def pooled(trial: Trial) -> Fitted:
    """One model on all the hospitals' records, without privacy."""
    return _without_privacy(trial, trial.train)


def alone(trial: Trial) -> Fitted:
    """One model for each hospital, on its own records and without privacy.

    A patient is scored by their own hospital's model or, if that is unknown, by a random patient's.
    """
    names, site = trial.data.names, trial.study.data.site
    trial.train.inputs(trial.study.student_model)
    parts = (
        trial.train.take(np.flatnonzero(trial.data.hospital == at)) for at in range(len(names))
    )
    models = [_without_privacy(trial, part) for part in parts]

    def hospital_of(part: EncodedRecords) -> Ints:
        if part is trial.train:
            return trial.data.hospital
        drawn = trial.entropy.stream("alone").choice(trial.data.hospital, len(part.patients))[
            part.patients
        ]
        if not (site and part.records.has(site)):
            return np.asarray(drawn)
        spelt, known = cells.distinct(part.records.column(site)), [n.casefold() for n in names]
        own = [known.index(s.casefold()) if s.casefold() in known else -1 for s in spelt.spellings]
        return np.where((found := np.array(own)[spelt.places]) < 0, drawn, found)

    def risk(part: EncodedRecords) -> Floats:
        risks, hospital = np.zeros(part.truth.shape), hospital_of(part)
        part.inputs(trial.study.student_model)
        for at in np.unique(hospital):
            risks[hospital == at] = models[at].risk(part.take(np.flatnonzero(hospital == at)))
        return risks

    return Fitted(risk, hospitals=dict(zip(names, models, strict=True)))


def central(trial: Trial, epsilon: float, *, tuned: bool = False) -> Fitted:
    """DP-SGD on the pooled records. `tuned` adds an uncharged search over epochs and rates."""
    study = trial.study
    default = private_training(
        trial.architecture, patients=study.patients, epsilon=epsilon, delta=study.delta
    )

    def varied(epochs: int, factor: float) -> PrivateTraining:
        release = accounting.dp_sgd_for_budget(
            target=epsilon,
            delta=study.delta,
            sampling_rate=default.release.sampling_rate,
            steps=math.ceil(epochs / default.release.sampling_rate),
            clip=default.release.clip,
        )
        rate = factor * default.optimizer.learning_rate
        optimizer = default.optimizer.model_copy(update={"learning_rate": rate})
        return default.model_copy(update={"release": release, "optimizer": optimizer})

    grid = [varied(*each) for each in product(GRID_EPOCHS, GRID_FACTORS)] if tuned else []
    return _best(trial, dict.fromkeys([default, *grid]), _dp_sgd)


def preset(trial: Trial, name: Preset) -> Fitted:
    """DP-SGD on the pooled records, at a privacy level of Suriyakumar et al. 2021."""
    training = preset_training(name, trial.architecture, patients=trial.study.patients)
    assert isinstance(training, PrivateTraining)
    return _best(trial, [training], _dp_sgd)


def perturbed(trial: Trial, epsilon: float, *, tuned: bool = False) -> Fitted:
    """Objective perturbation on the pooled records. `tuned` adds an uncharged grid search."""
    default = objective_perturbation(
        trial.architecture, patients=trial.study.patients, epsilon=epsilon
    )
    grid = [
        default.model_copy(
            update={
                "regularisation": ridge * default.regularisation,
                "row_norm": norm * default.row_norm,
            }
        )
        for ridge, norm in (product(GRID_FACTORS, (0.5, 1.0, 2.0)) if tuned else [(1.0, 1.0)])
    ]
    return _best(trial, grid, _perturbed)


def _best(
    trial: Trial,
    grid: Iterable[Setting],
    fit: Callable[[Trial, EncodedRecords, Setting, Entropy], Fitted],
) -> Fitted:
    """Pick the setting in `grid` with the best validation AUROC, and refit it on all rows."""
    settings, entropy = list(grid), trial.entropy.child("baseline")
    if len(settings) > 1:
        held = tuning_rows(trial, trial.train)
        rest, validation = (trial.train.take(np.flatnonzero(rows)) for rows in (~held, held))
        fits = (fit(trial, rest, each, entropy.child("search")) for each in settings)
        scores = [utility(validation.outcome, each.risk(validation))["auroc"] for each in fits]
        settings = [settings[int(np.argmax(np.nan_to_num(scores)))]]
    return fit(trial, trial.train, settings[0], entropy)


def _dp_sgd(
    trial: Trial, part: EncodedRecords, training: PrivateTraining, entropy: Entropy
) -> Fitted:
    device = choose_device(trial.study.running.device)
    weights = train(trial.architecture, part.examples(), training, device=device, entropy=entropy)
    return replace(
        _fitted(Model(trial.architecture, weights)),
        epsilon=accounting.epsilon([training.release], trial.study.delta),
        # Two softmax outputs share the gradient of one logistic output.
        clip=training.release.clip / math.sqrt(2),
    )


def _perturbed(
    trial: Trial, part: EncodedRecords, training: ObjectivePerturbation, entropy: Entropy
) -> Fitted:
    order = entropy.stream("rows").permutation(len(part.patients))
    one_each = part.take(order[np.unique(part.patients[order], return_index=True)[1]])
    weights = train_perturbed(trial.architecture, one_each.examples(), training, entropy=entropy)
    fitted = _fitted(Model(trial.architecture, weights))
    return replace(fitted, epsilon=training.epsilon, model=None)


def _without_privacy(trial: Trial, part: EncodedRecords) -> Fitted:
    architecture, running = trial.architecture, trial.study.running
    if not architecture.spec.linear:
        given = part.examples()
        targets, seed = np.asarray(given.targets, np.float32), running.seed or 0
        return _fitted(
            fit_model(architecture, given.inputs, targets, device=running.device, seed=seed)
        )
    held = tuning_rows(trial, part)
    rows, penalties = zip(*(_logistic(part.features, y, held) for y in part.truth.T), strict=True)
    weights = np.array(rows)

    def risk(tested: EncodedRecords) -> Floats:
        return _risks(tested, tested.features @ weights[:, 1:].T + weights[:, 0])

    return Fitted(risk, model=Model.linear(architecture, weights), penalty=penalties[0])


def _logistic(features: Floats, truth: Bools, held: Bools) -> tuple[Floats, float]:
    """Ridge logistic regression: the (1 + features,) intercept and weights, and the penalty.

    The penalty is lowered for as long as the log loss on the `held` rows improves.
    """
    if truth.all() or not truth.any():
        rate = (truth.sum() + 0.5) / (len(truth) + 1)
        return np.r_[special.logit(rate), np.zeros(features.shape[1])], DEFAULT_PENALTY
    model = LogisticRegression(max_iter=500, warm_start=True)
    best, least = DEFAULT_PENALTY, math.inf
    if min(np.bincount(2 * held + truth, minlength=4)) >= MIN_TO_TUNE:
        rest, validation = features[~held], features[held]
        for penalty in PENALTIES:
            model.set_params(C=1 / penalty).fit(rest, truth[~held])
            if (loss := log_loss(truth[held], model.predict_proba(validation))) > least:
                break
            best, least = penalty, loss
    model.set_params(C=1 / best).fit(features, truth)
    return np.r_[model.intercept_, model.coef_[0]], best


def tuning_rows(trial: Trial, part: EncodedRecords) -> Bools:
    draws = trial.entropy.stream("tuning").random(len(part.patients))
    return np.asarray(draws[part.patients] < TUNING_FRACTION)


def _fitted(model: Model) -> Fitted:
    def risk(part: EncodedRecords) -> Floats:
        inputs = part.inputs(model.architecture.name)
        return _risks(part, model.scores(inputs, part.study.running.device))

    return Fitted(risk, model=model)


def _risks(part: EncodedRecords, scores: Floats) -> Floats:
    risks = special.expit(scores.astype(np.float64))
    return class_probabilities(risks, multi_label=part.study.outcome.multi_label)[
        :, -scores.shape[1] :
    ]
