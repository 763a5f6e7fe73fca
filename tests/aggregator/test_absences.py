"""A study goes on with the hospitals that are there."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from aggregator.app import aggregate
from aggregator.journal import Journal
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.privacy.secure_sum import WORD, GarbledSumError, tally
from protocols.study.request import Refusal, RefusedError, Request
from protocols.transport.local_grid import LocalGrid
from teacher_node.app import client_app
from tests import cohorts
from tests.cohorts import Federation, altered, first_round, simulation

TEST = cohorts.patients(6000, seed=50)


def consortium(names, count=300, **options):
    tables = {
        name: cohorts.patients(count, seed=at, first_id=10_000 * at)
        for at, name in enumerate(names)
    }
    return simulation(tables, **options)


def run_with(prepared, away_from):
    """Over a Flower Grid. At each release in `away_from`, the first reply changes who is away."""
    federation = Federation(prepared)

    def app(hospital):
        def answer(request):
            grid.away = set(away_from.get(Request.from_bytes(request).release, grid.away))
            return hospital.answer(request)

        return client_app(answer)

    grid = LocalGrid({name: app(each) for name, each in federation.hospitals.items()})
    grid.away = set(away_from.get(-1, ()))
    study, pool = prepared.study, prepared.data.pool
    return aggregate(
        study, pool, grid, journal=Journal(study), observer=Observer(), simulated=True, patience=0
    )


def auroc(run):
    return roc_auc_score(TEST["died"], run.student.predict_proba(TEST)[:, 1])


def attendance(run):
    return [None if each.lost else "".join(each.hospitals) for each in run.privacy.participation]


def test_ten_hospitals_finish_though_three_leave_at_different_moments():
    prepared = consortium("ABCDEFGHIJ", rounds=None)
    first = next(at for at, step in enumerate(prepared.study.plan) if step.is_round)
    whole = run_with(prepared, {})
    run = run_with(prepared, {first + 1: "J", first + 4: "IJ", first + 6: "HIJ"})
    nine, eight, seven = "ABCDEFGHI", "ABCDEFGH", "ABCDEFG"
    assert attendance(run)[first:][:8] == [nine + "J", None, nine, nine, None, eight, None, seven]
    assert auroc(run) > auroc(whole) - 0.01
    assert run.privacy.epsilon == whole.privacy.epsilon <= 3
    assert (
        f"J took part in {first + 1} of the {len(prepared.study.plan) - 3} releases." in run.notices
    )
    assert "<td>A, B, C, D, E, F, G</td>" in run.report.html()


def test_a_hospital_that_comes_back_rejoins():
    assert attendance(run_with(consortium("ABCD"), {1: "D", 3: ""}))[:5] == [
        *("ABCD", None, "ABC", "ABC", "ABCD")
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"queries": "synthetic"}, {"votes": "rank", "warm_rounds": 0}, {"teachers": "dp-sgd"}],
    ids=str,
)
def test_any_one_release_may_be_lost(options):
    prepared = consortium("ABCD", count=100, validation=0.1, **options)
    for place, step in enumerate(prepared.study.plan):
        run = run_with(prepared, {place: "D"})
        assert attendance(run)[place] == (
            "ABC" if step.trains_teachers or step.stands_alone else None
        )
        assert np.isfinite(run.student.predict_proba(TEST[:20])).all()


def test_a_latecomer_trains_its_private_teachers_before_it_votes():
    run = run_with(consortium("ABCD", teachers="dp-sgd", warm_rounds=0), {-1: "D", 2: ""})
    assert attendance(run)[:4] == ["ABC", "ABCD", "ABC", "ABCD"]


@pytest.mark.parametrize(
    ("roster", "options", "quorum"),
    [
        *((2, {}, 2), (3, {}, 3), (4, {}, 3), (10, {}, 7)),
        *((5, {"colluding_sites": 3}, 5), (5, {"min_hospitals": 2}, 2)),
    ],
)
def test_the_quorum(roster, options, quorum):
    assert consortium("ABCDEFGHIJ"[:roster], count=50, **options).study.quorum == quorum


def test_a_quorum_beyond_the_roster_is_refused():
    with pytest.raises(InputError, match="roster has only 3"):
        simulation(min_hospitals=4)


@pytest.fixture(scope="module")
def five():
    prepared = consortium("ABCDE", epsilon=12, min_hospitals=3)
    request = first_round(prepared)
    silent = altered(request, queries=0 * Request.from_bytes(request).content["queries"])
    return prepared, lambda *absent: replace(Request.from_bytes(silent), absent=absent).to_bytes()


def test_fewer_hospitals_each_add_more_noise(five):
    prepared, naming = five
    step = prepared.study.rounds[0]
    noise = tally(Federation(prepared).ask(naming(3, 4), "ABC"), step.size)
    # Any two of these three must make up the whole noise, of variance 2b². Of five, it is any four.
    assert noise.var() == pytest.approx(1.5 * 2 * step.scale**2, rel=0.1)


def test_too_few_hospitals_are_refused_however_they_are_listed(five):
    prepared, naming = five
    hospital = Federation(prepared).hospitals["A"]
    for absent in [(2, 3, 4), (4, 3, 3, 2, 99, -1), (0,)]:
        with pytest.raises(RefusedError) as refused:
            hospital.answer(naming(*absent))
        assert refused.value.refusal == Refusal.WRONG_HOSPITALS


def test_a_coordinator_that_tells_different_rosters_learns_nothing(five):
    """A sum with E and a sum without it would differ by E's own."""
    prepared, naming = five
    federation, size = Federation(prepared), prepared.study.rounds[0].size
    replies = federation.ask(naming(4), "AB") + federation.ask(naming(), "CDE")
    with pytest.raises(GarbledSumError):
        tally(replies, size)
    words = np.stack([np.frombuffer(reply, WORD) for reply in replies]).astype(np.int64)
    signs = np.stack(np.meshgrid(*[[-1, 0, 1]] * 5), -1).reshape(-1, 5)
    combinations = signs[signs.any(axis=1)] @ words
    assert (np.abs(combinations) > 2**56).mean(axis=1).min() > 0.98, "all are uniform"
    with pytest.raises(RefusedError, match="different request"):
        federation.ask(naming(), "AB")
