"""Comparing arms on an outcome without classes, by the measures that its task gives.

The arms are fedpate, central DP-SGD and the two without privacy. The others, and the audits of
flagged patients, are defined only for classes.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import linalg

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.study import plan
from protocols.study.study import Study
from simulations.comparison.arms import ALONE, ARMS, CLASSLESS_ARMS, FEDPATE
from simulations.comparison.baselines import DEFAULT_PENALTY, PENALTIES, tuning_rows
from simulations.comparison.central_task import central_model
from simulations.comparison.direct import direct_student
from simulations.comparison.results import Measure
from simulations.comparison.scenarios import MAIN, Grouping, Scenario
from simulations.comparison.trial import EncodedRecords, Trial, model_scores, student_scores
from student.calibration import Calibration
from student.counts import CountTable
from student.quality.metrics import auroc_with_terms
from student.tasks import Task, task_of
from student.tasks.task import Targets

NEWTON_STEPS = 25
MIN_TO_TUNE = 300

Scorer = tuple[Callable[[EncodedRecords], Floats], Calibration, Floats]
"""A model's (rows, 1) scores of some records, its calibration, and the baseline of its loss."""


def measure_arm(
    arm: str, epsilon: float, trial: Trial, scenario: Scenario, groupings: tuple[Grouping, ...]
) -> tuple[float, list[Measure]]:
    """Return the arm's ε and measures. Hospitals alone get their mean, weighted by their size."""
    task, train, spent = task_of(trial.study.outcome), trial.train, np.inf
    if arm not in CLASSLESS_ARMS:
        raise InputError("It is offered only for an outcome with classes.")
    if ARMS[arm].budgeted:
        study = trial.draft(trial.settings.with_options(epsilon=epsilon))
        private, spent = _with_privacy(arm, trial, study)
        models, sizes = [private], [1]
    else:
        owner = trial.data.hospital * (arm == ALONE)
        parts = [train.take(np.flatnonzero(owner == at)) for at in np.unique(owner)]
        models = [_without_privacy(task, trial, part) for part in parts]
        sizes = [len(part.patients) for part in parts]
    shifted = trial.part(scenario.shifted) if scenario.shifted else None
    found: dict[tuple[str, str, str], list[tuple[float, int]]] = {}
    for model, size in zip(models, sizes, strict=True):
        own = list(_measures(task, model, trial, scenario, shifted, groupings))
        if scenario.audit == MAIN and arm != ALONE:
            own.append(_membership(task, model, trial))
        for audit, metric, value, group in own:
            found.setdefault((audit, metric, group), []).append((value, size))
    if scenario.audit == MAIN:
        found["privacy", "epsilon_spent", ""] = [(spent, 1)]
    return epsilon if ARMS[arm].budgeted else spent, [
        Measure(audit, metric, float(np.average(values, weights=weights)), group)
        for (audit, metric, group), pairs in found.items()
        for values, weights in [zip(*pairs, strict=True)]
    ]


def _measures(
    task: Task,
    model: Scorer,
    trial: Trial,
    scenario: Scenario,
    shifted: EncodedRecords | None,
    groupings: tuple[Grouping, ...],
) -> Iterator[Measure]:
    tested = shifted or trial.test
    targets, scores = tested.targets, model[0](tested)
    members = {(scenario.audit, scenario.group): np.ones(len(scores), bool)}
    for grouping in groupings if scenario.audit == MAIN else ():
        groups = grouping.of(tested.records).to_numpy()
        members |= {
            ("fairness", grouping.named(name)): groups == name for name in np.unique(groups)
        }
    for (audit, group), rows in members.items():
        outputs = task.outputs(list(scores[rows].T), model[1])
        quality = task.evaluate(targets[rows], outputs, tested.patients[rows], None)[-1]
        flat = quality.flat()
        for metric in task.compared if quality.judged else ():
            yield Measure(audit, metric, float(flat[metric]), group)


def _membership(task: Task, model: Scorer, trial: Trial) -> Measure:
    """Guess that the patients with the smallest residuals were trained on."""
    errors = []
    for part in (trial.train, trial.test):
        squares = task.residuals(model[0](part), part.targets, model[2])[:, 0] ** 2
        errors.append(np.bincount(part.patients, squares) / np.bincount(part.patients))
    inside = np.repeat([True, False], list(map(len, errors)))
    return Measure("membership", "auroc", auroc_with_terms(inside, -np.concatenate(errors))[0])


def _with_privacy(arm: str, trial: Trial, study: Study) -> tuple[Scorer, float]:
    """Return the arm's model, and the ε that it spent."""
    if arm == FEDPATE:
        student, spent = direct_student(trial, study), plan.cost(study.plan, study.delta)
        scores, calibration = partial(student_scores, student), student.description.calibration
    else:
        model, calibration, spent = central_model(trial, study)
        scores = partial(model_scores, model)
    baseline = _baseline(task_of(study.outcome), trial.train.targets)[1]
    return (scores, calibration, baseline), spent


def _without_privacy(task: Task, trial: Trial, part: EncodedRecords) -> Scorer:
    """Return the task's own loss, fitted with the ridge penalty that does best on held-out rows."""
    design, targets = np.insert(part.features.astype(float), 0, 1, axis=1), part.targets
    (overall, baseline), held = _baseline(task, targets), tuning_rows(trial, part)
    best, least = DEFAULT_PENALTY, np.inf
    for penalty in PENALTIES if len(design) >= MIN_TO_TUNE else ():
        weights = _ridge(task, design[~held], targets[~held], baseline, penalty)
        # The loss's fall from a student of no features, by the midpoint rule.
        logits = design[held] @ weights
        steps = (
            task.residuals(at * logits, targets[held], baseline) for at in (1 / 6, 1 / 2, 5 / 6)
        )
        if (loss := -sum((each * logits).sum() for each in steps)) > least:
            break
        best, least = penalty, loss
    weights = _ridge(task, design, targets, baseline, best)
    scores = design @ weights
    calibration = task.calibrate(scores, [overall], fitted=True)
    with suppress(InputError):  # A hospital with too few patients keeps the overall level.
        calibration = task.recalibrate(targets, scores, calibration)
    return (lambda tested: tested.features @ weights[1:] + weights[0]), calibration, baseline


def _ridge(
    task: Task, design: Floats, targets: Targets, baseline: Floats, penalty: float
) -> Floats:
    """Return (1 + features, 1) weights, by damped Fisher scoring."""
    weights = np.zeros((design.shape[1], 1))
    ridge = np.diag(np.r_[1e-3, np.full(len(weights) - 1, penalty)])
    for _ in range(NEWTON_STEPS):
        logits = design @ weights
        gradient = design.T @ task.residuals(logits, targets, baseline) - ridge @ weights
        step = linalg.solve(
            (design * task.curvature(logits, baseline)).T @ design + ridge, gradient
        )
        length = np.sqrt(np.square(design @ step).mean())
        weights += step / max(1, 2 * length)
        if length < 1e-3:
            break
    return weights


def _baseline(task: Task, targets: Targets) -> tuple[CountTable, Floats]:
    counts = task.counts(targets).sum(axis=0)
    overall = CountTable(counts[:, None], np.full(counts.shape, 1e-6), np.zeros((1, 0)))
    return overall, task.baseline(overall)
