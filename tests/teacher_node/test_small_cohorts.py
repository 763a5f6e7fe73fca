"""A study's formulas can select one patient or none. Neither a failure nor a delay may tell which."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import fedpate
from learners.engine import plain
from learners.engine.optimizer import optimize
from learners.networks.places import Places
from protocols.observer import Observer
from protocols.study.request import Request
from protocols.study.settings import Settings
from simulations.preparing import prepare
from teacher_node.data_checks import check_records, leaking_columns
from teacher_node.handlers import handle
from teacher_node.kernel import pacing
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.responder import Responder
from teacher_node.site.review import _point_out_sizes
from tests import cohorts
from tests.coded import coded, coded_pool
from tests.cohorts import Federation, first_round

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(count, seed):
    return cohorts.patients(count, seed=seed, visits=2, first_id=1000 * seed)


def images(count, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(count, 32, 32), dtype=np.uint8)
    return fedpate.image_records(
        pixels, died=np.arange(count) % 2, patient=1000 * seed + np.arange(count)
    )


def study_of(kind, **options):
    make, count = (images, 20) if kind == "images" else (table, 60)
    records, pool = {"A": make(count, 0), "B": make(count, 1)}, make(count, 2)
    pool, events = pool.without("died") if kind == "images" else pool.drop(columns="died"), None
    if "pressure" in options.values():
        pool = pool.drop(columns="pressure")
    if kind == "events":
        records = {name: each.drop_duplicates("patient") for name, each in records.items()}
        pool = pool.drop_duplicates("patient")
        ids = pd.concat([*records.values(), pool]).patient.repeat(3)
        pulse = np.random.default_rng(0).normal(80, 15, len(ids))
        events = pd.DataFrame({"patient": ids, "hours": np.arange(len(ids)) % 3, "pulse": pulse})
        options["window"] = 4
    stated = {"label": "died", "patient": "patient", "seed": 0, "rounds": 1, "validation": 0.3}
    settings = Settings().with_options(**stated | options)
    return prepare(settings, Observer(), records=records, pool=pool, events=events)


def selecting(prepared, **rows):
    """As if the study's formulas had kept only these rows at each hospital."""
    hospitals = {
        name: replace(records.take(np.array(rows[name], int)), unfiltered=records)
        for name, records in prepared.data.hospitals.items()
    }
    return replace(prepared, data=replace(prepared.data, hospitals=hospitals))


STUDIES = [
    ("table", {"groups": ["sex"], "rounds": 3}),
    ("table", {"delta": 0}),
    ("table", {"patient": None, "ignore": ["patient"], "confirm": ["patient"]}),
    ("table", {"queries": "synthetic"}),
    ("table", {"label": "pressure", "bounds": (40, 220), "ignore": ["died"]}),
    ("table", {"duration": "pressure", "horizons": [100]}),
    ("table", {"votes": "rank"}),
    ("table", {"votes": "class", "patient": None, "ignore": ["patient"], "confirm": ["patient"]}),
    ("table", {"recipe": "textbook"}),
    ("table", {"student_model": "mlp"}),
    *(("table", {"teacher_model": model}) for model in ("mlp", "stump")),
    ("table", {"teacher_model": "mlp", "votes": "class"}),
    ("table", {"teachers": "dp-sgd"}),
    ("events", {}),
    *(("events", {"teacher_model": model}) for model in ("grud", "cnn1d")),
    ("events", {"teacher_model": "cnn1d", "teachers": "dp-sgd"}),
    ("images", {}),
    ("images", {"votes": "class"}),
    ("images", {"teacher_model": "cnn"}),
    ("images", {"teacher_model": "cnn", "teachers": "dp-sgd", "student_model": "logistic"}),
    ("images", {"backbone": "densenet121"}),
    ("images", {"teacher_model": "densenet121", "student_model": "logistic"}),
]


@pytest.mark.parametrize(("kind", "options"), STUDIES, ids=str)
def test_every_model_answers_for_a_cohort_of_none_and_of_one(
    kind, options, clock, request, monkeypatch
):
    fedpate.register_model("stump", lambda _: DecisionTreeClassifier(max_depth=2))
    if "densenet121" in options.values():
        monkeypatch.setenv("FEDPATE_DENSENET121", str(request.getfixturevalue("densenet_folder")))
        monkeypatch.setattr(
            plain, "optimize", lambda *a, **named: optimize(*a, **named | {"steps": 1})
        )
    prepared = selecting(study_of(kind, **options), A=[], B=[0])
    study = prepared.study
    for records in prepared.data.hospitals.values():
        assert check_records(records, study).faults + leaking_columns(records, study) == []
    federation = Federation(prepared).without_cells()
    if not {"densenet121", "dp-sgd"} & set(map(str, options.values())):  # which would take long
        hospital = federation.hospitals["A"]
        hospital._made_up = pacing.made_up_cohort(study, prepared.entropy, patients=10, rows=0)
    participation = federation.run().privacy.participation
    assert [each.lost for each in participation] == [False] * len(study.plan)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in sleep, and where a test says so."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def responder(own, hide_time):
    return Responder(
        own.study,
        Cohort(own.data.hospitals["A"], own.study, own.entropy),
        handler=handle,
        key=own.key("A"),
        ledger=Federation(own).ledgers["A"],
        entropy=own.entropy,
        device="cpu",
        hide_time=hide_time,
    )


