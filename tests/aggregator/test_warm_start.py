"""The ensemble's teachers may start from a student that graded rounds made."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from aggregator.methods.ensemble_fits import Averaging
from aggregator.pool import Pool
from learners.model import Model
from protocols.errors import InputError
from protocols.study.request import Request
from protocols.study.totals import NoisyTotal
from tests import cohorts
from tests.cohorts import Federation, simulation


@pytest.mark.parametrize(
    "options",
    [{"teachers": "dp-sgd"}, {"votes": "rank"}, {"teacher_model": "mlp", "votes": "rank"}],
)
def test_teachers_start_from_a_graded_student_within_the_same_epsilon(options):
    run = Federation(simulation(**options, rounds=1, epsilon=3)).run()
    assert [step.kind for step in run.study.rounds] == ["graded votes"] * 6 + ["votes"]
    assert 2.9 < run.privacy.epsilon <= 3 and "had a warm start" in run.report.html()
    test = cohorts.patients(2000, seed=7)
    assert roc_auc_score(test.died, run.student.predict_proba(test)[:, 1]) > 0.78


def test_the_plain_recipe_stays_available():
    run = Federation(simulation(teachers="dp-sgd", warm_rounds=0, rounds=1)).run()
    assert set(run.labels.question) == {"rank"} and "no warm start" in run.report.html()
    for options in ({"votes": "class"}, {"recipe": "textbook"}, {"votes": "rank", "delta": 0}):
        assert simulation(teacher_model="mlp", rounds=1, **options).study.method.warm_rounds == 0
        with pytest.raises(InputError, match="A warm start needs"):
            simulation(warm_rounds=2, rounds=1, **options)


@pytest.mark.parametrize(("shared", "own", "kept"), [(0.4, 0.1, 0.4), (0, 0.4, 0)])
def test_the_student_takes_what_its_teachers_agree_on(shared, own, kept):
    """Teachers move along feature 0 together, and along the others each in its own way."""
    prepared = simulation(votes="rank", warm_rounds=1, rounds=1, unlabeled=cohorts.pool(3000))
    study, pool = prepared.study, Pool.open(prepared.study, prepared.data.pool)
    rng, features = np.random.default_rng(0), pool.inputs("logistic")
    linear = pool.encoder.architecture("logistic", study.outcome)
    base = Model.linear(linear, np.zeros((1, 1 + linear.features)))
    fit = Averaging(SimpleNamespace(study=study, pool=pool, generator=rng), base, warm=True)
    step = study.rounds[-1].model_copy(update={"queries": 3000})
    rows, asked = fit.request(step)
    moves = own * rng.standard_normal((study.teachers, linear.features)) / 3
    moves[:, 0] += shared
    higher = (moves @ features[rows].T > asked.reference[:, 0]).sum(axis=0)
    counts = np.stack([study.teachers - higher, higher], axis=1)[:, None].astype(float)
    fit.asked = rows
    fit.learn(NoisyTotal(step, Request(b"", 0, asked.content()), counts, 0, rows), rows)
    found = fit.student().scores(features)[:, 0]
    assert np.std(found - kept * features[:, 0]) < 0.04
