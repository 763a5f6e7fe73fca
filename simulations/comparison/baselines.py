"""How the arms without teachers are trained: with no privacy, or by one trusted party.

Torch is imported only where an arm needs it, so that a comparison's workers start before it loads.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import linalg

from learners.linear import objective_perturbation as perturbation
from learners.model import Model
from learners.settings import Preset, PrivateTraining, preset_training, private_training
from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.outcomes import OutcomeKind, Targets
from protocols.privacy import accounting
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import Release
from protocols.records import cells
from simulations.comparison.direct import calibrated_centrally
from simulations.comparison.trial import EncodedRecords, Trial
from student.calibration import Calibration

PENALTIES = (3000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 0.3)
DEFAULT_PENALTY = 30.0
INTERCEPT_PENALTY = 0.01  # which keeps it finite at a hospital where nobody has the outcome
TUNING_FRACTION, MIN_TO_TUNE = 0.2, 20
NEWTON_STEPS, LONGEST_STEP, SHORTEST_STEP = 25, 0.5, 0.01  # as root mean squares, in the logits
GRID_EPOCHS, GRID_FACTORS, GRID_NORMS = (5, 10, 15, 20), (0.3, 1.0, 3.0), (0.5, 1.0, 2.0)

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Fitted:
    """A trained arm, and the ε that it spent.

    For any records it gives (rows, heads) `scores`, and the `outputs` that `predict` would write.
    The influence audit needs `model`, its ridge `penalty` and its gradient `clip`.
    """

    scores: Callable[[EncodedRecords], Floats]
    outputs: Callable[[EncodedRecords], pd.DataFrame]
    epsilon: float = math.inf
    model: Model | None = None
    penalty: float = 0
    clip: float | None = None
    hospitals: dict[str, "Fitted"] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        scores: Callable[[EncodedRecords], Floats],
        calibration: Calibration | None = None,
        **facts: Any,
    ) -> "Fitted":
        """Return it from its scores. Without a `calibration`, they are taken as they are."""

        def outputs(part: EncodedRecords) -> pd.DataFrame:
            own = scores(part).astype(float)
            curves = calibration or Calibration.none(own.shape[1])
            return pd.DataFrame(part.task.outputs(list(own.T), curves))

        return cls(scores, outputs, **facts)

    def risk(self, part: EncodedRecords) -> Floats:
        """Return each head's probability, for an outcome with classes."""
        return part.risks(self.outputs(part))


@lru_cache(maxsize=1)
def pooled(trial: Trial) -> Fitted:
    """Return one model of all the hospitals' records, without privacy."""
    return _without_privacy(trial, trial.train)


def alone(trial: Trial) -> Fitted:
    """Return a model for each hospital, of its own records and without privacy.

    A patient is scored by their own hospital's model or, if that is unknown, by a random patient's.
    """
    trial.train.inputs(trial.study.student_model)  # Each hospital then takes its rows of these.
    models = {
        name: _without_privacy(trial, trial.train.take(rows))
        for name, rows in trial.data.rows.items()
    }

    def at_home(method: str, part: EncodedRecords) -> pd.DataFrame:
        hospital, pieces = _hospital_of(trial, part), []
        part.inputs(trial.study.student_model)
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


def central(trial: Trial, epsilon: float, *, tuned: bool = False) -> Fitted:
    """Return DP-SGD on the pooled records. `tuned` adds an uncharged search of epochs and rates.

    Unless it is a cross-entropy, the loss needs a baseline, such as the hazard in each band of time,
    and the scores need calibrating. The same counts as fedpate's buy both, out of the same ε.
    """
    study, spent = trial.study, 0.0
    training_for = partial(
        private_training,
        trial.architecture,
        patients=study.patients,
        epsilon=epsilon,
        delta=study.delta,
    )

    def on_own_loss(baseline: Floats, counts: tuple[Release, ...]) -> Model:
        nonlocal spent
        training = training_for(beside=counts)
        spent = accounting.epsilon([*counts, training.release], study.delta)
        return _descend(trial, trial.train, training, trial.entropy.child("baseline"), baseline)

    if not trial.task.kind.has_classes:
        budgeted = trial.draft(trial.settings.with_options(epsilon=epsilon))
        model, calibration = calibrated_centrally(trial, budgeted, on_own_loss)
        return Fitted.of(partial(model_scores, model), calibration, epsilon=spent)
    default = training_for()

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
    """Return DP-SGD on the pooled records, at a privacy level of Suriyakumar et al. 2021."""
    training = preset_training(name, trial.architecture, patients=trial.study.patients)
    assert isinstance(training, PrivateTraining)
    return _best(trial, [training], _dp_sgd)


