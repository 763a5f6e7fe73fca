"""The half of each outcome that hospitals run."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from protocols.outcomes import outcome_kind
from protocols.outcomes.classes import Classes, ClassOptions
from protocols.outcomes.number import Number, NumberOptions
from protocols.outcomes.survival import Survival, SurvivalOptions
from protocols.records.records import Records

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
