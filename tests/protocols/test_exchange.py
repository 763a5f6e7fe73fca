"""Who is awaited, and for how long. The clock is the test's own: each wait takes a second."""

import math
from types import SimpleNamespace

import pytest

from protocols.observer import Observer
from protocols.transport import exchange as module
from protocols.transport.exchange import Exchange
from protocols.transport.local_grid import LocalGrid
from teacher_node.app import client_app


class TimedGrid(LocalGrid):
    """A hospital is silent within its `gaps`, and does not reply before it is `busy_until`."""

    def __init__(self, gaps, busy_until):
        super().__init__({name: client_app(lambda _, n=name: n.encode()) for name in "ABCD"})
        self.now, self.gaps, self.busy_until = 0, gaps, busy_until

    def last_heard(self, node):
        start, end = self.gaps.get(self.names[node], (0, 0))
        return start - 1e-9 if start <= self.now < end else self.now

    def pull_messages(self, message_ids):
        self.away = {name for node, name in self.names.items() if self.last_heard(node) < self.now}
        self.away |= {name for name, until in self.busy_until.items() if self.now < until}
        replies = super().pull_messages(message_ids)
        self.now += not replies
        assert self.now < 5000, "it waits for ever"
        return replies


@pytest.fixture
def federation(monkeypatch):
    def make(busy_until=None, **gaps):
        grid = TimedGrid(gaps, busy_until or {})
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: grid.now))
        return grid, Exchange(grid, quorum=3, patience=20, observer=Observer())

    return make


def test_an_absent_hospital_is_awaited_once_and_rejoins(federation):
    grid, exchange = federation(D=(0, 100))
    assert (exchange.present(), grid.now) == (list("ABC"), 20)
    assert (exchange.present(), grid.now) == (list("ABC"), 20)
    grid.now = 100
    assert exchange.present() == list("ABCD")


def test_the_roll_is_called_unless_everyone_has_just_replied(federation):
    grid, exchange = federation(D=(1, math.inf))
    calls = []
    grid.call_roll = lambda: calls.append(grid.now)
    exchange.ask(b"", exchange.present(), "")
    assert (exchange.present(), calls) == (list("ABCD"), [0])
    grid.now = 2
    assert (exchange.present(), calls[:2]) == (list("ABC"), [0, 2])


def test_a_short_absence_loses_nothing(federation):
    grid, exchange = federation(D=(0, 15))
    assert (exchange.ask(b"", "ABCD", ""), grid.now) == ([b"A", b"B", b"C", b"D"], 15)


def test_a_hospital_that_is_connected_is_awaited_however_long_it_works(federation):
    grid, exchange = federation(busy_until={"B": 3000})
    assert (len(exchange.ask(b"", "ABCD", "")), grid.now) == (4, 3000)


def test_a_release_is_lost_when_a_named_hospital_leaves(federation):
    grid, exchange = federation(busy_until={"B": 50}, B=(10, math.inf))
    assert (exchange.ask(b"", "ABCD", ""), grid.now) == (None, 30)
    assert (exchange.present(), grid.now) == (list("ACD"), 30)
    assert exchange.ask(b"", ["A", "C", "left out"], "") is None


def test_below_the_quorum_nothing_is_lost_and_patience_starts_afresh(federation):
    grid, exchange = federation(C=(0, 500), D=(0, 510))
    assert (len(exchange.ask(b"", "ABCD", "")), grid.now) == (4, 510)


def test_one_that_leaves_during_a_long_roll_call_is_not_named(federation):
    grid, exchange = federation(A=(5, 300), D=(0, 10))
    assert (exchange.present(), grid.now) == (list("BCD"), 29)


def test_nobody_who_is_away_or_stuck_holds_up_the_results(federation):
    grid, exchange = federation(D=(0, math.inf))
    assert (exchange.hand_out(b""), grid.now) == (list("ABC"), 1)
    grid, exchange = federation(busy_until={"A": math.inf})
    assert (exchange.hand_out(b""), grid.now) == (list("BCD"), module.RESULTS_SECONDS)


def test_after_a_restart_the_results_wait_for_hospitals_to_connect_again(federation):
    grid, exchange = federation(A=(-100, 14), B=(-100, 3), C=(-100, 9), D=(-100, math.inf))
    grid.settled = 20
    assert (exchange.hand_out(b""), grid.now) == (list("BCA"), 20)
