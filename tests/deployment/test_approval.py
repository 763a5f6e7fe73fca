"""What a hospital refuses on its own machine, before anything connects."""

import re
from types import SimpleNamespace

import pandas as pd
import pytest

from benchmarks.loopback import command
from protocols.errors import InputError
from protocols.study.cards import card_fingerprint, roster_code
from protocols.study.study_file import read_study
from teacher_node.site.approved import approved_studies
from teacher_node.site.folder import Site
from tests.cohorts import patients
from tests.deployment.parties import STUDY, deployment


@pytest.fixture
def parties(tmp_path):
    """A study at ε = 3, not yet approved, among hospitals whose lifetime budget is 4."""
    return deployment(tmp_path, "--rounds", 1, lifetime=4, approved=False)


def edit(path, pattern, replacement):
    text, changes = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.MULTILINE)
    assert changes
    path.write_text(text)


def next_study(parties, *options):
    parties.study = parties.study.with_stem(parties.study.stem + "x")
    parties.draft(*(options or STUDY), "--rounds", 1)


def spent(parties):
    return parties.ledger("A")["most_spent"]["epsilon"]


def test_keys_are_owner_only_and_never_replaced(parties):
    folder = parties.site_folder("A")
    private = [folder, *(path for path in folder.iterdir() if path.name != "card.toml")]
    assert not [path for path in private if path.stat().st_mode & 0o077]
    card = Site(folder).card
    with pytest.raises(InputError, match="nothing was changed"):
        parties.site("A", "init", "--name", "A", "--patients", 10, "--epsilon", 99)
    assert Site(folder).card == card
    (folder / "sum.key").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        parties.approve("A")


def test_the_card_holds_no_exact_size(tmp_path):
    command(
        "site", "init", "--name=A", "--patients=4321", "--epsilon=5", "--folder", tmp_path / "A"
    )
    assert "patients = 4300" in (tmp_path / "A/card.toml").read_text()


def test_a_lost_ledger_is_not_made_afresh(parties):
    (parties.site_folder("A") / "ledger.db").unlink()
    with pytest.raises(InputError, match="would forget"):
        parties.approve("A")


def test_the_ledger_is_shown_without_a_write(parties):
    parties.approve("A")

    def times():
        return {path: path.stat().st_mtime_ns for path in (parties.folder / "A").rglob("*")}

    before = times()
    assert spent(parties) == 3
    assert times() == before


def test_a_ledger_on_a_network_file_system_is_refused(parties, monkeypatch):
    share = SimpleNamespace(mountpoint=str(parties.folder), fstype="nfs4")
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [share])
    with pytest.raises(InputError, match="network file system"):
        parties.approve("A")
    with pytest.raises(InputError, match="network file system"):
        parties.site("new", "init", "--name=N", "--patients=10", "--epsilon=1")


def test_records_that_moved_are_named_and_found_again_at_no_charge(parties):
    parties.approve("A")
    moved = parties.records("A").rename(parties.folder / "moved.csv")
    with pytest.raises(InputError, match=r"records\.csv has moved .* `fedpate site approve"):
        parties.site("A", "run")
    with pytest.raises(InputError, match="approved on other records"):
        parties.site("A", "approve", parties.study, parties.records("B"), "--yes")
    assert "nothing was charged" in parties.site("A", "approve", parties.study, moved)
    site = Site(parties.site_folder("A"))
    with site.ledger() as ledger:
        (approved,) = approved_studies(site, ledger)
    assert len(approved.records(approved.study())) == 400


def test_the_screen_says_what_leaves_and_only_a_yes_charges(parties, cli, monkeypatch):
    patients(400, visits=3).to_csv(parties.records("A"), index=False)
    monkeypatch.setattr("sys.stdin.readline", lambda: "")
    monkeypatch.setattr("builtins.input", lambda _: "")
    words = "site", "approve", parties.study, parties.records("A")
    status, screen, err = cli(*words, "--folder", parties.site_folder("A"))
    assert (status, spent(parties)) == (1, 0)
    assert "nothing was charged" in err
    fingerprints = [card_fingerprint(Site(parties.site_folder(name)).card) for name in "ABC"]
    for text in (
        *fingerprints,
        roster_code(Site(parties.site_folder(name)).card for name in "CAB"),
        "of 400 patients",
        "most 3",
        f":{parties.port}",
        "ε = 3",
        "votes on",
    ):
        assert text in screen
    assert len(screen.splitlines()) <= 32


def test_the_rosters_code_is_not_shown_where_no_own_card_was_checked(parties, cli):
    status, screen, _ = cli("study", "check", parties.study)
    assert status == 0 and roster_code(read_study(parties.study).hospitals) not in screen


