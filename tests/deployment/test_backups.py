"""Spending is never forgotten in silence, wherever a backup is restored and whatever is lost."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from aggregator.deployment.proposal import load_pool
from aggregator.journal import Journal
from aggregator.rounds import run_study
from benchmarks.loopback import command
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.study.request import RefusedError
from protocols.study.study_file import read_study
from teacher_node.site.approved import approved_studies
from teacher_node.site.folder import Site
from teacher_node.site.serving import responder_for
from tests.cohorts import altered, patients
from tests.deployment.parties import STUDY, deployment


@pytest.fixture
def parties(tmp_path):
    """Hospital A was backed up, and then approved a study at ε = 3 of its lifetime's 4."""
    parties = deployment(tmp_path, "--rounds", 1, names="AB", lifetime=4, approved=False)
    shutil.copytree(parties.site_folder("A"), tmp_path / "backup")
    parties.approve("A")
    return parties


def restore(parties, place="A/site"):
    shutil.rmtree(parties.site_folder("A"))
    folder = shutil.copytree(parties.folder / "backup", parties.folder / place)
    parties.site_folder = lambda name: folder if name == "A" else parties.folder / name / "site"
    return Site(folder)


def studies(parties):
    return [(each["epsilon"], each["state"]) for each in parties.ledger("A")["studies"]]


@pytest.mark.parametrize("place", ["A/site", "A/restored", "another/disk/hospital"])
def test_a_restored_folder_forgets_nothing_whatever_it_is_called(parties, caplog, place):
    study = read_study(parties.study)
    with Site(parties.site_folder("A")).ledger() as ledger:
        ledger.begin(study.id, study.fingerprint, 0, b"request")
        ledger.finish(study.id, 0, b"reply")
    site = restore(parties, place)
    assert studies(parties) == [(3, "missing")]
    assert "rolled back" in caplog.text
    with site.ledger() as ledger:
        assert ledger.begin(study.id, study.fingerprint, 0, b"request") == b"reply"
        with pytest.raises(RefusedError):
            ledger.begin(study.id, study.fingerprint, 0, b"another")
    patients(400, seed=7).to_csv(refreshed := parties.folder / "refreshed.csv", index=False)
    with pytest.raises(InputError, match="approved on other records"):
        parties.site("A", "approve", parties.study, refreshed, "--yes")
    said = parties.site("A", "approve", parties.study, parties.records("A"))
    assert "nothing was charged" in said
    assert studies(parties) == [(3, "open")]
    parties.study = parties.study.with_stem("second")
    parties.draft(*STUDY, "--rounds", 1)
    with pytest.raises(InputError, match="lifetime budget"):
        parties.approve("A")


def test_two_copies_that_are_open_at_once_answer_a_release_once(parties):
    study, copy = read_study(parties.study), Site(parties.folder / "backup")
    with Site(parties.site_folder("A")).ledger() as one, copy.ledger() as other:
        one.begin(study.id, study.fingerprint, 0, b"request")
        with pytest.raises(RefusedError):
            other.begin(study.id, study.fingerprint, 0, b"another")
        with pytest.raises(InputError, match="cost stands"):
            other.refund(study.id)


