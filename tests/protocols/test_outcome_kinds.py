"""The half of each outcome that hospitals run."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from protocols.outcomes import outcome_kind
from protocols.outcomes.classes import Classes, ClassOptions
from protocols.outcomes.number import Number
from protocols.outcomes.options import NumberOptions, SurvivalOptions
from protocols.outcomes.survival import Survival
from protocols.records.records import Records
from protocols.study.methods.hazards import HazardRequest

COMPETING = {"positive": "1", "censored": "0", "duration": "t", "horizons": 5}
OUTCOMES = {
    "two": Classes.declare("y", ClassOptions(classes=["0", "1"])),
    "several": Classes.declare("y", ClassOptions(classes=["0", "1", "2"])),
    "findings": Classes.declare("y", ClassOptions(classes=["0|1", "2"], findings="|")),
    "survival": Survival.declare("y", SurvivalOptions(classes=[0, 1], duration="t", horizons=5)),
    "competing": Survival.declare("y", SurvivalOptions(**COMPETING)),
    "entry": Survival.declare("y", SurvivalOptions(**COMPETING, entry="from")),
    "number": Number.declare("y", NumberOptions(bounds=(0, 20))),
}


@pytest.fixture(params=OUTCOMES)
def kind(request):
    return outcome_kind(OUTCOMES[request.param])


def drawn(kind, logits, seed=0):
    return kind.sample(logits, kind.flat_baseline(), np.random.default_rng(seed))


def test_a_rows_residual_and_counts_do_not_depend_on_its_neighbours(kind):
    logits = np.random.default_rng(0).normal(0, 3, (67, len(kind.outcome.heads)))
    targets, baseline = drawn(kind, logits / 9), kind.flat_baseline()
    for work in (
        lambda rows: kind.residuals(logits[rows], targets[rows], baseline),
        lambda rows: kind.banded_counts(targets[rows], logits[rows], baseline),
    ):
        assert np.array_equal(work(slice(None)), np.concatenate([work([at]) for at in range(67)]))


@pytest.mark.parametrize("name", ["survival", "competing", "entry"])
def test_the_last_residuals_have_a_mean_of_zero_and_ignore_their_neighbours(name):
    kind, rng, rows = outcome_kind(OUTCOMES[name]), np.random.default_rng(0), 40_000
    heads = len(kind.outcome.heads)
    scores, values = rng.normal(size=(rows, heads)), rng.normal(size=(rows, 2))
    entry = rng.uniform(0, 3, rows) * bool(kind.entry)
    waits = np.column_stack([rng.uniform(0, 12, rows), rng.exponential(10 / np.exp(scores))])
    columns = waits.argmin(axis=1), entry + waits.min(axis=1), entry, np.ones(rows)
    targets, line = np.column_stack(columns[: 4 if kind.entry else 2]), np.tile([-9, 9], (heads, 1))
    hazards, knots = np.tile(np.diff(kind.edges) / 10, (heads, 1)), np.arange(-1, 3)
    asked = HazardRequest(line, line, hazards, knots, [2.5, 10], [-1, 1], None, [1, 0.5])
    entries = asked.entries(kind, targets, scores, values)
    assert (np.abs(entries.mean(axis=0)) < 3.5 * entries.std(axis=0) / rows**0.5).all()
    alone = [asked.entries(kind, targets[[at]], scores[[at]], values[[at]]) for at in range(67)]
    assert np.array_equal(entries[:67], np.concatenate(alone))


def test_rows_of_start_and_stop_times_add_up_to_one_follow_up():
    kind, logits = outcome_kind(OUTCOMES["entry"]), np.full((4, 2), 0.3)
    # The last row comes after the patient's event.
    pieces = np.array([[0, 1.2, 0.3, 1], [0, 3.1, 1.2, 1], [1, 4.4, 3.1, 1], [1, 6, 4.4, 1]])
    pieces, whole = kind.of_patients(pieces, np.zeros(4, int)), np.array([[1, 4.4, 0.3, 1]])
    baseline = kind.counts(drawn(kind, np.zeros((500, 2)))).mean(axis=0)
    assert np.allclose(kind.counts(pieces).sum(axis=0), kind.counts(whole))
    residuals = kind.residuals(logits, pieces, baseline).sum(axis=0)
    assert np.allclose(residuals, kind.residuals(logits[:1], whole, baseline))


def test_a_code_outside_the_bounds_is_no_label():
    table = pd.DataFrame({"y": [-1, 3, 25, 99, 9999]})
    labelled, targets = outcome_kind(OUTCOMES["number"]).read(Records(table, "a"), "y")
    assert targets[labelled, 0].tolist() == [3, 20]


def test_a_row_counts_once_for_each_head(kind):
    counts = kind.counts(drawn(kind, np.zeros((200, len(kind.outcome.heads)))))
    assert (counts.min() >= 0 or kind.splits_patients) and np.allclose(counts.sum(axis=2), 1)


def test_no_label_can_make_reading_fail_or_change_another_row(kind):
    table = pd.DataFrame({"y": ["0", "1", "1", ""], "t": ["1", "2", "3", "4"], "from": "1"})
    before = kind.read(Records(table, "a"), "y")
    for cell in ("maybe", "1e999", "-7", "|", "\0", None):
        odd = pd.concat([table, pd.DataFrame(cell, [0], table.columns)], ignore_index=True)
        after = kind.read(Records(odd, "a"), "y")
        assert all(np.array_equal(b, a[:4]) for b, a in zip(before, after, strict=True))
        assert np.isfinite(after[1]).all()


@pytest.mark.parametrize("name", ["two", "several", "survival"])
def test_a_label_outside_the_classes_is_no_label_and_is_reported(name):
    kind, table = outcome_kind(OUTCOMES[name]), pd.DataFrame({"y": ["1", "maybe", ""], "t": 1})
    assert kind.read(Records(table, "a"), "y")[0].tolist() == [True, False, False]
    (fault,) = kind.faults(Records(table, "a"), "y")
    assert "'maybe', which is none of" in fault.text
    assert fault.rows.tolist() == [False, True, False]
    assert not kind.faults(Records(table[::2], "a"), "y")


def test_it_needs_neither_torch_nor_the_analysts_half():
    code = "import sys, protocols.outcomes; assert not {'torch', 'student'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
