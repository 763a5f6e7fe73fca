"""The kernel bounds each patient itself, so a handler that does not clip cannot break the guarantee."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.records.records import Records
from protocols.study.methods.ensemble import Votes
from protocols.study.methods.graded import GradedVotes
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import CLIP, ClippedStep
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.parts import Ballots, PrivateTeachers, Products, Table, Vectors
from teacher_node.kernel.responder import Responder
from tests import cohorts
from tests.cohorts import Federation, simulation
from tests.teacher_node.test_one_patient import assert_charged

TABLE = cohorts.patients(60, visits=5)


@cache
def study_of(name):
    tables = {"A": TABLE, "B": cohorts.patients(60, seed=1, first_id=1000)}
    kinds = {"default": {"validation": 0.3}, "pure": {"delta": 0}, "ensemble": {"votes": "class"}}
    return simulation(tables, rounds=1, **kinds[name])


def reply(prepared, kind, handler, table):
    """The masks and a seed's noise repeat, so replies differ by their sums."""
    study = prepared.study
    ((place, step),) = study.steps(kind).items()
    hospital = Responder(
        study,
        Cohort(Records.load(table), study, prepared.entropy),
        handler=handler,
        key=prepared.key("A"),
        ledger=Federation(prepared).ledgers["A"],
        entropy=prepared.entropy,
        device="cpu",
        hide_time=False,
    )
    answer = hospital.answer(Request(study.fingerprint, place).to_bytes())
    return step, np.frombuffer(answer, "<i8", step.size).reshape(-1, *step.shape)


def wild(context, rows, width, size):
    """Values of any size, each from its own row alone. Some are not numbers."""
    pressure = context.cohort.records.table.pressure.to_numpy()[rows, None]
    values = size * np.tan(pressure * np.arange(1, width + 1))
    return np.where(pressure % 11 == 0, np.nan, np.where(pressure % 13 == 0, np.inf, values))


def products(step, context, size):
    return Products(lambda rows: tuple(wild(context, rows, width, size) for width in step.shape))


def table(step, context, size):
    cells = np.arange(3 * step.queries) % step.queries  # Each is hit three times.
    return Table(
        lambda rows: (np.arange(len(rows))[:, None], cells, wild(context, rows, len(cells), size))
    )


def vectors(step, context, size):
    """Every row votes as if it were a patient, the held-out ones too, and then all do so again."""
    rows = np.arange(len(context.cohort))
    widths = [(1, step.queries - 2), (2,)]
    return Vectors(
        (rows, [tuple(wild(context, rows, width, size) for width in block) for block in widths])
        for _ in range(2)
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    study=st.sampled_from(["default", "pure"]),
    parts=st.sampled_from([products, table, vectors]),
    size=st.sampled_from([0.1, 1, 30, 1e6, 1e300]),
    patient=st.sampled_from(sorted(set(TABLE.patient))),
)
def test_a_handler_that_does_not_clip_moves_a_sum_no_further_than_is_charged(
    study, parts, size, patient
):
    def handler(step, request, context):
        return lambda: parts(step, context, size)

    prepared, own = study_of(study), (TABLE.patient == patient).to_numpy()
    step, whole = reply(prepared, GradedVotes, handler, TABLE)
    moved = whole - reply(prepared, GradedVotes, handler, TABLE[~own])[1]
    assert_charged(step.release, moved)
    if Cohort(Records.load(TABLE), prepared.study, prepared.entropy).held_out[own].any():
        assert not moved.any()


@pytest.mark.parametrize("parts", [products, table, vectors])
def test_a_part_that_is_too_long_is_shortened_and_not_lost(parts):
    def handler(step, request, context):
        return lambda: parts(step, context, 30)

    one = TABLE.head(1).assign(pressure=120)
    alone, nobody = (
        reply(study_of("pure"), GradedVotes, handler, each)[1]
        for each in (one, one.assign(died=None))
    )
    step = study_of("pure").study.rounds[0]
    assert np.linalg.norm((alone - nobody).ravel(), step.norm) > 0.5 * CLIP


@pytest.mark.parametrize("patient", sorted(set(TABLE.patient))[:8])
def test_a_teacher_that_votes_often_and_heavily_is_counted_once(patient):
    def handler(step, request, context):
        """Every row casts its teacher's ballot, twice, and some answers do not exist."""
        teachers = context.cohort.teacher(5)
        answers = np.zeros((len(teachers), step.queries, step.heads), int)
        answers += np.bincount(teachers)[teachers, None, None] + np.arange(step.queries)[:, None]
        return lambda: Ballots([(teachers, answers % 7 - 1)] * 2, weight=1000)

    step, whole = reply(study_of("ensemble"), Votes, handler, TABLE)
    moved = whole - reply(study_of("ensemble"), Votes, handler, TABLE[TABLE.patient != patient])[1]
    assert moved.any()
    assert_charged(step.release, moved)


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        (Ballots([], 1), "not charged for Ballots"),
        (PrivateTeachers(b""), "not charged for PrivateTeachers"),
        (np.ones((1, 14), int), "not charged for ndarray"),
        (Products(lambda rows: (np.ones((len(rows), 2)), np.ones((len(rows), 3)))), "shape"),
        (Products(lambda rows: (np.ones((1, 1)), np.ones((1, 3)))), "shape"),
        (Products(lambda rows: (np.ones((len(rows), 1), "f4"),) * 2), "float64"),
    ],
)
def test_parts_that_the_step_is_not_charged_for_are_never_sent(parts, error):
    with pytest.raises((TypeError, ValueError), match=error):
        reply(study_of("default"), GradedVotes, lambda *_: lambda: parts, TABLE)


def test_an_unknown_step_is_an_error_for_everyone():
    with pytest.raises(RefusedError) as refused:
        handle(ClippedStep(kind="invented"), Request(b"", 0), None)
    assert refused.value.refusal == Refusal.NOT_PLANNED
    study = study_of("default").study
    with pytest.raises(ValueError, match="no step of kind 'invented'"):
        type(study)(**dict(study) | {"plan": [{"kind": "invented"}]})


def test_the_kernel_and_its_handlers_load_nothing_that_analysts_run():
    program = (
        "import sys, teacher_node.handlers, teacher_node.kernel.responder;"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "protocols" in loaded
    assert not {"student", "aggregator", "simulations", "torch"} & set(loaded)
