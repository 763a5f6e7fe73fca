"""A comparison's shortcut gives the releases that the hospitals' own replies would add up to."""

import numpy as np
import pytest
from safetensors.numpy import load

from aggregator.results.run import student_of
from learners.model import Model
from protocols.observer import Observer
from protocols.study import steps
from protocols.study.methods import ensemble
from protocols.study.request import Request, section
from protocols.study.totals import Payload
from simulations.comparison.direct import DirectSums, direct_learning
from simulations.comparison.trial import Trial
from simulations.federation import federate
from tests.cohorts import honest_requests, patients, simulation


@pytest.mark.parametrize(
    ("options", "error"), [({}, 0), ({"recipe": "textbook", "rounds": 1}, 1e-4)]
)
def test_without_noise_the_student_is_the_federations(monkeypatch, options, error):
    """The hospitals differ in size and share ids, and one has rows without a label."""
    tables = {name: patients(150 * at, seed=at, visits=3) for at, name in enumerate("ABC", 1)}
    tables["B"]["died"] = tables["B"].died.mask(tables["B"].patient.duplicated())
    prepared = simulation(tables, **options)
    for module in (steps, ensemble):
        monkeypatch.setattr(module, "noise_share", lambda _, size, *__: np.zeros(size, np.int64))
    trial = Trial.of(prepared)
    assert trial.study.hospitals == prepared.study.hospitals
    direct, federated = (
        student_of(direct_learning(trial, prepared.study)),
        federate(prepared, Observer()).student,
    )
    for name, weights in federated.weights.items():
        np.testing.assert_allclose(direct.weights[name], weights, rtol=0, atol=error)
    risks = [each.predict_proba(patients(50, seed=9)) for each in (direct, federated)]
    np.testing.assert_allclose(*risks, rtol=0, atol=error)


def first_payload(prepared):
    return Payload(Request.from_bytes(honest_requests(prepared)[0]).content)


@pytest.mark.parametrize(("trusted", "whole_noises"), [(False, 3 / 2), (True, 1)])
def test_a_sum_carries_every_hospitals_share_of_the_noise(monkeypatch, trusted, whole_noises):
    """Any two of the three hospitals' shares make up the noise that is accounted."""
    trial = Trial.of(prepared := simulation(recipe="textbook", rounds=1, queries_per_round=400))
    (step,), payload = trial.study.plan, first_payload(prepared)
    monkeypatch.setattr(DirectSums, "exact_sums", lambda *_: np.zeros((1, *step.shape), int))
    totals = [
        DirectSums(own, own.study, trusted=trusted).obtain(0, lambda: payload)
        for own in (
            Trial(trial.settings, trial.data, trial.entropy.child(at), trial.study.encoding)
            for at in range(8)
        )
    ]
    expected = whole_noises * 2 * step.scale**2
    assert np.var([total.values for total in totals]) == pytest.approx(expected, rel=0.1)
    assert totals[0].variance == pytest.approx(expected, rel=0.01)


def test_dp_sgd_teachers_each_learn_their_own_hospital():
    tables = {name: patients(900, seed=at, first_id=1000 * at) for at, name in enumerate("ABC")}
    tables["B"]["died"] = 1 - tables["B"].died
    prepared = simulation(tables, teachers="dp-sgd", recipe="textbook", rounds=1, epsilon=3)
    trial = Trial.of(prepared)
    sums = DirectSums(trial, trial.study)
    sums.obtain(0, lambda: first_payload(prepared))
    for name, flipped in zip("ABC", (False, True, False), strict=True):
        teacher = Model(trial.architecture, section(load(sums.trained[name]), "0"))
        scores = teacher.scores_of(trial.train.inputs)[:, 0]
        assert (np.corrcoef(scores, trial.train.records.table.age)[0, 1] * (-1) ** flipped) > 0.3
