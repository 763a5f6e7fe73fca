"""The arms that descend the gradient: DP-SGD by one trusted party, and federated averaging."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from learners.architecture import Weights
from learners.settings import Preset, PrivateTraining, preset_training
from protocols.arrays import Floats
from protocols.privacy import accounting
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import DpSgd
from protocols.study.settings import DEFAULT_EPSILON
from simulations.comparison.calibrating import NoisyCounts, exact_calibration
from simulations.comparison.features import Features
from simulations.comparison.fitted import Fitted
from simulations.comparison.search import DEFAULTS, Factors
from simulations.comparison.sgd import (
    ADDED,
    DAMPING,
    Learner,
    LinearLearner,
    Local,
    NetworkLearner,
    Recipe,
)
from simulations.comparison.trial import Trial

WIDEST_CLIP, LEAST_NOISE = 1e3, 1e-9  # that a release can have


def central(trial: Trial, epsilon: float, factors: Factors = DEFAULTS) -> Fitted:
    """Return DP-SGD on the pooled records, clipped by patient."""
    counts = noisy_counts(trial, epsilon)
    learner = _learner(trial, epsilon, factors, counts.baseline)
    recipe = learner.recipe(trial.study.patients, epsilon, factors)
    release = _for_budget(recipe, epsilon, counts)
    return _private(learner, recipe, release, counts, _centrally(trial, learner, recipe, release))


def preset(name: Preset, trial: Trial, _: float) -> Fitted:
    """Return DP-SGD on the pooled records, at a privacy level of Suriyakumar et al. 2021.

    As there, nothing is whitened. Its features and its counts are those of the audits' budget.
    """
    training = preset_training(name, trial.architecture, patients=trial.study.patients)
    assert isinstance(training, PrivateTraining)
    release, budget = training.release, trial.settings.privacy.epsilon
    counts = noisy_counts(trial, budget)
    learner = _learner(trial, budget, Factors(added=1 / ADDED, damping=math.inf), counts.baseline)
    recipe = Recipe(release.steps, release.sampling_rate, release.clip, training.optimizer)
    return _private(learner, recipe, release, counts, _centrally(trial, learner, recipe, release))


def dp_fedavg(trial: Trial, epsilon: float, factors: Factors = DEFAULTS) -> Fitted:
    """Return federated averaging with DP-SGD at each hospital.

    Each adds the whole noise, since the server sees its weights. So the average has the noise of
    central DP-SGD on the patients over √hospitals.
    """
    counts = noisy_counts(trial, epsilon, trusted=False)
    learner = _learner(trial, epsilon, factors, counts.baseline)
    patients = trial.study.patients / math.sqrt(len(trial.data.names))
    recipe = learner.recipe(patients, epsilon, factors)
    recipe, rounds = _in_rounds(recipe, factors.rounds * learner.rounds)
    release = _for_budget(recipe, epsilon, counts)
    weights = _at_hospitals(trial, learner, recipe, release, rounds)
    return _private(learner, recipe, release, counts, weights)


def fedavg(trial: Trial, _: float, factors: Factors = DEFAULTS) -> Fitted:
    """Return the same without the clip and the noise."""
    learner = _learner(trial, math.inf, factors, trial.train.baseline)
    recipe = learner.recipe(trial.study.patients, DEFAULT_EPSILON, factors)
    recipe, rounds = _in_rounds(recipe, factors.rounds * learner.rounds)
    release = DpSgd(
        sampling_rate=recipe.sampling_rate,
        noise_multiplier=LEAST_NOISE,
        clip=WIDEST_CLIP,
        steps=recipe.steps,
    )
    model = learner.model(_at_hospitals(trial, learner, recipe, release, rounds))
    scores = partial(learner.scores, model)
    curves = exact_calibration(trial.train, scores(trial.train), learner.degrees_of_freedom(recipe))
    return Fitted.of(scores, curves, gradient_fit=learner.gradient_fit(model, WIDEST_CLIP))


def federated_average(
    hospitals: Sequence[Local], sizes: Sequence[int], rounds: int, averaged: float, entropy: Entropy
) -> Weights:
    """Return FedAvg's weights (McMahan et al. 2017), as their mean over the last `averaged` share.

    In each round every hospital trains from the last mean, which weighs them by their `sizes`.
    """
    means: list[Weights] = []
    kept = max(1, round(averaged * rounds))
    for done in range(rounds):
        start = means[-1] if means else None
        own = [train(start, entropy.child(done, at)) for at, train in enumerate(hospitals)]
        means = [*means, _mean(own, sizes)][-kept:]
    return _mean(means)


def noisy_counts(trial: Trial, epsilon: float, *, trusted: bool = True) -> NoisyCounts:
    """Return the counts that fedpate buys at ε."""
    study = trial.draft(trial.settings.with_options(epsilon=epsilon))
    linear = trial.architecture.spec.linear
    pool = Features.of(trial, epsilon).learning.pool if linear else trial.pool(study)
    return NoisyCounts(trial, study, pool, trusted)


def _learner(trial: Trial, epsilon: float, factors: Factors, baseline: Floats) -> Learner:
    if not trial.architecture.spec.linear:
        return NetworkLearner(trial, baseline)
    features = Features.of(trial, epsilon)
    whitening = features.whitening(ADDED * factors.added, DAMPING * factors.damping)
    return LinearLearner(features, baseline, whitening)


def _for_budget(recipe: Recipe, epsilon: float, counts: NoisyCounts) -> DpSgd:
    release = accounting.dp_sgd_for_budget(
        target=epsilon,
        delta=counts.study.delta,
        sampling_rate=recipe.sampling_rate,
        steps=recipe.steps,
        clip=1,  # which scales the noise alike, so that one solution serves every clip
        beside=counts.releases,
    )
    return release.model_copy(update={"clip": recipe.clip})


def _in_rounds(recipe: Recipe, wanted: float) -> tuple[Recipe, int]:
    """Return the recipe with a whole number of steps in each round, and the rounds."""
    rounds = min(round(wanted), recipe.steps)
    return recipe._replace(steps=rounds * round(recipe.steps / rounds)), rounds


def _centrally(trial: Trial, learner: Learner, recipe: Recipe, release: DpSgd) -> Weights:
    patients, entropy = trial.study.patients, trial.entropy.child("baseline")
    training = PrivateTraining(release=release, patients=patients, optimizer=recipe.optimizer)
    return learner.local(slice(None), trial.train.patients, training)(None, entropy)


def _at_hospitals(
    trial: Trial, learner: Learner, recipe: Recipe, release: DpSgd, rounds: int
) -> Weights:
    """All hospitals sample at one rate and take as many steps, so one `release` prices each."""
    each_round = release.model_copy(update={"steps": release.steps // rounds})
    optimizer = recipe.optimizer.model_copy(update={"averaged": 0})
    sizes = {each.name: each.patients for each in trial.study.hospitals}
    hospitals = [
        learner.local(
            rows := trial.data.rows[name],
            pd.factorize(trial.train.patients[rows])[0],
            PrivateTraining(release=each_round, patients=size, optimizer=optimizer),
        )
        for name, size in sizes.items()
    ]
    averaged, entropy = recipe.optimizer.averaged, trial.entropy.child("fedavg")
    return federated_average(hospitals, list(sizes.values()), rounds, averaged, entropy)


def _private(
    learner: Learner, recipe: Recipe, release: DpSgd, counts: NoisyCounts, weights: Weights
) -> Fitted:
    model = learner.model(weights)
    return Fitted.of(
        partial(learner.scores, model),
        counts.calibration(model, learner.degrees_of_freedom(recipe)),
        epsilon=accounting.epsilon([*counts.releases, release], counts.study.delta),
        gradient_fit=learner.gradient_fit(model, release.clip),
    )


def _mean(models: Sequence[Weights], sizes: Sequence[int] | None = None) -> Weights:
    return {
        name: np.average([each[name] for each in models], 0, sizes).astype(array.dtype)
        for name, array in models[0].items()
    }
