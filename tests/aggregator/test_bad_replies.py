"""A bad reply costs one release, and a hospital that is found faulty is left out."""

from dataclasses import replace

import numpy as np
import pytest

from aggregator.journal import Journal
from aggregator.pool import Pool
from aggregator.releases import MAX_BAD_SUMS, SIZE_SLACK, SecureSums
from aggregator.rounds import run_rounds
from benchmarks import faults
from protocols.errors import InputError
from protocols.privacy.secure_sum import tally
from protocols.study.request import Request
from protocols.study.totals import Payload
from tests.aggregator.test_absences import attendance, auroc, consortium
from tests.cohorts import Federation, honest_requests, patients, simulation


def random_bytes(reply):
    return np.random.default_rng(0).bytes(len(reply))


def flipped_bit(reply):
    return bytes([reply[0] ^ 1]) + reply[1:]


def truncated(reply):
    return reply[:-8]


class Faulty(Federation):
    """D's replies are spoilt at these places in the plan."""

    def __init__(self, prepared, spoil, places):
        super().__init__(prepared)
        self.spoil, self.places = spoil, places

    def ask(self, request, names, what=""):
        replies = super().ask(request, names, what)
        if replies and "D" in names and Request.from_bytes(request).release in self.places:
            replies[names.index("D")] = self.spoil(replies[names.index("D")])
        return replies


@pytest.fixture(scope="module")
def four():
    return consortium("ABCD", count=150, validation=0.2, by_hospital=True)


@pytest.fixture(scope="module")
def payloads(four):
    return [Payload(Request.from_bytes(each).content) for each in honest_requests(four)]


def obtained(federation, payloads, place, journal=None):
    sums = SecureSums(federation.study, journal or Journal(federation.study), federation)
    return sums.obtain(place, lambda: payloads[place]), sums


def test_random_bytes_in_any_one_release_cost_no_more_than_the_hospital():
    prepared = consortium("ABCD", count=1000, rounds=5)
    (without := Federation(prepared)).away = {"D"}
    least = auroc(without.run()) - 0.01
    for place, step in enumerate(prepared.study.plan):
        run = Faulty(prepared, random_bytes, [place]).run()
        assert attendance(run)[place] == ("ABC" if step.stands_alone else None)
        assert auroc(run) > least, step


def test_a_flipped_bit_is_a_lost_release_also_after_a_restart(four, payloads):
    journal = Journal(four.study)
    for federation in (Faulty(four, flipped_bit, [0]), Federation(four)):
        total, sums = obtained(federation, payloads, 0, journal)
        assert total is None and "checksum" in sums.warnings[0]
        assert sums.participation()[0].lost


@pytest.mark.parametrize("options", [{}, {"votes": "rank", "warm_rounds": 0}], ids=str)
@pytest.mark.parametrize(("times", "kept"), [(0.9, True), (30, False)])
def test_a_sum_may_exceed_the_cards_but_not_beyond_belief(monkeypatch, options, times, kept):
    prepared = consortium("ABCD", count=1000, epsilon=10, **options)
    place = min(at for at, step in enumerate(prepared.study.plan) if step.is_round)
    step, request = prepared.study.plan[place], honest_requests(prepared)[place]
    lie = np.zeros(step.shape, np.int64)
    lie.flat[0] = times * SIZE_SLACK * prepared.study.patients * step.unit
    lie = np.resize(lie, step.size)
    monkeypatch.setattr("aggregator.releases.tally", lambda *words: tally(*words) + lie)
    payloads = {place: Payload(Request.from_bytes(request).content)}
    total, sums = obtained(Federation(prepared), payloads, place)
    assert (total is not None) == kept == (not sums.warnings)


def test_a_hospital_that_keeps_sending_the_wrong_size_is_named_and_left_out(four):
    federation, journal = Faulty(four, truncated, range(99)), Journal(four.study)
    found = attendance(federation.run(journal))
    assert found[0] is None and set(found[2:]) == {"ABC"}
    replay = SecureSums(four.study, journal, None)
    for place in range(len(four.study.plan)):
        replay.obtain(place, Payload)
    assert "D sent a reply of the wrong size" in replay.warnings[0]
    assert "from D were bad more than once" in replay.warnings[-1]
    assert replay.participation()[-1].faulty == ("D",)


def test_a_fault_that_cannot_be_left_out_pauses_the_study_before_it_uses_every_release():
    prepared = consortium("ABD", count=100)
    federation, journal = Faulty(prepared, random_bytes, range(99)), Journal(prepared.study)
    with pytest.raises(InputError, match="pauses"):
        federation.run(journal)
    federation.places = []
    found = attendance(federation.run(journal))
    assert found.count(None) == MAX_BAD_SUMS and found[-1] == "ABD"


@pytest.mark.parametrize(
    ("without", "away", "absent"), [("B", "", (1,)), ("B", "D", (3,)), ("BC", "", (1,))]
)
def test_hospitals_that_fail_the_screening_are_left_out_as_far_as_the_quorum_allows(
    four, payloads, without, away, absent
):
    (federation := Federation(four)).away = set(away)
    total, sums = obtained(federation, [replace(payloads[0], without=frozenset(without))], 0)
    assert total.request.absent == absent
    assert sums.participation()[0].faulty == tuple(without)


@pytest.mark.parametrize("spoil", [random_bytes, flipped_bit, truncated, None])
def test_a_step_that_stands_alone_keeps_the_other_hospitals_slots(four, payloads, spoil):
    place = len(four.study.plan) - 1
    federation = Faulty(four, spoil, [place])
    if spoil is None:  # It is there at the roll call, and then gone.
        calls = iter(["ABCD", "ABC"])
        federation.away, federation.present = {"D"}, lambda: list(next(calls))
    total, sums = obtained(federation, payloads, place)
    assert total.request.absent == (3,) and total.coverage == 0.75
    assert (total.values == obtained(Federation(four), payloads, place)[0].values[:3]).all()
    assert sums.participation()[0].hospitals == tuple("ABC")


def test_votes_that_lie_within_the_bounds_show_in_the_calibration_counts():
    table = patients(12_000).rename(columns={"died": faults.LABEL})
    prepared = simulation(table, label=faults.LABEL, rounds=6, hospitals=6)
    liar = prepared.study.hospitals[0].name
    flip = faults.lies(prepared, liar)["Votes from flipped labels"]

    def warnings(times):
        journal, study = Journal(prepared.study), prepared.study
        sums = SecureSums(study, journal, faults.Hospitals(prepared, liar))
        lied_to = faults.LiedTo(sums, lambda total: times * flip(total))
        return run_rounds(study, Pool.open(study, prepared.data.pool), lied_to).warnings

    assert not warnings(0)
    assert any("far less" in each for each in warnings(2.8))