def perturbed(trial: Trial, epsilon: float, *, tuned: bool = False) -> Fitted:
    """Return objective perturbation on the pooled records. `tuned` adds an uncharged search."""
    usual = perturbation.objective_perturbation(
        trial.architecture, patients=trial.study.patients, epsilon=epsilon
    )

    def varied(penalty: float, norm: float) -> perturbation.ObjectivePerturbation:
        regularisation, row_norm = penalty * usual.regularisation, norm * usual.row_norm
        return usual.model_copy(update={"regularisation": regularisation, "row_norm": row_norm})

    grid = [varied(*each) for each in product(GRID_FACTORS, GRID_NORMS)] if tuned else [usual]
    return _best(trial, grid, _perturbed)


def model_scores(model: Model, part: EncodedRecords) -> Floats:
    return model.scores_of(part.inputs, part.study.running.device)


def _best(
    trial: Trial,
    grid: Iterable[Setting],
    fit: Callable[[Trial, EncodedRecords, Setting, Entropy], Fitted],
) -> Fitted:
    """Return the setting in `grid` that scores best on held-out patients, refitted on all rows."""
    settings, entropy = list(grid), trial.entropy.child("baseline")
    if len(settings) > 1:
        held = _tuning_rows(trial, trial.train)
        rest, validation = (trial.train.take(np.flatnonzero(rows)) for rows in (~held, held))
        fits = (fit(trial, rest, each, entropy.child("search")) for each in settings)
        scores = [validation.headline(each.outputs(validation)) for each in fits]
        settings = [settings[int(np.argmax(np.nan_to_num(scores)))]]
    return fit(trial, trial.train, settings[0], entropy)


def _dp_sgd(
    trial: Trial, part: EncodedRecords, training: PrivateTraining, entropy: Entropy
) -> Fitted:
    model = _descend(trial, part, training, entropy)
    return Fitted.of(
        partial(model_scores, model),
        epsilon=accounting.epsilon([training.release], trial.study.delta),
        model=model,
        clip=training.release.clip / math.sqrt(2),  # Two softmax outputs share one's gradient.
    )


def _descend(
    trial: Trial,
    part: EncodedRecords,
    training: PrivateTraining,
    entropy: Entropy,
    baseline: Floats | None = None,
) -> Model:
    """Return DP-SGD's model of the cross-entropy or, given its `baseline`, of the outcome's loss."""
    from learners.devices import choose_device
    from learners.training import train

    link, examples = trial.architecture.link, part.examples()

    def residuals(rows: Ints, logits: Floats) -> Floats:
        assert baseline is not None
        heads = link.head_logits(logits.astype(float))
        return link.output_errors(trial.task.kind.residuals(heads, part.targets[rows], baseline))

    if baseline is not None:
        examples = replace(examples, residuals=residuals)
    device = choose_device(trial.study.running.device)
    weights = train(trial.architecture, examples, training, device=device, entropy=entropy)
    return Model(trial.architecture, weights)


def _perturbed(
    trial: Trial,
    part: EncodedRecords,
    training: perturbation.ObjectivePerturbation,
    entropy: Entropy,
) -> Fitted:
    order = entropy.stream("rows").permutation(len(part.patients))
    one_each = part.take(order[np.unique(part.patients[order], return_index=True)[1]])
    weights = perturbation.train_perturbed(
        trial.architecture, one_each.examples(), training, entropy=entropy
    )
    model = Model(trial.architecture, weights)
    return Fitted.of(partial(model_scores, model), epsilon=training.epsilon)