def timed(own, request, clock, hide_time):
    """The seconds that hospital A takes to reply."""
    hospital, clock.now = responder(own, hide_time), 0.0
    hospital.answer(request)
    return round(clock.now, 6)


def test_a_reply_leaves_at_the_same_moment_whoever_is_selected(clock):
    class Slow(DecisionTreeClassifier):
        def fit(self, *rows, **options):
            clock.sleep(0.3)
            return super().fit(*rows, **options)

    fedpate.register_model("slow", lambda _: Slow(max_depth=2))
    prepared = study_of("table", teacher_model="slow", patients_per_teacher=10, validation=0)
    request, everyone = first_round(prepared), range(len(prepared.data.hospitals["A"]))
    dead = prepared.data.hospitals["A"].table.died.to_numpy()

    def seconds(rows, hide_time):
        return timed(selecting(prepared, A=rows, B=[]), request, clock, hide_time)

    selections = [[], [dead.argmax()], everyone[:30], everyone]
    assert len({seconds(rows, hide_time=False) for rows in selections}) > 2
    assert [seconds(rows, hide_time=True) for rows in selections] == pytest.approx([8] * 4)
    sure = cohorts.altered(request, **{"linear/output.bias": np.float32([6, -6])})
    assert timed(prepared, sure, clock, hide_time=True) == pytest.approx(8)


@pytest.mark.parametrize(("pool_note", "warned"), [(None, False), ("Well.", True)])
def test_a_hospital_is_told_if_its_notes_are_longer_than_the_rehearsals(pool_note, warned):
    pool = coded_pool().assign(note=pool_note) if pool_note else coded_pool()
    prepared = cohorts.simulation({"A": coded(300), "B": coded(300)}, unlabeled=pool, text="note")
    site, observer = SimpleNamespace(config=SimpleNamespace(patients=300, rows=None)), Observer()
    for rows in (np.arange(0), np.arange(300)):
        cohort = Cohort(prepared.data.hospitals["A"].take(rows), prepared.study, prepared.entropy)
        _point_out_sizes(site, prepared.study, cohort, observer)
    assert any("`rows`" in each for each in observer.notices) == warned


def test_no_query_gives_a_teacher_unbounded_rows(clock):
    """Some solvers never return from rows that are not finite."""
    largest = []

    class Watched(DecisionTreeClassifier):
        def fit(self, rows, labels):
            largest.append(np.abs(rows).max())
            return super().fit(rows, labels)

    fedpate.register_model("watched", lambda _: Watched(max_depth=2))
    prepared = study_of("table", teacher_model="watched")
    request = first_round(prepared)
    queries = np.sign(Request.from_bytes(request).content["queries"]) * np.float32(1e37)
    largest.clear()
    timed(prepared, cohorts.altered(request, queries=queries), clock, hide_time=False)
    assert np.max(largest) < 1_000


def test_a_reply_leaves_at_the_same_moment_whether_or_not_a_patient_is_in_the_file(
    clock, monkeypatch
):
    """A patient who is alone in their group of row counts costs DP-SGD batches of their own."""
    tables = Places.tables

    def slow(*arguments, **options):
        for table in tables(*arguments, **options):
            clock.sleep(0.01 * len(table))
            yield table

    monkeypatch.setattr(Places, "tables", slow)
    others = cohorts.patients(12)
    frequent = pd.concat([others.head(1).assign(patient="X")] * 9)
    options = {"teachers": "dp-sgd", "recipe": "textbook", "rounds": 1}
    prepared = cohorts.simulation({"A": others, "B": cohorts.patients(60, seed=1)}, **options)
    request = cohorts.honest_requests(prepared)[0]

    def seconds(records, hide_time):
        own = cohorts.with_table(prepared, "A", records)
        return timed(own, request, clock, hide_time)

    files = others, pd.concat([others, frequent])
    assert len({seconds(each, hide_time=False) for each in files}) == 2
    assert len({seconds(each, hide_time=True) for each in files}) == 1


def test_one_patient_does_not_decide_whether_inputs_are_held_or_streamed(monkeypatch):
    prepared = study_of("events", teacher_model="cnn1d")
    one, two = (responder(selecting(prepared, A=rows, B=[]), True) for rows in ([0], [0, 1]))
    monkeypatch.setattr("protocols.batches.MAX_HELD_BYTES", one._cohort.inputs("cnn1d").nbytes)
    one = responder(selecting(prepared, A=[0], B=[]), True)
    found = (each.inputs("cnn1d") for each in (one._cohort, two._cohort, one._made_up))
    assert not any(isinstance(each, np.ndarray) for each in found)


def test_no_sample_is_so_small_that_the_rehearsal_reads_nothing():
    prepared = study_of("table")
    made_up = pacing.made_up_cohort(prepared.study, prepared.entropy, patients=400, rows=0)
    step = prepared.study.plan[0].model_copy(update={"sample": 1e-9})
    assert len(made_up) > 400 and len(made_up.asked(step)) >= pacing.MIN_PATIENTS


def test_a_failure_and_an_overrun_are_held_back_too(clock, caplog):
    with pytest.raises(ZeroDivisionError):
        pacing.paced(lambda: 1 / 0, lambda: clock.sleep(0.01))
    assert clock.now == pytest.approx(pacing.MIN_SECONDS) and not caplog.text
    clock.now = 0.0
    pacing.paced(lambda: clock.sleep(5), lambda: clock.sleep(1))
    assert clock.now == 8 and "later than its public time" in caplog.text
