"""What only a very large study does: sampled rounds, and a process for each core."""

import multiprocessing
import os
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from aggregator.pool import Pool
from aggregator.rounds import run_rounds
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations import federation
from simulations.preparing import prepare
from simulations.trusted.running import TrustedSums, run_trusted
from teacher_node.kernel.responder import Responder
from tests import cohorts
from tests.cohorts import Federation, honest_requests, simulation, with_table
from tests.teacher_node.test_one_patient import assert_charged

CUDA = Settings().with_options(device="cuda").running
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def test_a_leak_is_found_among_the_few_labelled_rows_of_a_large_table(monkeypatch):
    monkeypatch.setattr("simulations.preparing.MAX_ROWS_EXAMINED", 600)
    table = cohorts.patients(12_000)
    table = table.assign(autopsy=table.died, died=table.died.where(table.index < 600))
    settings = Settings().with_options(label="died", patient="patient", seed=0)
    with pytest.raises(InputError, match="'autopsy' gives the outcome away"):
        prepare(settings, Observer(), records=table)


@pytest.fixture
def sampled(retune):
    retune(least_sampled=0, patients_for_a_weight=8)
    tables = {n: cohorts.patients(6000, seed=at, first_id=10**4 * at) for at, n in enumerate("ABC")}
    return simulation(tables, rounds=None, epsilon=30)


def test_growing_samples_end_with_everyone_and_lose_nothing(sampled, retune):
    shares = [step.sample for step in sampled.study.rounds]
    assert shares == sorted(shares) and shares[0] < 0.15 and shares[-1] == 1
    retune(least_sampled=10**9)
    tables = {name: each.table for name, each in sampled.data.hospitals.items()}
    runs = [
        Federation(each).run() for each in (sampled, simulation(tables, rounds=None, epsilon=30))
    ]
    new = cohorts.patients(20_000, seed=7)
    risks = [run.student.predict_proba(new)[:, 1] for run in runs]
    assert abs(roc_auc_score(new.died, risks[0]) - roc_auc_score(new.died, risks[1])) < 0.002
    assert (
        abs(risks[0].mean() - risks[1].mean()) < 0.007
    )  # three errors of the calibration's sample
    ours, whole = (np.log(run.effects[["estimate", "lower", "upper"]].dropna()) for run in runs)
    assert (abs(ours.estimate - whole.estimate) < (whole.upper - whole.lower) / 2).all()
    assert (ours.upper - ours.lower > 0.9 * (whole.upper - whole.lower)).all()


def test_a_trusted_aggregator_scales_sampled_sums_up(sampled):
    tables = {name: hospital.table for name, hospital in sampled.data.hospitals.items()}
    trusted = simulation(tables, rounds=None, epsilon=30, mechanism="gnmax", votes="graded")
    study = trusted.study
    assert min(step.sample for step in study.rounds) < max(step.sample for step in study.rounds)
    run = run_trusted(trusted, Observer())
    new = cohorts.patients(20_000, seed=7)
    risks, secure = (r.student.predict_proba(new)[:, 1] for r in (run, Federation(sampled).run()))
    assert np.abs(risks - secure).mean() < 0.01 and not run.notices
    releases = TrustedSums(trusted, Observer())
    learning = run_rounds(study, Pool.open(study, trusted.data.pool), releases)
    assert [total.coverage for total in learning.rounds] == [s.sample for s in study.rounds]


def test_a_patient_is_sampled_by_their_own_id_and_moves_no_more_than_is_charged(sampled):
    requests, table = honest_requests(sampled), sampled.data.hospitals["A"].table[:400]
    plan, samples = sampled.study.plan, set()

    def totals(rows):
        federation = Federation(with_table(sampled, "A", rows))
        return [
            federation.total(each)
            for each, step in zip(requests, plan, strict=True)
            if step.is_round
        ]

    whole = totals(table)
    for row in range(4):
        moves = [a - b for a, b in zip(whole, totals(table.drop(index=row)), strict=True)]
        for step, moved in zip(sampled.study.rounds, moves, strict=True):
            assert_charged(step.release, moved)
        voted = [bool(moved.any()) for moved in moves]
        assert voted == sorted(voted) and voted[-1], "once asked, a patient stays in the sample"
        samples.add(sum(voted))
    assert min(samples) < len(moves)


@pytest.fixture
def forking(monkeypatch):
    monkeypatch.setattr(federation, "LEAST_ROWS_TO_FORK", 0)
    monkeypatch.setattr(federation, "blas_threads", lambda: 2)
    others = set(multiprocessing.active_children())  # Such as joblib's workers, which linger.
    yield simulation()
    assert set(multiprocessing.active_children()) <= others


@forks
def test_forked_hospitals_release_what_they_do_in_one_process(forking):
    assert sorted(map(len, federation._side_by_side(forking))) == [1, 2]
    on_gpu = replace(forking, study=forking.study.model_copy(update={"running": CUDA}))
    assert not federation._side_by_side(on_gpu), "CUDA does not survive a fork"
    forked = federation.federate(forking, Observer())
    pd.testing.assert_frame_equal(forked.labels, Federation(forking).run().labels)


@forks
@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: os._exit(1), InputError)],
)
def test_a_forked_hospitals_failure_ends_the_study_with_its_cause(
    forking, monkeypatch, fault, error
):
    monkeypatch.setattr(Responder, "answer", fault)
    with pytest.raises(error):
        federation.federate(forking, Observer())