def _without_privacy(trial: Trial, part: EncodedRecords) -> Fitted:
    architecture, running, task = trial.architecture, trial.study.running, trial.task
    if not architecture.spec.linear:
        from student.training.fitting import fit_model

        given, seed = part.examples(), running.seed or 0
        targets = np.asarray(given.targets, np.float32)
        model = fit_model(architecture, given.inputs, targets, device=running.device, seed=seed)
        return Fitted.of(partial(model_scores, model))
    weights, penalty = _tuned_ridge(part, _tuning_rows(trial, part))
    model, calibration = Model.linear(architecture, weights.T), None
    if not task.kind.has_classes:  # Those scores are log odds already.
        scores = model_scores(model, part)
        calibration = task.calibrate(scores, [part.counts], fitted=True)
        with suppress(InputError):  # A hospital with too few patients keeps the overall level.
            calibration = task.recalibrate(part.targets, scores, calibration)
    return Fitted.of(partial(model_scores, model), calibration, model=model, penalty=penalty)


def _tuned_ridge(part: EncodedRecords, held: Bools) -> tuple[Floats, float]:
    """Return `ridge`'s weights, and its penalty. That falls while the `held` rows' loss does."""
    kind, targets, baseline = part.task.kind, part.targets, part.baseline
    design, best, weights = np.insert(part.features, 0, 1, axis=1), DEFAULT_PENALTY, None
    sides = [rows[:, None] & side for rows in (held, ~held) for side in (part.truth, ~part.truth)]
    if np.sum(sides, axis=1).min(axis=0).max() >= MIN_TO_TUNE:
        rest, validation = design[~held], design[held]
        for penalty in PENALTIES:
            trying = ridge(kind, rest, targets[~held], baseline, penalty, weights)
            if weights is not None:
                # The midpoint rule gives the rise in log likelihood from its derivative.
                middle = validation @ (trying + weights) / 2
                change = validation @ (trying - weights)
                if np.vdot(kind.residuals(middle, targets[held], baseline), change) < 0:
                    break
            best, weights = penalty, trying
    return ridge(kind, design, targets, baseline, best, weights), best


def ridge(
    kind: OutcomeKind,
    design: Floats,
    targets: Targets,
    baseline: Floats,
    penalty: float,
    start: Floats | None = None,
) -> Floats:
    """Return the (columns, heads) weights that minimise the loss plus `penalty` / 2 × their squares.

    The first column of `design` is 1, for the intercept. Each step is one of Fisher scoring, solved
    by conjugate gradients, so that thousands of columns need no Hessian.
    """
    penalties = np.r_[INTERCEPT_PENALTY, np.full(design.shape[1] - 1, penalty)][:, None]
    centre = np.eye(len(penalties), 1) * kind.first_logits(baseline)
    weights, squares = centre if start is None else start, np.einsum("ij,ij->j", design, design)

    def times(matrix: Floats, vectors: Floats) -> Floats:
        """Multiply in the matrix's own precision, so that it is not copied."""
        return np.asarray(matrix @ vectors.astype(matrix.dtype), float)

    def hessian_times(curvature: Floats, flat: Floats) -> Floats:
        vectors = flat.reshape(centre.shape)
        return np.ravel(times(design.T, curvature * times(design, vectors)) + penalties * vectors)

    logits = times(design, weights)
    for _ in range(NEWTON_STEPS):
        residuals = kind.residuals(logits, targets, baseline)
        curvature = kind.curvature(logits, baseline)
        gradient = times(design.T, residuals) - penalties * (weights - centre)
        hessian = linalg.LinearOperator(
            (centre.size,) * 2, partial(hessian_times, curvature), dtype=float
        )
        diagonal = np.outer(squares, curvature.mean(axis=0)) + penalties
        step, _ = linalg.cg(
            hessian, gradient.ravel(), rtol=0.1, M=sparse.diags(1 / diagonal.ravel())
        )
        change = times(design, step.reshape(centre.shape))
        length = np.sqrt(np.square(change).mean())
        share = LONGEST_STEP / max(length, LONGEST_STEP)
        weights, logits = weights + share * step.reshape(centre.shape), logits + share * change
        if length < SHORTEST_STEP:
            break
    return np.asarray(weights)


def _tuning_rows(trial: Trial, part: EncodedRecords) -> Bools:
    draws = trial.entropy.stream("tuning").random(len(part.patients))
    return np.asarray(draws[part.patients] < TUNING_FRACTION)
