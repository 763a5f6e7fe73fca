"""A hospital answers planned releases, once each, under its noise and its masks."""

import sqlite3
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import GarbledSumError, tally
from protocols.study.request import Refusal, RefusedError, Request, digest
from protocols.transport.local_grid import LocalGrid
from protocols.transport.messages import request_message
from simulations.federation import approved_hospital
from teacher_node.app import client_app
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.responder import Responder
from tests.cohorts import Federation, altered, honest_requests, simulation

ROUND = 6  # after the prevalence, two histograms, the means and the hospitals' two own sums


@pytest.fixture(scope="module")
def prepared():
    return simulation(epsilon=12)


@pytest.fixture(scope="module")
def requests(prepared):
    return honest_requests(prepared)


def restarted(prepared, path):
    """The hospital as a new process would have it: the same ledger, and fresh entropy."""
    cohort = Cohort(prepared.data.hospitals["A"], prepared.study, Entropy.for_simulation(0))
    return Responder(
        prepared.study,
        cohort,
        handler=handle,
        key=prepared.key("A"),
        ledger=Ledger(path),
        entropy=Entropy.from_system(),
        device="cpu",
    )


def refusal(hospital, request):
    with pytest.raises(RefusedError) as refused:
        hospital.answer(request)
    return refused.value.refusal


def doubled(request):
    return altered(request, queries=2 * Request.from_bytes(request).content["queries"])


def test_the_sum_carries_the_planned_noise_from_every_hospital(prepared, requests):
    def noise(place):
        queries = Request.from_bytes(requests[place]).content["queries"]
        return federation.total(altered(requests[place], queries=0 * queries)).ravel()

    federation = Federation(prepared)
    first, second = noise(ROUND), noise(ROUND + 2)  # The screening lies between.
    # Any two of the three hospitals must make up the whole noise, of variance 2b².
    assert second.var() == pytest.approx(1.5 * 2 * prepared.study.rounds[1].scale ** 2, rel=0.1)
    assert abs(np.corrcoef(first, second[: len(first)])[0, 1]) < 0.07
    copies = second.reshape(prepared.study.rounds[1].copies, -1)
    assert copies.mean(axis=0).var() < 2 * second.var() / len(copies), "each copy has its own noise"


def test_a_single_reply_shows_nothing(prepared, requests):
    reply = np.frombuffer(Federation(prepared).hospitals["A"].answer(requests[ROUND]), "<i8")
    assert (np.abs(reply) > 2**40).mean() > 0.999


def test_asking_again_gets_the_same_bytes_even_after_a_restart(prepared, requests, tmp_path):
    first = approved_hospital(prepared, "A", Ledger(tmp_path / "ledger")).answer(requests[ROUND])
    hospital = restarted(prepared, tmp_path / "ledger")
    assert hospital.answer(requests[ROUND]) == first
    assert refusal(hospital, doubled(requests[ROUND])) == Refusal.SPENT


def test_the_request_is_on_disk_before_a_record_is_touched(
    prepared, requests, tmp_path, monkeypatch
):
    hospital = approved_hospital(prepared, "A", Ledger(tmp_path / "ledger"))

    def crash(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Cohort, "asked", crash)
    with pytest.raises(KeyboardInterrupt):
        hospital.answer(requests[ROUND])
    monkeypatch.undo()
    stored = sqlite3.connect(tmp_path / "ledger").execute("SELECT request, reply FROM releases")
    assert stored.fetchall() == [(digest(requests[ROUND]), None)]
    hospital = restarted(prepared, tmp_path / "ledger")
    assert refusal(hospital, doubled(requests[ROUND])) == Refusal.SPENT
    assert hospital.answer(requests[ROUND])


def test_different_requests_sum_to_garbage_and_stay_spent(prepared, requests):
    first, *others = Federation(prepared).hospitals.values()
    replies = [
        first.answer(doubled(requests[ROUND])),
        *(each.answer(requests[ROUND]) for each in others),
    ]
    with pytest.raises(GarbledSumError):
        tally(replies, prepared.study.plan[ROUND].size)
    assert refusal(first, requests[ROUND]) == Refusal.SPENT


