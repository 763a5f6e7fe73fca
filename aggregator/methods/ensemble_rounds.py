"""The ensemble at the aggregator: have any DP-SGD teachers trained, and poll the teachers."""

import math

import numpy as np
import pandas as pd

from aggregator.learning import Learning, Taught
from aggregator.methods.ensemble_boosting import Boosting
from aggregator.methods.ensemble_fits import Averaging, Labelling, clustered
from aggregator.methods.ensemble_pool import CorrectionFit, Fit
from aggregator.methods.stage import Released
from learners.model import Model
from learners.settings import private_optimizer
from learners.specs import LINEAR
from protocols.records.outcome import Outcome
from protocols.study.methods.ensemble import FINDING, RANKS, Training, Votes
from protocols.study.request import Content
from protocols.study.totals import NoisyTotal, Payload

ONE_CLASS = 0.98
MAX_LEARNING_RATE_SCALE = 4


def poll_ensemble(learning: Learning, released: Released) -> None:
    """Teach a student from the teachers' votes, or correct the one that `learning` has."""
    study, warm, fit = learning.study, learning.taught, _fit(learning)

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
        learning.add_round(total, _labels(total, study.outcome, isinstance(fit, CorrectionFit)))
    if warm:
        learning.taught = warm.corrected(learning.pool, fit.student())
    elif learning.rounds:
        learning.taught = Taught.scored_on(learning.pool, fit.student())
    if learning.rounds and isinstance(fit, Labelling):
        learning.warnings += _one_label_warnings(pd.concat(learning.labels)["label"])


def _fit(learning: Learning) -> Fit:
    """Teachers correct a linear student wherever there is one, if only of the base rates."""
    study, baseline = learning.study, learning.baseline
    if learning.taught:
        return Averaging(learning, learning.model, warm=True)
    if baseline is None or clustered(study):
        return Labelling(learning)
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
    whitened = fit.teacher.spec.linear and isinstance(fit, Averaging)
    averaged = 1 if whitened or study.method.warm_rounds else study.teachers
    rate = alone.learning_rate * min(math.sqrt(averaged), MAX_LEARNING_RATE_SCALE)
    text = alone.model_copy(update={"learning_rate": rate}).model_dump_json()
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


def _one_label_warnings(labels: pd.Series) -> list[str]:
    shares = labels.value_counts(normalize=True)
    if shares.iloc[0] < ONE_CLASS:
        return []
    return [
        f"{shares.iloc[0]:.0%} of the released labels are {shares.index[0]!r}, so they say little. "
        "Either the other classes are rare, or the teachers have too few patients to find them. "
        "Leave out --recipe and --mechanism, so that teachers start from the base rates."
    ]
