"""A damaged journal, ledger or mirror is named with its remedy, and never read as another value."""

from contextlib import closing

import numpy as np
import pytest

from aggregator.journal import Journal
from protocols.errors import InputError
from teacher_node.kernel.budget import Budget
from teacher_node.kernel.ledger import Approval, Ledger
from tests.cohorts import simulation

REPLY = bytes(range(256))


def write_ledger(folder):
    with closing(Ledger(folder / "ledger.db", mirrors=[folder / "mirror.db"])) as ledger:
        for name in ("begun", "quiet"):
            ids, cost = np.arange(3, dtype=np.uint64), Budget(2, 1e-5)
            pins = {"id": name, "fingerprint": b"f", "data": b"d", "label": "y"}
            ledger.approve(
                Approval(**pins, cost=cost, patients=ids), Budget(8, 1e-4), lambda _: 0.5
            )
        ledger.refund("quiet")
        for place in range(2):
            ledger.begin("begun", b"f", place, b"request")
        ledger.finish("begun", 0, REPLY, b"teachers")


def read_ledger(folder):
    mirrors = [folder / "mirror.db"]
    with closing(Ledger(folder / "ledger.db", mirrors=mirrors, scratch=True)) as ledger:
        reply, teachers = ledger.begin("begun", b"f", 0, b"request"), ledger.teachers("begun", 0)
        return repr((ledger.approvals(), ledger.releases("begun"), reply, teachers))


@pytest.fixture(scope="module")
def study():
    return simulation().study


@pytest.fixture(params=["ledger.db", "mirror.db", "journal.db"])
def stored(request, tmp_path, study, monkeypatch):
    """A file, and a function that reads all that it holds."""
    monkeypatch.setattr("secrets.token_bytes", np.random.default_rng(0).bytes)
    path = tmp_path / request.param

    def read_journal():
        with closing(Journal(study, path)) as journal:
            return [journal.once(name, dict)["values"].tobytes() for name in ("sum 0", "sum 1")]

    if path.name != "journal.db":
        write_ledger(tmp_path)
        return path, lambda: read_ledger(tmp_path)
    with closing(Journal(study, path)) as journal:
        for name in ("sum 0", "sum 1"):
            journal.once(name, lambda: {"values": np.frombuffer(REPLY, np.uint8)})
    return path, read_journal


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:-100],
        lambda whole: whole[:50],
        lambda whole: b"not a database" * 1000,
        lambda whole: whole.replace(REPLY, REPLY[::-1]),
    ],
)
def test_damage_is_named_with_its_remedy(stored, damage):
    path, read = stored
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"{path.name} is damaged\. .*(?i:copy|put back)"):
        read()
    assert path.read_bytes() == damaged


def test_no_flipped_bit_is_read_as_another_value(stored):
    path, read = stored
    sound, whole = read(), np.frombuffer(path.read_bytes(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    in_use = np.flatnonzero(np.convolve(whole, np.ones(5), "same"))
    for at in rng.choice(in_use, 300, replace=False):
        damaged = whole.copy()
        damaged[at] ^= 1 << rng.integers(8)
        path.write_bytes(damaged.tobytes())
        try:
            assert read() == sound, at
        except InputError as error:
            assert str(path) in str(error), at
            refused += 1
    assert refused > 100


def test_damage_while_the_ledger_is_open_is_not_sent(tmp_path):
    write_ledger(tmp_path)
    with closing(Ledger(path := tmp_path / "ledger.db")) as ledger:
        with closing(Ledger(path)) as other:  # A change has the first read the file again.
            other.finish("begun", 1, b"reply")
        path.write_bytes(path.read_bytes().replace(REPLY, REPLY[::-1]))
        with pytest.raises(InputError, match="is damaged"):
            ledger.begin("begun", b"f", 0, b"request")


def test_an_empty_journal_is_not_a_new_one(tmp_path, study):
    (tmp_path / "journal.db").touch()
    with pytest.raises(InputError, match=r"journal\.db is damaged"):
        Journal(study, tmp_path / "journal.db")