def test_the_rosters_code_changes_with_any_part_of_any_card(parties):
    first, *rest = cards = [Site(parties.site_folder(name)).card for name in "ABC"]
    changes = {"name": "Z", "patients": 7, "key": rest[0].key, "node_key": rest[0].node_key}
    forged = [[first.model_copy(update={name: value}), *rest] for name, value in changes.items()]
    rosters = [cards, rest, [*cards, first], *forged]
    assert len(set(map(roster_code, rosters))) == len(rosters)


def test_the_screen_shows_what_is_read_how_it_is_mapped_and_the_event_rate(parties):
    table = pd.read_csv(parties.records("A"))
    local = table.assign(MONTHS=12 * table.age, died=1 - table.died).drop(columns="age")
    local.to_csv(parties.records("A"), index=False)
    with (parties.site_folder("A") / "site.toml").open("a") as config:
        config.write('[columns.age]\nsource = "MONTHS"\nmultiply = 0.0833\n')
        config.write('[columns.died]\ncodes = { 0 = "1", 1 = "0" }\n')
    next_study(parties, *STUDY, "--derive=long=remark == 'x'", "--require=long == 0")
    screen = parties.site("A", "approve", parties.study, parties.records("A"), "--yes")
    for text in (
        "Columns read: 'patient', 'died', 'age', 'lactate', 'pressure', 'sex', 'ward', 'remark'.",
        "'age' is your 'MONTHS', times 0.0833.",
        "'died' is your 'died', with '0' as '1', with '1' as '0'.",
        f"Event rate: {table.died.mean():.1%} '1'.",
        "at least 3 of the 3 hospitals",
    ):
        assert text in screen, screen


def test_a_plan_past_the_size_limits_is_refused_before_approval(parties, monkeypatch):
    monkeypatch.setattr("protocols.study.plan_validation.MAX_REPLY_BYTES", 1000)
    with pytest.raises(InputError, match="A reply would have"):
        parties.approve("A")
    with pytest.raises(InputError, match="A reply would have"):
        next_study(parties)
    monkeypatch.setattr("aggregator.methods.ensemble.MAX_STATED_BYTES", 1000)
    with pytest.raises(InputError, match="A request holds at most"):
        next_study(parties, *STUDY, "--votes=class", "--queries-per-round=100")
    assert parties.ledger("A")["studies"] == []


@pytest.mark.parametrize("name", ["", " "])
def test_a_label_without_a_name_is_refused(parties, name):
    with pytest.raises(InputError, match="label has no name"):
        next_study(parties, *STUDY, "--label", name)


def test_check_lists_every_problem_at_once(parties):
    table = patients(400).astype({"age": str, "died": str})
    table.loc[300:, "patient"], table.loc[:99, "died"], table.loc[:99, "age"] = "", "maybe", "12y"
    table.to_csv(parties.records("A"), index=False)
    edit(parties.study, r"^\[running\]", "[running]\nseed = 1")
    with pytest.raises(InputError, match=r"(?s)4 problems.*seed.*'12y'.*'maybe'.*blank"):
        parties.site("A", "check", parties.study, parties.records("A"))


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (r"^\[running\]", "[running]\nseed = 1", "has a seed"),
        (r"^scale = .*", "scale = 0.05", "more than the 3 it states"),
        (r"^colluding_sites = 1", "colluding_sites = 0", "requires at least 1"),
        (r"^pool_shareable = true", "pool_shareable = false", "pool_shareable"),
        (r'^patient = "patient"', "", "one row a patient"),
        (r"^patients = 400", "patients = 40", "not its current card"),
        (r'^key = ".*"', f'key = "{"9" * 64}"', "does not hold this hospital's key"),
        (r'(?s)^key = ("\w+")(.*?)^key = "\w+"', r"key = \1\2key = \1", "same key"),
        (r'^name = "B"', r'name = "B\\u001b[1A"', "printable"),
        (r"^address = .*", 'address = "http://127.0.0.1:80"', "HOST:PORT"),
    ],
)
def test_an_unsound_study_is_refused_and_costs_nothing(parties, pattern, replacement, reason):
    edit(parties.study, pattern, replacement)
    with pytest.raises(InputError, match=reason):
        parties.approve("A")
    assert parties.ledger("A")["studies"] == []


def test_the_lifetime_budget_follows_each_patient(parties):
    parties.approve("A")
    with pytest.raises(InputError, match="approved once"):
        parties.approve("A")
    next_study(parties)
    old, new = pd.read_csv(parties.records("A")), patients(400, seed=7, first_id=50_000)
    pd.concat([new, old[:100]]).to_csv(parties.records("A"), index=False)
    with pytest.raises(InputError, match="past their lifetime budget"):
        parties.approve("A")
    pd.concat([old[:1], new]).to_csv(parties.records("A"), index=False)
    parties.approve("A")  # One patient must not tip a refusal, so they are left out instead.
    assert (spent(parties), len(parties.ledger("A")["studies"])) == (3, 2)
    moved = parties.records("A").rename(parties.folder / "moved.csv")
    assert "nothing was charged" in parties.site("A", "approve", parties.study, moved)
    site = Site(parties.site_folder("A"))
    with site.ledger() as ledger:
        approved = approved_studies(site, ledger)[-1]
    assert approved.records(approved.study()).ids("patient").tolist() == new.patient.tolist()