def test_requests_outside_the_plan_are_refused_and_spend_nothing(prepared, requests):
    federation, request = Federation(prepared), Request.from_bytes(requests[ROUND])
    queries = request.content["queries"]
    for bad, reason in [
        (replace(request, study=bytes(32)).to_bytes(), Refusal.UNKNOWN_STUDY),
        (replace(request, release=len(requests)).to_bytes(), Refusal.NOT_PLANNED),
        (replace(request, release=-1).to_bytes(), Refusal.NOT_PLANNED),
        (altered(requests[ROUND], queries=np.tile(queries, (1, 9))), Refusal.MALFORMED),
        (altered(requests[ROUND], queries=queries * np.nan), Refusal.MALFORMED),
        (replace(request, content={}).to_bytes(), Refusal.MALFORMED),
        (replace(request, release=len(requests) - 1).to_bytes(), Refusal.MALFORMED),
        (requests[ROUND][:-5], Refusal.MALFORMED),
    ]:
        assert refusal(federation.hospitals["A"], bad) == reason
    assert federation.ledgers["A"].releases(prepared.study.id) == []


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.data())
def test_a_damaged_request_is_answered_or_refused_and_never_crashes(prepared, requests, data):
    damaged = bytearray(data.draw(st.sampled_from(requests)))
    for _ in range(data.draw(st.integers(1, 4))):
        damaged[data.draw(st.integers(0, min(len(damaged) - 1, 900)))] = data.draw(
            st.integers(0, 255)
        )
    try:
        reply = approved_hospital(prepared, "A", Ledger()).answer(bytes(damaged))
    except RefusedError as error:
        assert error.refusal != Refusal.FAILED
    else:
        assert len(reply) == 8 * (
            prepared.study.plan[Request.from_bytes(bytes(damaged)).release].size + 2
        )


def test_a_study_that_was_not_approved_gets_no_reply(prepared, requests):
    assert refusal(restarted(prepared, None), requests[0]) == Refusal.UNKNOWN_STUDY


def test_dp_sgd_teachers_are_stored_before_they_vote_and_trained_once():
    prepared = simulation(teachers="dp-sgd", rounds=1, warm_rounds=0)
    _, training, votes, *_ = honest_requests(prepared)
    federation = Federation(prepared)
    hospital, ledger = federation.hospitals["A"], federation.ledgers["A"]
    assert refusal(hospital, votes) == Refusal.OUT_OF_ORDER
    assert len(hospital.answer(training)) == 16, "only the check words leave"
    assert ledger.teachers(prepared.study.id, 1)
    assert refusal(hospital, altered(training, extra=np.ones(1))) == Refusal.SPENT
    assert hospital.answer(votes)


@pytest.mark.parametrize(
    "settings",
    [
        '"learning_rate": 1e6',
        '"learning_rate": 0.01, "algorithm": "sgd"',
        '"learning_rate": 0.01, "weight_decay": 1e9',
    ],
)
def test_an_optimiser_that_could_run_away_is_refused(settings):
    prepared = simulation(teachers="dp-sgd", rounds=1)
    place = next(at for at, step in enumerate(prepared.study.plan) if step.trains_teachers)
    text = np.frombuffer(f"{{{settings}}}".encode(), np.uint8)
    request = altered(honest_requests(prepared)[place], optimizer=text)
    assert refusal(Federation(prepared).hospitals["A"], request) == Refusal.MALFORMED


def test_an_exceptions_text_never_leaves_or_reaches_the_log(caplog):
    def fail(_):
        raise ValueError("patient " + "MARKER")

    grid = LocalGrid({"A": client_app(fail)})
    (reply,) = grid.send_and_receive([request_message(b"", grid.get_node_ids()[0])])
    assert reply.error.code == Refusal.FAILED
    assert "MARKER" not in repr(reply) + caplog.text
