"""The ensemble at the aggregator: have any DP-SGD teachers trained, and poll the teachers."""

import math

import numpy as np
import pandas as pd

from aggregator.learning import Learning, Taught
from aggregator.methods.ensemble_boosting import Boosting
from aggregator.methods.ensemble_fits import Averaging, Labelling
from aggregator.methods.ensemble_pool import CorrectionFit, Fit
from aggregator.methods.stage import Released
from learners.model import Model
from learners.settings import private_optimizer
from learners.specs import LINEAR
from protocols.records.outcome import Outcome
from protocols.study.methods.ensemble import FINDING, RANKS, Training, Votes
from protocols.study.request import Content
from protocols.study.totals import NoisyTotal, Payload

ONE_CLASS, FEW_VOTERS = 0.98, 0.05
MAX_LEARNING_RATE_SCALE = 4
WHITENED_RATE, WHITENED_AVERAGED = 3.3, 0.9


def poll_ensemble(learning: Learning, released: Released, *, names_classes: bool) -> None:
    """Teach a student from the teachers' votes, or correct the one that `learning` has."""
    study, warm = learning.study, learning.taught
    fit = Labelling(learning) if names_classes else _correction_fit(learning)

    def training(step: Training, place: int) -> Payload:
        return Payload(_optimizer(fit) | fit.training())

    def request(step: Votes, place: int) -> Payload:
        places, asked = fit.request(step)
        return Payload(asked.content(), fit.rows[places])

    for _ in released(study.steps(Training), training):
        pass
    for total in released(study.steps(Votes), request):
        assert total.pool_rows is not None
        places = np.searchsorted(fit.rows, total.pool_rows)
        places = places if total.answered is None else places[total.answered]
        fit.asked = np.r_[fit.asked, places]
        fit.learn(total, places)
        learning.add_round(total, _labels(total, study.outcome, not names_classes))
        if total.answered is None and (text := _abstention_warning(total, study.teachers)):
            learning.warnings += [] if text in learning.warnings else [text]
    if warm:
        learning.taught = warm.corrected(learning.pool, fit.student())
    elif learning.rounds:
        learning.taught = Taught.scored_on(learning.pool, fit.student())
    if learning.rounds and names_classes:
        learning.warnings += _one_label_warnings(pd.concat(learning.labels)["label"])


def _correction_fit(learning: Learning) -> CorrectionFit:
    """Teachers correct the graded student, or else one that knows only the base rates."""
    study, baseline = learning.study, learning.baseline
    if learning.taught:
        return Averaging(learning, learning.model, warm=True)
    assert baseline is not None
    if study.method.teachers == "plain":
        return Boosting(learning, baseline)
    linear = learning.pool.encoder.architecture(LINEAR, study.outcome)
    rows = np.pad(
        learning.task.kind.first_logits(baseline)[:, None], ((0, 0), (0, linear.features))
    )
    return Averaging(learning, Model.linear(linear, rows), warm=False)


def _optimizer(fit: Fit) -> Content:
    """Return how DP-SGD teachers move their weights. It has no bearing on the guarantee.

    Votes average the teachers' noise, so a network that starts from nothing may step further than
    a lone model would.
    """
    study = fit.study
    alone = private_optimizer(
        fit.teacher,
        patients=round(study.patients / study.teachers),
        epsilon=study.privacy.epsilon,
        delta=study.delta,
    )
    if fit.teacher.spec.linear and isinstance(fit, Averaging):
        changes = {
            "learning_rate": WHITENED_RATE * alone.learning_rate,
            "averaged": WHITENED_AVERAGED,
        }
    else:
        further = min(
            math.sqrt(1 if study.method.warm_rounds else study.teachers), MAX_LEARNING_RATE_SCALE
        )
        changes = {"learning_rate": further * alone.learning_rate}
    text = alone.model_copy(update=changes).model_dump_json()
    return {"optimizer": np.frombuffer(text.encode(), np.uint8)}


def _labels(total: NoisyTotal[Votes], outcome: Outcome, corrections: bool) -> pd.DataFrame:
    """The noisy argmax of class votes on `corrections` is no class, so `ClassLabels` fills that in."""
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
    if corrections and step.question == "class":
        columns["underrated"] = columns["label"]
    each = zip(answers, counts.T, strict=True)
    return pd.DataFrame(columns | {f"count_{name}": pd.array(own, "Int64") for name, own in each})


def _abstention_warning(total: NoisyTotal[Votes], teachers: int) -> str:
    """Return a warning if few teachers voted, even three standard errors of the noise higher."""
    voters = total.values.sum(axis=2)
    most = voters.mean() + 3 * math.sqrt(total.variance * total.step.answers / voters.size)
    if most >= FEW_VOTERS * teachers * total.coverage:
        return ""
    return (
        "In a round, nearly every teacher abstained. One does so if its patients are all of one "
        "class, or if its model fails, as it may on negative values or constant columns."
    )


def _one_label_warnings(labels: pd.Series) -> list[str]:
    shares = labels.value_counts(normalize=True)
    if shares.iloc[0] < ONE_CLASS:
        return []
    return [
        f"{shares.iloc[0]:.0%} of the released labels are {shares.index[0]!r}, so they say little. "
        "Either the other classes are rare, or the teachers have too few patients to find them. "
        "Leave out --recipe and --mechanism, so that teachers start from the base rates."
    ]