def test_another_id_column_cannot_make_patients_look_new(parties):
    table = pd.read_csv(parties.records("A"))
    table.assign(stay=[f"S{at}" for at in table.index]).to_csv(parties.records("A"), index=False)
    parties.approve("A")
    next_study(parties, *STUDY, "--patient", "stay", "--ignore", "patient")
    with pytest.raises(InputError, match="would not follow its patients"):
        parties.approve("A")


def test_the_screen_shows_formulas_and_whom_they_select_changes_no_refusal(parties):
    next_study(parties, *STUDY, "--require", "age > 500")
    assert "Only rows where 'age > 500'" in parties.site(
        "A", "approve", parties.study, parties.records("A"), "--yes"
    )
    next_study(parties)
    with pytest.raises(InputError, match="past their lifetime budget"):
        parties.approve("A")


@pytest.mark.parametrize(
    "disguise", [(), ("--require=age == 66",), ("--label=[dp]*", "--derive=[dp]*=died")]
)
def test_a_visit_number_cannot_stand_for_the_patient(parties, disguise):
    table = patients(400, visits=3)
    table.assign(stay=[f"S{at}" for at in table.index]).to_csv(parties.records("A"), index=False)
    next_study(
        parties, *STUDY, "--patient=stay", "--ignore=patient", "--confirm=patient", *disguise
    )
    with pytest.raises(InputError, match="'patient' looks like a patient id"):
        parties.approve("A")


def test_a_leak_is_a_refusal_only_if_it_holds_for_many_patients(parties):
    table = patients(400).assign(died=lambda own: (own.index < 100).astype(int))
    table.assign(age=50 + 30 * table.died).to_csv(parties.records("A"), index=False)
    with pytest.raises(InputError, match="gives the outcome away"):
        parties.approve("A")
    next_study(parties, *STUDY, "--require", "pressure > 1000")
    parties.approve("A")


def test_a_study_that_sent_nothing_is_refunded_once_and_for_good(parties):
    parties.approve("A")
    assert "refunded" in parties.site("A", "withdraw", parties.study)
    assert spent(parties) == 0
    for words, reason in [("withdraw", "refunded already"), ("run", "has withdrawn")]:
        with pytest.raises(InputError, match=reason):
            parties.site("A", words, parties.study)
    with pytest.raises(InputError, match="approved once"):
        parties.approve("A")


@pytest.mark.parametrize(
    ("file", "pattern", "replacement"),
    [
        ("records.csv", r",0,", ",1,"),
        ("site/studies/*/dataset.json", r'"utf-8"', '"cp1252"'),
        ("site/studies/*/study.toml", r"^scale = .*", "scale = 0.05"),
        ("site/studies/*/study.toml", r'^name = "C"', 'name = "D"'),
        ("../coordinator/study.toml", r"^epsilon = .*", "epsilon = 2.0"),
    ],
)
def test_a_change_after_approval_is_refused(parties, file, pattern, replacement):
    parties.approve("A")
    (path,) = (parties.folder / "A").glob(file)
    edit(path, pattern, replacement)
    with pytest.raises(InputError, match="has changed since"):
        parties.site("A", "run", parties.study)
    assert parties.ledger("A")["studies"][0]["releases"] == []


def test_local_names_and_units_come_from_site_toml(parties):
    table = pd.read_csv(parties.records("A"))
    table = table.assign(MONTHS=12 * table.pop("age"))
    table.to_csv(parties.records("A"), index=False, sep="|")
    with pytest.raises(InputError, match="age"):
        parties.approve("A")
    with (parties.site_folder("A") / "site.toml").open("a") as config:
        config.write(f'[columns.age]\nsource = "MONTHS"\nmultiply = {1 / 12}\n')
    parties.approve("A")
    assert read_study(parties.study).id == parties.ledger("A")["studies"][0]["id"]


def test_check_names_a_likely_unit_mix_up_and_unknown_categories(parties, capsys):
    table = patients(400)
    table = table.assign(age=12 * table["age"], sex=table["sex"].map({"F": "w", "M": "M"}))
    table.to_csv(parties.records("A"), index=False)
    parties.site("A", "check", parties.study, parties.records("A"))
    warnings = capsys.readouterr().err
    assert re.search("'age' has a median of .* another unit", warnings)
    assert "'sex' is in categories that the study does not list" in warnings
