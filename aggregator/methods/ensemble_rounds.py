"""The ensemble at the aggregator: have any DP-SGD teachers trained, and poll the teachers."""

import math

import numpy as np
import pandas as pd

from aggregator.learning import Learning, Taught
from aggregator.methods.ensemble_fits import CorrectionFit, QueryPool, VoteFit
from aggregator.methods.stage import Released
from learners.architecture import Architecture
from learners.model import BASE
from learners.settings import private_optimizer
from protocols.records.outcome import Outcome
from protocols.study.methods.ensemble import Training, Votes
from protocols.study.request import Content, nested
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload

RANKS, FINDING = ("lower", "higher"), ("absent", "present")
ONE_CLASS = 0.98
MAX_LEARNING_RATE_SCALE = 4


def poll_ensemble(learning: Learning, released: Released) -> None:
    """Teach a student from the teachers' votes, or correct the one that `learning` has."""
    study, pool, warm = learning.study, QueryPool(learning), learning.taught
    fit = CorrectionFit(pool, warm.model) if warm else VoteFit(pool, learning.baseline)
    # Teachers are sent the student to correct when they are trained.
    base = nested(BASE, warm.model.weights) if warm else {}
    optimizer_for = 1 if warm else study.teachers
    for _ in released(
        study.steps(Training),
        lambda step, place: Payload(_optimizer(study, pool.teacher, averaged=optimizer_for) | base),
    ):
        pass

    def request(step: Votes, place: int) -> Payload:
        rows, asked = fit.request(step)
        return Payload(asked.content() | ({} if study.steps(Training) else base), rows)

    for total in released(study.steps(Votes), request):
        fit.learn(total)
        learning.add_round(total, _labels(total, study.outcome))
    if warm:
        learning.taught = warm.corrected(learning.pool, fit.student())
    elif learning.rounds:
        learning.taught = Taught.scored_on(learning.pool, fit.student())
        learning.warnings += _one_label_warnings(pd.concat(learning.labels)["label"])


def _optimizer(study: Study, teacher: Architecture, *, averaged: int) -> Content:
    """Return how DP-SGD teachers move their weights. It has no bearing on the guarantee.

    Votes average the noise of `averaged` teachers, so each may step further than a lone model.
    """
    alone = private_optimizer(
        teacher,
        patients=round(study.patients / study.teachers),
        epsilon=study.privacy.epsilon,
        delta=study.delta,
    )
    rate = alone.learning_rate * min(math.sqrt(averaged), MAX_LEARNING_RATE_SCALE)
    text = alone.model_copy(update={"learning_rate": rate}).model_dump_json()
    return {"optimizer": np.frombuffer(text.encode(), np.uint8)}


def _labels(total: NoisyTotal[Votes], outcome: Outcome) -> pd.DataFrame:
    step = total.step
    assert total.pool_rows is not None
    by_head = step.question == "rank" or outcome.separate_outputs
    answers = RANKS if step.question == "rank" else FINDING if by_head else outcome.classes
    counts = total.values.reshape(-1, step.answers).astype(int)
    columns = {
        "question": step.question,
        "about": np.tile(outcome.heads, step.queries) if by_head else "",
        "pool_row": pd.array(total.pool_rows.repeat(step.heads), "Int64"),
        "label": np.array(answers)[counts.argmax(axis=1)],
    }
    if total.answered is not None:
        return pd.DataFrame(columns)[total.answered]
    each = zip(answers, counts.T, strict=True)
    return pd.DataFrame(columns | {f"count_{name}": pd.array(own, "Int64") for name, own in each})


def _one_label_warnings(labels: pd.Series) -> list[str]:
    shares = labels.value_counts(normalize=True)
    if shares.iloc[0] < ONE_CLASS:
        return []
    return [
        f"{shares.iloc[0]:.0%} of the released labels are {shares.index[0]!r}, so they say little. "
        "For a rare outcome, use graded or rank votes."
    ]
