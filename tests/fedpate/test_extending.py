"""A new kind of outcome and a new method, defined here and nowhere else, run a whole study."""

from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import pytest
from scipy import special

import fedpate
from aggregator.methods.method import METHODS, Method, Trainer
from learners.model import Model
from learners.teachers.graded import clipped_sum
from protocols.records import cells
from protocols.records.outcome import Outcome
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import ClippedStep
from protocols.study.study_file import read_study
from protocols.study.totals import Payload
from student.quality.quality import Estimate, Quality
from student.tasks import Task, task_of
from teacher_node.work import Result, prepare
from tests.cohorts import simulation


class Fraction(Task):
    """A label from 0 to 1, such as the share of doses taken."""

    name = "fraction"
    cells = 2

    @classmethod
    def declare(cls, settings, pool):
        return Outcome(classes=("taken",), task=cls.name) if settings.label == "taken" else None

    @classmethod
    def takes_numbers(cls, settings):
        return settings.label == "taken"

    def read(self, records, label):
        values = cells.numbers(records.column(label))
        return ~np.isnan(values), values.clip(0, 1)[:, None]

    def events(self, targets):
        return targets > 0.5

    def counts(self, targets):
        return np.stack([1 - targets, targets], axis=2)

    def rows(self, counts):
        return float(counts.sum())

    def first_logits(self, baseline):
        return np.log(baseline[:, 1] / baseline[:, 0])

    def residuals(self, logits, targets, baseline):
        return targets - special.expit(logits)

    def curvature(self, logits, baseline):
        return special.expit(logits) * special.expit(-logits)

    def sample(self, logits, baseline, generator):
        return 1.0 * (generator.logistic(size=logits.shape) < logits)

    def outputs(self, scores, calibration):
        return {"fraction": special.expit(scores[0])}

    def evaluate(self, targets, scores, calibration, patients):
        errors = np.abs(targets - special.expit(scores))[:, 0]
        mean = Estimate.of(errors.mean(), (errors - errors.mean()) / len(errors), patients)
        return [Quality(head="taken", rows=len(errors), measures={"mean error": mean})]


class Signs(ClippedStep):
    kind: Literal["signs"] = "signs"
    is_round: ClassVar[bool] = True
    size_of_model: int

    @property
    def shape(self):
        return 1, self.size_of_model

    @property
    def description(self):
        return "residuals times the signs of the features"


@prepare.register
def signs(step: Signs, request, context):
    weights, cohort = request.floats("weights", step.size_of_model), context.cohort

    def factors(rows):
        design = np.column_stack([np.ones(len(rows)), cohort.inputs()[rows]])
        logits = (design @ weights)[:, None]
        residuals = task_of(context.study.outcome).residuals(logits, cohort.truth[rows], None)
        return residuals, np.sign(design)

    rows = np.flatnonzero(~cohort.held_out)
    return lambda: Result(clipped_sum(factors, rows, cohort.patient[rows], step.shape))


class SignTrainer(Trainer):
    def __init__(self, start):
        self.start = start
        self.architecture = start.pool.encoder.architecture("logistic", start.study.outcome)
        self.weights = np.zeros(self.architecture.features + 1)

    def request(self, step, place):
        return Payload({"weights": self.weights.astype(np.float32)})

    def update(self, total):
        self.weights = self.weights + 3 * total.values[0] / self.start.rows

    def student(self):
        return Model.linear(self.architecture, self.weights[None])

    def labels(self, total):
        return pd.DataFrame({"question": "signs", "label": np.sign(total.values[0]).astype(int)})


class SignVoting(Method):
    votes = ("signs",)
    steps = (Signs,)

    def resolve(self, facts):
        return facts.settings.method.model_copy(update={"rounds": 20})

    def own_steps(self, facts):
        return [(Signs(size_of_model=facts.teacher.features + 1), 1 / 20)] * 20

    def trainer(self, start):
        return SignTrainer(start)


def doses(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3)).round(2)
    expected = special.expit(0.8 * x[:, 0] - 0.4 * x[:, 1] + 0.5)
    return pd.DataFrame(x).add_prefix("x").assign(taken=rng.binomial(6, expected) / 6), expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("votes", ["signs", "graded"])
def test_a_new_task_runs_with_a_new_method_and_with_the_default(votes, tmp_path):
    run = fedpate.simulate(
        doses(6000, 0)[0], label="taken", votes=votes, seed=0, out=tmp_path / "r"
    )
    table, expected = doses(1000, 1)
    found = fedpate.load_student(tmp_path / "r").predictions(table)["fraction"]
    assert np.abs(found - expected).mean() < 0.03
    assert set(run.labels.question) == {votes} and 2.99 < run.privacy.epsilon <= 3
    assert read_study(tmp_path / "r/study.toml").plan == run.study.plan
    assert "mean error" in (tmp_path / "r/report.html").read_text()


def test_an_unknown_step_is_an_error_for_everyone(tmp_path):
    class Unanswered(ClippedStep):
        kind: Literal["unanswered"] = "unanswered"

    with pytest.raises(RefusedError) as refused:
        prepare(Unanswered(), Request(b"", 0), None)
    assert refused.value.refusal == Refusal.NOT_PLANNED
    study = simulation().study
    with pytest.raises(ValueError, match="no step of kind 'invented'"):
        type(study)(**dict(study) | {"plan": [{"kind": "invented"}]})
    with pytest.raises(fedpate.InputError, match="--votes must be auto or one of"):
        simulation(votes="invented")
    assert SignVoting in map(type, METHODS)
