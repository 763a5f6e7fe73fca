"""The arms that fit a model in one go: without privacy, or by objective perturbation."""

from functools import partial

import numpy as np
import pandas as pd

from learners.examples import Examples
from learners.linear import objective_perturbation as perturbation
from learners.model import Model
from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.privacy import accounting
from protocols.records import cells
from simulations.comparison.calibrating import NoisyCounts, exact_calibration
from simulations.comparison.features import Features, graded_settings
from simulations.comparison.fitted import Fitted, GradientFit
from simulations.comparison.ridge import ridge
from simulations.comparison.search import DEFAULTS, Factors
from simulations.comparison.sgd import ADDED, DAMPING
from simulations.comparison.trial import EncodedRecords, Trial

TREES = {"learning_rate": 0.1, "max_iter": 500, "max_leaf_nodes": 8, "min_samples_leaf": 20}
LEAST_FOR_TREES = 10  # records on each side of a head, so that some can be held out


def pooled(trial: Trial) -> Fitted:
    """Return one model of all the hospitals' records, without privacy."""
    if not _linear(trial):
        return trial.once("pooled", partial(_network, trial, trial.train))
    features = Features.of(trial)
    weights, _, degrees_of_freedom = features.pooled
    model = features.model(features.smooth_basis() @ weights)
    scores = partial(features.scores, model)
    curves = exact_calibration(trial.train, scores(trial.train), degrees_of_freedom)
    return Fitted.of(scores, curves, gradient_fit=GradientFit(features, model))


def pooled_trees(trial: Trial) -> Fitted:
    """Return boosted trees for each head, which stop early on a tenth of the records."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    features, truth = Features.of(trial), trial.train.truth
    if min(truth.sum(axis=0).min(), (~truth).sum(axis=0).min()) < LEAST_FOR_TREES:
        raise InputError(f"It needs {LEAST_FOR_TREES} records with each outcome, and without.")
    trees = [
        HistGradientBoostingClassifier(
            **TREES, early_stopping=True, random_state=trial.study.running.seed
        ).fit(features.read(trial.train).features, head)
        for head in truth.T
    ]
    return Fitted.of(
        lambda part: np.column_stack(
            [each.decision_function(features.read(part).features) for each in trees]
        )
    )


def alone(trial: Trial) -> Fitted:
    """Return a model for each hospital, of its own records and without privacy.

    A patient is scored by their own hospital's model or, if that is unknown, by a random patient's.
    """
    read = Features.of(trial).read if _linear(trial) else lambda part: part

    def with_inputs(part: EncodedRecords) -> EncodedRecords:
        read(part).inputs(trial.study.student_model)  # Each hospital then takes its rows of these.
        return read(part)

    train = with_inputs(trial.train)
    models = {
        name: _own_ridge(trial, rows) if _linear(trial) else _network(trial, train.take(rows))
        for name, rows in trial.data.rows.items()
    }

    def at_home(method: str, part: EncodedRecords) -> pd.DataFrame:
        hospital, part, pieces = _hospital_of(trial, part), with_inputs(part), []
        for at in np.unique(hospital):
            rows = np.flatnonzero(hospital == at)
            own = getattr(models[trial.data.names[at]], method)(part.take(rows))
            pieces.append(pd.DataFrame(own).set_axis(rows))
        return pd.concat(pieces).sort_index()

    return Fitted(
        lambda part: at_home("scores", part).to_numpy(),
        partial(at_home, "outputs"),
        hospitals=models,
    )


def perturbed(trial: Trial, epsilon: float, factors: Factors = DEFAULTS) -> Fitted:
    """Return objective perturbation on one record a patient. Its counts have a δ of 0 too."""
    if not trial.architecture.spec.linear:
        raise InputError("Objective perturbation fits only logistic models. Use DP-SGD.")
    features, train, entropy = Features.of(trial, epsilon), trial.train, trial.entropy.child("pure")
    study = trial.draft(graded_settings(trial, epsilon).with_options(delta=0))
    counts = NoisyCounts(trial, study, features.learning.pool)
    basis, squares, _ = features.whitening(ADDED * factors.added, DAMPING * factors.damping)
    architecture = trial.architecture.model_copy(update={"input_shape": (len(squares) - 1,)})
    usual = perturbation.objective_perturbation(
        architecture,
        patients=study.patients,
        epsilon=epsilon - accounting.epsilon(counts.releases, 0),
    )
    training = usual.model_copy(
        update={
            "regularisation": factors.penalty * usual.regularisation,
            "row_norm": factors.clip * np.sqrt(squares.sum()),
        }
    )
    order = entropy.stream("rows").permutation(len(train.patients))
    rows = order[np.unique(train.patients[order], return_index=True)[1]]
    examples = Examples(
        inputs=features.train_in(basis)[rows, 1:],
        targets=architecture.link.class_probabilities(train.truth[rows].astype(np.float32)),
    )
    found = perturbation.train_perturbed(architecture, examples, training, entropy=entropy)
    model = features.model(basis @ Model(architecture, found).rows.T)
    return Fitted.of(partial(features.scores, model), counts.calibration(model), epsilon=epsilon)


def _linear(trial: Trial) -> bool:
    """Without privacy, only the cross-entropy trains a network."""
    return trial.architecture.spec.linear or not trial.task.kind.has_classes


def _own_ridge(trial: Trial, rows: Ints) -> Fitted:
    """Return a hospital's model. Too few patients to choose penalties, so it has the pooled ones."""
    features, part = Features.of(trial), trial.train.take(rows)
    basis = features.smooth_basis()
    design = features.train_in(basis)[rows]
    weights = ridge(part.task.kind, design, part.targets, part.baseline, features.pooled[1])
    model = features.model(basis @ weights)
    scores = model.architecture.link.head_scores(features.train[rows] @ model.rows.T)
    curves = None if part.task.kind.has_classes else exact_calibration(part, scores)
    return Fitted.of(partial(features.scores, model), curves)


def _network(trial: Trial, part: EncodedRecords) -> Fitted:
    from student.training.fitting import fit_model

    given, running = part.examples(), trial.study.running
    targets, seed = np.asarray(given.targets, np.float32), running.seed or 0
    model = fit_model(trial.architecture, given.inputs, targets, device=running.device, seed=seed)
    return Fitted.of(lambda part: part.scores(model))


def _hospital_of(trial: Trial, part: EncodedRecords) -> Ints:
    if part is trial.train:
        return trial.data.hospital
    draws = trial.entropy.stream("alone").choice(trial.data.hospital, len(part.patients))
    drawn, site = np.asarray(draws[part.patients]), trial.study.data.site
    if not (site and part.records.has(site)):
        return drawn
    places = {name.casefold(): at for at, name in enumerate(trial.data.names)}
    spelt = cells.distinct(part.records.column(site))
    known = np.array([places.get(name.casefold(), -1) for name in spelt.spellings])[spelt.places]
    return np.where(known < 0, drawn, known)
