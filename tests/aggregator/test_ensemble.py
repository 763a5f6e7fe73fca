"""The ensemble is good with default settings and no graded round, and its labels mean what they say."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import fedpate
from aggregator.results import manuscript
from tests import cohorts

TABLE, NEW = cohorts.patients(4000), cohorts.patients(3000, seed=7)


@pytest.fixture(autouse=True)
def own_models(monkeypatch):
    monkeypatch.setattr("learners.plugins._registered", {})


def simulate(table=TABLE, seed=0, **options):
    options = {"label": "died", "patient": "patient", "epsilon": 3.54, "hospitals": 4} | options
    return fedpate.simulate(table, pool=cohorts.pool(600), seed=seed, **options)


def auroc(run):
    return roc_auc_score(NEW.died, run.student.predict_proba(NEW)[:, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"votes": "class"},
        {"teacher_model": "tree", "votes": "class"},
        {"teachers": "dp-sgd", "warm_rounds": 0},
    ],
    ids=str,
)
def test_teachers_keep_most_of_the_lift_without_a_graded_round(options):
    fedpate.register_model("tree", lambda _: DecisionTreeClassifier(max_depth=3))
    runs = [simulate(seed=seed, **options) for seed in range(3)]  # One varies by 0.03 of the lift.
    run = runs[0]
    assert {step.kind for step in run.study.rounds} == {"votes"}
    assert run.study.student_model == "logistic"
    assert ("Gaussian noise" in run.report.methods) == ("teachers" in options)
    (imbalance,) = (each for each in manuscript.checklist(run.report) if each.number == "13")
    assert ("No class was resampled" in imbalance.answer) == ("teacher_model" not in options)
    assert np.mean(list(map(auroc, runs))) - 0.5 > 0.9 * (0.83 - 0.5)


def test_a_class_label_is_the_likeliest_class():
    run = simulate(votes="class")
    risks = run.student.predict_proba(cohorts.pool(600))[run.labels.pool_row.to_numpy(int), 1]
    np.testing.assert_array_equal(run.labels.label == "1", risks > 0.5)
    assert (run.labels.label == "1").mean() < TABLE.died.mean()
    assert (run.labels.underrated == "1").mean() > 0.3


def test_a_classifier_that_fails_on_the_study_is_reported():
    class Fragile(GaussianNB):
        def fit(self, rows, labels):
            if (rows < 0).any():
                raise ValueError("negative values")
            return super().fit(rows, labels)

    fedpate.register_model("fragile", lambda _: Fragile())
    with pytest.warns(UserWarning) as caught:
        simulate(teacher_model="fragile", rounds=2, epsilon=8)
    assert sum("nearly every teacher abstained" in str(each.message) for each in caught) == 1
