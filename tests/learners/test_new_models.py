"""A plug-in may know nothing beforehand, and pass nothing from one teacher to the next."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from sklearn.svm import LinearSVC
from torch import nn

import fedpate
from learners.architecture import Architecture
from learners.plugins import register_model
from learners.settings import OptimizerSettings, PlainTraining
from learners.teachers.polling import poll_teachers
from learners.training import check_model
from protocols.errors import InputError
from tests import cohorts

CPU = torch.device("cpu")
ROWS, LABELS = np.random.default_rng(0).random((40, 12)), np.arange(40) % 2
KEPT = []


def fitted(model=None):
    return (LogisticRegression() if model is None else model).fit(ROWS, LABELS)


def behind(step):
    return make_pipeline(step, LogisticRegression())


def closing_over(scaler):
    return behind(FunctionTransformer(lambda rows: scaler.transform(rows)))


class Deaf(ClassifierMixin, BaseEstimator):
    def fit(self, rows, labels):
        self.classes_ = np.arange(2)
        return self

    def predict(self, rows):
        return (rows[:, 0] > 0.5).astype(int)


class Hoarding(LogisticRegression):
    """Learns from every teacher's rows so far."""

    def fit(self, rows, labels, sample_weight=None):
        KEPT.append((rows, labels))
        return super().fit(*map(np.concatenate, zip(*KEPT, strict=True)))


class Remembering(nn.Linear):
    """Adds the mean of all the rows that it has trained on."""

    seen = 0

    def forward(self, rows):
        if self.training:
            self.seen = self.seen + rows.detach().mean(0) / 4
        return super().forward(rows + self.seen)


def check(factory, private=False, **shape):
    register_model("own", lambda architecture: factory())
    model = Architecture(name="own", input_shape=(12,), **{"outputs": 2} | shape)
    check_model(model, private=private, device=CPU)


@pytest.mark.parametrize(
    "factory",
    [
        fitted,
        lambda: fitted(RandomForestClassifier(2, warm_start=True)),
        lambda: FrozenEstimator(fitted()),
        lambda: CalibratedClassifierCV(FrozenEstimator(fitted())),
        lambda: StackingClassifier([("old", fitted())], cv="prefit"),
        lambda: VotingClassifier([("new", LinearSVC()), ("old", FrozenEstimator(fitted()))]),
        lambda: behind(FrozenEstimator(fitted(StandardScaler()))),
        lambda: behind(FunctionTransformer(fitted(StandardScaler()).transform)),
        lambda: behind(
            FunctionTransformer(partial(StandardScaler.transform, fitted(StandardScaler())))
        ),
        lambda: closing_over(fitted(StandardScaler())),
        lambda: GridSearchCV(behind("passthrough"), {"passthrough": [fitted(StandardScaler())]}),
    ],
)
def test_a_fitted_part_is_found_at_any_depth(task, factory):
    with pytest.raises(InputError, match="already fitted"):
        check(factory)


@pytest.mark.parametrize("factory", [Deaf, partial(DummyClassifier, strategy="uniform")])
def test_a_fit_that_ignores_its_rows_is_refused(task, factory):
    with pytest.raises(InputError, match="whatever made-up labels"):
        check(factory)


@pytest.mark.parametrize("shared", [LogisticRegression(), nn.Linear(12, 2)])
def test_a_factory_must_build_a_new_model(task, shared):
    with pytest.raises(InputError, match="same object"):
        check(lambda: shared)


@pytest.mark.parametrize("private", [False, True])
def test_a_layer_that_teachers_share_is_refused(task, private):
    shared = nn.Linear(12, 2)
    with pytest.raises(InputError, match="passes from one teacher to the next"):
        check(lambda: nn.Sequential(shared), private)


def test_an_estimator_that_keeps_rows_outside_itself_is_refused(task):
    with pytest.raises(InputError, match="passes from one teacher to the next"):
        check(Hoarding)


def test_what_a_module_keeps_in_its_attributes_reaches_no_other_teacher(task):
    register_model("remembering", lambda model: Remembering(model.features, model.outputs))
    model, examples = task("remembering", teacher=np.arange(24) // 12)
    training = PlainTraining(
        steps=2, batch_size=12, optimizer=OptimizerSettings(learning_rate=0.01)
    )

    def second_teacher():
        _, second = poll_teachers(model, examples, training, ROWS, teachers=2, device=CPU)
        return second.logits

    before = second_teacher()
    examples.inputs[0] += 1
    assert before.shape == (1, 40, 3)
    np.testing.assert_array_equal(before, second_teacher())


@pytest.mark.parametrize(
    "shape", [{}, {"outputs": 30}, {"multi_label": True}, {"outputs": 1, "multi_label": True}]
)
def test_honest_estimators_pass(task, shape):
    for factory in (
        partial(LogisticRegression, warm_start=True),
        partial(RandomForestClassifier, 3),
        partial(HistGradientBoostingClassifier, max_iter=2),
        LinearSVC,
        lambda: CalibratedClassifierCV(LogisticRegression()),
        lambda: make_pipeline(Normalizer(), FunctionTransformer(np.log1p), LogisticRegression()),
    ):
        check(factory, **shape)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("name", ["dropout", "mixing", "recurrent"])
def test_honest_modules_pass(task, name, private):
    check_model(task(name)[0], private=private, device=CPU)


def test_a_study_refuses_a_teacher_that_was_fitted_beforehand(task):
    def frozen(model):
        rows = np.random.default_rng(0).random((40, model.features))
        return FrozenEstimator(LogisticRegression().fit(rows, LABELS))

    register_model("frozen", frozen)
    options = {"teacher_model": "frozen", "student_model": "logistic", "votes": "class"}
    with pytest.raises(InputError, match="already fitted"):
        fedpate.simulate(cohorts.patients(600), label="died", patient="patient", seed=0, **options)
