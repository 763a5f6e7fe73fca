"""`site check` stops at a file that the study could learn nothing from, for every kind of outcome."""

import numpy as np
import pytest

from benchmarks.loopback import Loopback
from protocols.errors import InputError
from protocols.outcomes import outcome_kind
from protocols.records.records import Records
from protocols.study.study_file import read_study
from teacher_node.site import refusal
from tests import cohorts

TABLE = cohorts.patients(600)
STUDY = ("--label", "died", "--patient", "patient", "--pool-shareable")
KINDS = {
    "two classes": (TABLE, (), [{"died": 0}, {"died": 1}]),
    "several classes": (
        TABLE.assign(died=TABLE.died * (1 + TABLE.index % 2)),
        ("--class=0", "--class=1", "--class=2"),
        [{"died": 2}],
    ),
    "findings": (
        TABLE.assign(died=np.where(TABLE.died, "a|b", "none")),
        ("--findings=|", "--class=a", "--class=b"),
        [{"died": "none"}, {"died": "c|d"}],
    ),
    "number": (
        TABLE.assign(died=cohorts.stays(TABLE).stay),
        ("--bounds=0,60",),
        [{"died": 0}, {"died": TABLE.age + 100}],
    ),
    "survival": (
        cohorts.timed(TABLE),
        ("--duration=days", "--horizon=30"),
        [{"died": 0}, {"days": TABLE.age + 1000}],
    ),
}


@pytest.fixture(autouse=True)
def median_noise(monkeypatch):
    """The noise lets one eventless file in 130 through. test_crafted_views.py tests its scale."""
    monkeypatch.setattr(refusal, "noise_share", lambda *_: [0])


def drafted(folder, table, *options):
    parties = Loopback(folder, dict.fromkeys("AB", table), cohorts.pool(), "--epsilon", "7")
    parties.draft(*STUDY, *options)
    return parties


def check(parties, table):
    table.to_csv(parties.records("A"), index=False)
    return parties.site("A", "check", parties.study, parties.records("A"))


def confirm(parties, column):
    path = parties.site_folder("A") / "site.toml"
    lines = [line for line in path.read_text().splitlines() if not line.startswith("confirm")]
    path.write_text("\n".join([f"confirm = [{column!r}]", *lines]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_with_no_events_is_refused(tmp_path, kind):
    table, options, changes = KINDS[kind]
    parties = drafted(tmp_path, table, *options)
    check(parties, table)
    for change in changes:
        with pytest.raises(InputError, match="no events"):
            check(parties, table.assign(**change))
    outcome = outcome_kind(read_study(parties.study).outcome)
    targets = outcome.read(Records.load(table[:60]), "died")[1]
    counts = [outcome.informative(targets[:rows], np.ones(rows)) for rows in range(61)]
    assert np.abs(np.diff(counts)).max() == 1, "one patient moves it by at most 1"


def test_one_event_is_as_bad_as_none_and_a_rare_outcome_passes(tmp_path):
    table = cohorts.patients(5000)
    parties = drafted(tmp_path, table)
    with pytest.raises(InputError, match="no events"):
        check(parties, table.assign(died=1 * (table.index == 0)))
    assert "fits the study" in check(parties, table.assign(died=1 * (table.index % 100 == 0)))
    confirm(parties, "died")
    check(parties, table.assign(died=1 * (table.index == 0)))


@pytest.mark.parametrize("change", [{"sex": "female"}, {"ward": TABLE.index % 4}, {"age": "old"}])
def test_a_column_with_no_recognised_value_is_refused(tmp_path, change):
    with pytest.raises(InputError, match=f"column '{next(iter(change))}'"):
        check(drafted(tmp_path, TABLE), TABLE.assign(**change))


def test_categories_of_its_own_are_a_warning_if_they_are_few_or_confirmed(tmp_path):
    parties = drafted(tmp_path, TABLE)
    assert "read the warnings" in check(parties, TABLE.replace({"ward": {"cardiac": "heart"}}))
    confirm(parties, "ward")
    assert "read the warnings" in check(parties, TABLE.assign(ward="ours"))


def test_a_file_too_small_to_refuse_is_not_said_to_fit(tmp_path, capsys):
    assert "read the warnings" in check(drafted(tmp_path, TABLE[:30]), TABLE[:30].assign(died=0))
    assert "no events" in capsys.readouterr().err