def test_the_mirror_is_in_the_state_folder_of_whoever_made_the_hospital(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME")
    words = "site", "init", "--name=A", "--patients=100", "--epsilon=5", "--folder"
    command(*words, tmp_path / "site")
    (mirror,) = (tmp_path / "home/.local/state/fedpate").iterdir()
    assert not (mirror.stat().st_mode | mirror.parent.stat().st_mode) & 0o077
    monkeypatch.setenv("HOME", str(tmp_path / "another user"))
    assert Site(tmp_path / "site").mirror == mirror
    with pytest.raises(InputError, match="must be outside"):
        command(*words, tmp_path / "second", "--mirror", tmp_path / "second/mirror")


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_without_its_mirror_a_folder_does_nothing(parties, lose):
    lose(restore(parties).mirror)
    records = parties.study, parties.records("A")
    for words in (["ledger"], ["run"], ["check", *records], ["approve", *records, "--yes"]) * 2:
        with pytest.raises(InputError, match=r"mirror .* is missing .* `fedpate site recover`"):
            parties.site("A", *words)


def test_a_ledger_that_is_known_to_be_the_latest_replaces_its_mirror(parties):
    site = Site(parties.site_folder("A"))
    site.mirror.unlink()
    shutil.copy(site.ledger_file(), site.mirror)
    assert studies(parties) == [(3, "open")]


def test_recovery_is_confirmed_and_ends_the_open_studies_without_a_refund(parties, monkeypatch):
    with pytest.raises(InputError, match="is not lost"):
        parties.site("A", "recover", "--yes")
    (mirror := Site(parties.site_folder("A")).mirror).unlink()
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    with pytest.raises(InputError, match="Nothing was changed"):
        parties.site("A", "recover")
    assert not mirror.exists()
    assert "Lower `epsilon`" in parties.site("A", "recover", "--yes")
    assert studies(parties) == [(3, "withdrawn")]
    for words, reason in [("withdraw", "withdrawn already"), ("run", "has withdrawn")]:
        with pytest.raises(InputError, match=reason):
            parties.site("A", words, parties.study)
    assert parties.ledger("A")["most_spent"]["epsilon"] == 3


@pytest.mark.parametrize("leave", ["recover", "withdraw"])
def test_a_withdrawal_outlives_a_second_restore_of_the_same_backup(parties, leave):
    study, folder = read_study(parties.study), parties.site_folder("A")
    shutil.copytree(folder, parties.folder / "backup", dirs_exist_ok=True)
    with Site(folder).ledger() as ledger:
        ledger.begin(study.id, study.fingerprint, 0, b"request")
    if leave == "recover":
        restore(parties).mirror.unlink()
    parties.site("A", leave, "--yes" if leave == "recover" else parties.study)
    site = restore(parties)
    assert studies(parties) == [(3, "withdrawn")]
    with pytest.raises(InputError, match="withdrawn already"):
        parties.site("A", "withdraw", parties.study)
    with site.ledger() as ledger:
        with pytest.raises(RefusedError):
            ledger.begin(study.id, study.fingerprint, 1, b"request")
        with pytest.raises(InputError):
            ledger.refund(study.id)


class Direct:
    """Puts the aggregator's requests to the hospitals' folders, and keeps them."""

    def __init__(self, parties):
        self.parties, self.requests = parties, []

    def present(self):
        return self.parties.names

    def nonces(self, names):
        found = b""
        for name in names:
            with Site(self.parties.site_folder(name)).ledger() as ledger:
                found += ledger.approvals()[0].nonce
        return found

    def ask(self, request, names, what=""):
        self.requests.append(request)
        replies = []
        for site in (Site(self.parties.site_folder(name)) for name in names):
            with site.ledger() as ledger:
                (approved,) = approved_studies(site, ledger)
                replies.append(responder_for(site, approved, ledger, "cpu").answer(request))
        return replies

    def run(self):
        study = read_study(self.parties.study)
        pool, journal = load_pool(study, Observer()), Journal(study)
        run_study(study, pool, journal=journal, exchange=self, observer=Observer(), simulated=False)
        return self.requests


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes a snapshot of all that hospital A has, with its mirror. Returns what restores it."""
    monkeypatch.setattr("teacher_node.kernel.responder.paced", lambda work, rehearsal: work())

    def snapshot():
        kept = shutil.copytree(tmp_path / "A", tmp_path / "snapshot")
        return lambda: shutil.rmtree(tmp_path / "A") or shutil.copytree(kept, tmp_path / "A")

    return snapshot


def test_a_study_that_is_forgotten_and_approved_again_reuses_no_mask(tmp_path, machine):
    """A mask follows from the request's hash, and no earlier request is answered."""
    parties = deployment(tmp_path, "--rounds", 1, names="AB", approved=False)
    roll_back = machine()
    parties.approve()
    requests = Direct(parties).run()
    roll_back()
    patients(400, seed=7).to_csv(parties.records("A"), index=False)
    parties.approve("A")
    for request in requests:
        with pytest.raises(RefusedError, match="earlier approval"):
            Direct(parties).ask(request, "A")


def test_teachers_that_are_forgotten_and_trained_otherwise_reuse_no_mask(tmp_path, machine):
    options = "--teachers=dp-sgd", "--rounds=1", "--warm-rounds=0"
    parties = deployment(tmp_path, *options, names="A", count=200)
    roll_back, plan = machine(), read_study(parties.study).plan
    requests = Direct(parties).run()
    roll_back()
    training = next(at for at, step in enumerate(plan) if step.trains_teachers)
    Direct(parties).ask(altered(requests[training], another=np.zeros(1)), "A")
    with pytest.raises(RefusedError, match="earlier approval or training"):
        Direct(parties).ask(requests[training + 1], "A")
