"""What one patient can change. With a seed the noise repeats, so two sums differ only in counts."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from learners import plugins
from learners.architecture import Architecture
from learners.estimators import training_set
from learners.examples import Examples, made_up
from learners.linear.fixed_point import snap_features
from learners.links import Softmax
from learners.networks.lookup import build
from learners.prediction import separate_logits
from learners.settings import teacher_training
from learners.teachers.linear import LinearTeachers
from learners.teachers.polling import poll_teachers
from protocols.batches import Subset
from protocols.privacy.noise import Entropy
from protocols.records.records import Records
from protocols.study.methods.exposure import ExposureStep
from protocols.study.request import Request
from protocols.study.steps import CLIP
from teacher_node.kernel.cohort import Cohort
from tests import cohorts
from tests.coded import coded, coded_pool
from tests.cohorts import Federation, altered, first_round, honest_requests, simulation, with_table

CPU = torch.device("cpu")


def hospitals(label=None):
    tables = {
        n: cohorts.patients(200, seed=at, visits=3, first_id=1000 * at) for at, n in enumerate("AB")
    }
    return {
        name: table.assign(died=label(table)) if label else table for name, table in tables.items()
    }


def outlier(table, rows=30):
    """A frequent visitor with wild values and an unheard-of ward, at the top of the file."""
    wild = table.head(rows).assign(patient="X", age=1e9, pressure=-1e9, ward="moon")
    return pd.concat([wild, table], ignore_index=True)


def three_classes(table):
    return np.where(table.died == 1, "dead", np.where(table.index % 3 == 0, "frail", "well"))


def findings(table):
    return np.where(table.died == 1, "dead|", "") + np.where(
        table.index % 3 == 0, "frail", "No Finding"
    )


STUDIES = {
    "default": {},
    "pure": {"delta": 0},
    "skellam": {"mechanism": "skellam"},
    "rank votes": {"votes": "rank", "warm_rounds": 0},
    "class votes": {"votes": "class"},
    "textbook": {"recipe": "textbook", "rounds": 1},
    "mlp teachers": {"teacher_model": "mlp", "votes": "rank", "warm_rounds": 1},
    "graded network": {"student_model": "mlp", "rounds": 1, "validation": 0.2},
    "dp-sgd": {"teachers": "dp-sgd", "rounds": 1, "warm_rounds": 1},
    "synthetic": {"queries": "synthetic"},
    "validation": {"validation": 0.4, "groups": ["sex"], "by_hospital": True},
    "a column": {"validate": "lactate", "rounds": None, "groups": ["sex"]},
    "a number": {"bounds": (0, 1), "validation": 0.4},
    "a time to an event": {"duration": "pressure", "horizons": 110, "validation": 0.4},
    "an exposure": {"exposure": "sex", "validation": 0.2},
    "an exposure and a number": {"exposure": "sex", "bounds": (0, 1)},
    "an exposure that changes, and a time": {
        "exposure": "ward",
        "contrasts": ["ward=medical,cardiac"],
        "duration": "pressure",
        "horizons": 110,
    },
    "competing events in rows of start and stop times": {
        "relabel": three_classes,
        "positive": "dead",
        "censored": "well",
        "entry": "age",
        "confirm": ["age"],  # A patient's rows overlap.
        "duration": "pressure",
        "horizons": 110,
        "exposure": "sex",
        "validation": 0.5,
    },
    "three classes": {"relabel": three_classes, "validation": 0.4},
    "graded findings": {"relabel": findings, "findings": "|"},
    "findings": {"relabel": findings, "findings": "|", "votes": "class"},
}


def assert_charged(release, moved):
    sizes = np.abs(moved).ravel().tolist()
    if hasattr(release, "l2_sensitivity"):
        assert sum(size**2 for size in sizes) <= release.l2_sensitivity**2
        assert sum(sizes) <= release.l1_sensitivity
    else:
        assert max(sizes) <= release.sensitivity
        assert np.abs(moved).sum(axis=-1).max() <= 2 * release.sensitivity
        assert sum(sizes) <= release.count * release.sensitivity


@pytest.mark.parametrize("options", STUDIES.values(), ids=STUDIES)
def test_one_patient_moves_no_release_by_more_than_is_charged(options):
    options = dict(options)
    tables = hospitals(options.pop("relabel", None))
    pool = cohorts.pool(visits=3).drop(columns=options.get("duration", []))
    prepared = simulation(tables, unlabeled=pool, **options)
    requests, table = honest_requests(prepared), tables["A"]
    dead = table[table.died.astype(str).str.contains("1|dead")].patient
    neighbours = [outlier(table), *(table[table.patient != each] for each in dead.unique()[:2])]
    base = Federation(prepared).without_cells()
    totals, votes_moved = [base.total(request) for request in requests], 0
    for neighbour in neighbours:
        other, sides = Federation(with_table(prepared, "A", neighbour)), set()
        for step, request, total in zip(prepared.study.plan, requests, totals, strict=True):
            moved = other.total(request) - total
            if not moved.any():
                continue
            sides.add(step.held_out)
            assert (moved == moved[0]).all(), "every copy moves alike"
            assert_charged(step.release, moved)
            votes_moved += step.is_round or "validate" in options
        assert len(sides) <= 1, "a patient is either held out or taught on, never both"
    assert votes_moved


@pytest.mark.parametrize("size", [None, 3, 3e38])
def test_one_patients_codes_and_words_move_no_release_by_more_than_is_charged(size):
    """Requests with a `size` are crafted, and the patient's part must then be theirs alone."""
    table = coded(300)
    wild = coded(40, seed=1).assign(patient=-1, note=" ".join(table.note) + "\0\ud7ff", died=1)
    prepared = simulation(
        {"A": table, "B": table},
        unlabeled=coded_pool(),
        text="note",
        epsilon=30,
        mechanism="skellam",
    )
    requests, rng = honest_requests(prepared), np.random.default_rng(0)
    tables = (
        table,
        pd.concat([table[:7], wild, table[7:]]),
        table[:99],
        pd.concat([wild, table[:99]]),
    )
    base, more, fewer, other = (Federation(with_table(prepared, "A", each)) for each in tables)
    base.without_cells()
    for step, request in zip(prepared.study.plan, requests, strict=True):
        if not (step.kind.startswith("token") or step.is_round):
            continue
        crafted = {
            name: (size * rng.uniform(-1, 1, own.shape)).astype(np.float32)
            for name, own in Request.from_bytes(request).content.items()
            if size and name in ("queries", "axes", "scale", "student", "learnt/token weights")
        }
        request = altered(request, **crafted)
        moved = more.total(request) - base.total(request)
        assert moved.any() or size
        assert_charged(step.release, moved)
        assert (moved == other.total(request) - fewer.total(request)).all()


def test_without_ids_one_row_moves_one_teacher_even_among_identical_rows():
    table = cohorts.patients(40).drop(columns="patient").sample(400, replace=True, random_state=0)
    tables = {"A": table, "B": cohorts.patients(300, seed=1).drop(columns="patient")}
    prepared = simulation(
        tables, unlabeled=cohorts.pool().drop(columns="patient"), patient=None, votes="class"
    )
    request = first_round(prepared)
    total = Federation(prepared).total(request)
    for row in np.flatnonzero(table.died)[:3]:
        fewer = table.iloc[np.arange(len(table)) != row]
        assert (
            np.abs(Federation(with_table(prepared, "A", fewer)).total(request) - total).max() == 1
        )
    cohort = Cohort(Records.load(table), prepared.study, Entropy.for_simulation(0))
    assert len(set(cohort.teacher(200))) > 150


def test_without_ids_one_row_moves_one_count_of_a_group_that_is_no_feature():
    table = cohorts.patients(20).drop(columns="patient").sample(400, replace=True, random_state=0)
    table["sex"] = np.random.default_rng(0).choice(["F", "M"], len(table))
    prepared = simulation(
        {"A": table, "B": table},
        unlabeled=cohorts.pool().drop(columns="patient"),
        patient=None,
        validation=0.3,
        groups=["sex"],
        ignore=["sex"],
        confirm=["*"],
    )
    request = honest_requests(prepared)[-1]
    total = Federation(prepared).total(request)
    others = (
        with_table(prepared, "A", table.iloc[np.arange(400) != row]) for row in range(0, 400, 16)
    )
    moves = [(Federation(each).total(request) - total)[0] for each in others]
    assert max(move.reshape(3, -1).any(axis=1).sum() for move in moves) == 1
    assert 0.9 * CLIP < max(np.linalg.norm(move) for move in moves) <= CLIP


def test_without_ids_removing_a_twin_row_leaves_the_others_in_their_order():
    table = cohorts.patients(40).drop(columns="patient").sample(400, replace=True, random_state=0)
    unlabeled = cohorts.pool().drop(columns="patient")
    study = simulation({"A": table, "B": table}, unlabeled=unlabeled, patient=None).study

    def taught(rows):
        cohort = Cohort(Records.load(rows), study, Entropy.for_simulation(0))
        return cohort.teacher(2**62)[cohort.taught()].tolist()

    whole, fewer = taught(table), taught(table[1:])
    assert len(fewer) == 399 and fewer == [each for each in whole if each in fewer]


def test_a_patients_teacher_depends_on_their_id_and_the_hospitals_key_alone():
    study, table = simulation().study, cohorts.patients(200, visits=4)

    def teachers(rows, seed):
        dealt = Cohort(Records.load(rows), study, Entropy.for_simulation(seed)).teacher(50)
        return pd.Series(dealt).groupby(rows.patient.to_numpy()).agg(set)

    whole, part = teachers(table, 0), teachers(table.sample(100, random_state=0), 0)
    assert (whole.map(len) == 1).all()
    assert (whole[part.index] == part).all()
    assert (teachers(table, 1) == whole).mean() < 0.1


@pytest.mark.parametrize("relabel", [None, three_classes])
@pytest.mark.parametrize("size", [3, 1e7, 3e38])
def test_crafted_weights_and_queries_cannot_make_one_patient_move_another(size, relabel):
    """A row's place in every product changes when an earlier patient is removed."""
    prepared = simulation(hospitals(relabel), epsilon=30, rounds=3)
    *_, request = (
        each
        for each, step in zip(honest_requests(prepared), prepared.study.plan, strict=True)
        if step.is_round
    )
    content, rng = Request.from_bytes(request).content, np.random.default_rng(0)
    crafted = altered(
        request,
        **{
            name: (size * rng.uniform(-1, 1, content[name].shape)).astype(np.float32)
            for name in ("student", "queries", "expansion/pairs")
            if name in content
        },
    )
    table = prepared.data.hospitals["A"].table
    first = table.patient == table.patient[0]
    whole, rest, alone, none = (
        Federation(with_table(prepared, "A", each)).total(crafted)
        for each in (table, table[~first], table[first], table.head(1).assign(died=None))
    )
    assert (alone != none).any() and (whole - rest == alone - none).all()
    assert_charged(prepared.study.rounds[-1].release, whole - rest)


@pytest.mark.parametrize("size", [0.3, 1e7, 3e38])
def test_crafted_fits_of_the_exposure_cannot_make_one_patient_move_another(size):
    prepared, rng = simulation(hospitals(), exposure="sex"), np.random.default_rng(0)
    table, steps = prepared.data.hospitals["A"].table, prepared.study.plan
    first = table.patient == table.patient[0]
    federations = [
        Federation(with_table(prepared, "A", each))
        for each in (table, table[~first], table[first], table.head(1).assign(died=None))
    ]
    moved = set()
    for step, request in zip(steps, honest_requests(prepared), strict=True):
        if not isinstance(step, ExposureStep):
            continue
        content = Request.from_bytes(request).content
        names = content.keys() & {"student", "weights", "offsets", "curvature", "scales"}
        crafted = altered(
            request,
            **{
                name: (size * rng.uniform(-1, 1, content[name].shape)).astype(np.float32)
                for name in sorted(names)
            },
        )
        whole, rest, alone, none = (each.total(crafted) for each in federations)
        assert (whole - rest == alone - none).all()
        assert_charged(step.release, whole - rest)
        if (alone != none).any():
            moved.add(step.kind)
    assert len(moved) == 6 or size > 1e38  # at which parts overflow, and are dropped


@pytest.mark.parametrize("size", [3, 1e7, 3e38])
def test_a_crafted_network_cannot_make_one_patient_move_another(size):
    prepared = simulation(hospitals(), student_model="mlp", rounds=1)
    steps, rng = prepared.study.plan, np.random.default_rng(0)
    request = honest_requests(prepared)[max(at for at, step in enumerate(steps) if step.is_round)]
    crafted = altered(
        request,
        **{
            name: (size * rng.uniform(-1, 1, values.shape)).astype(np.float32)
            for name, values in Request.from_bytes(request).content.items()
            if name.startswith(("student/hidden", "student/output", "judging"))
        },
    )
    table = prepared.data.hospitals["A"].table
    first = table.patient == table.patient[0]
    whole, rest, alone, none = (
        Federation(with_table(prepared, "A", each)).total(crafted)
        for each in (table, table[~first], table[first], table.head(1).assign(died=None))
    )
    assert (rest != none).any() or size > 1e38  # at which every vote overflows, and is dropped
    assert (whole - rest == alone - none).all()
    assert_charged(prepared.study.rounds[-1].release, whole - rest)


def test_a_request_that_breaks_one_patients_teacher_gets_a_normal_reply():
    prepared = simulation(votes="class")
    request, table = first_round(prepared), prepared.data.hospitals["A"].table
    basis = Request.from_bytes(request).content["basis"].copy()
    gap = 1 + prepared.study.encoding.names.index("lactate is missing")
    basis[gap] = 1e30  # overflows for any teacher with a gap in that column
    crafted, whole = altered(request, basis=basis), table.dropna()
    tables = whole, pd.concat([table[table.lactate.isna()].head(1), whole])
    totals = [Federation(with_table(prepared, "A", each)).total(crafted) for each in tables]
    assert np.abs(totals[0] - totals[1]).max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"votes": "rank", "warm_rounds": 0},
        {"votes": "class"},
        {"teacher_model": "mlp", "votes": "rank", "warm_rounds": 0},
    ],
)
def test_empty_teachers_abstain(options, monkeypatch):
    prepared = simulation(**options)
    request = first_round(prepared)
    monkeypatch.setattr(
        "protocols.study.methods.ensemble.noise_share", lambda _, size, *__: np.zeros(size, int)
    )
    for name, records in prepared.data.hospitals.items():
        prepared = with_table(prepared, name, records.table.query("died == 1").head(1))
    assert Federation(prepared).total(request).sum(axis=-1).max() == 3


def test_removing_a_patient_leaves_every_other_fitted_teachers_last_bits_alone():
    rng = np.random.default_rng(0)
    features = snap_features(rng.standard_normal((700, 101), np.float32))
    truth, teacher = np.eye(5, dtype=bool)[rng.integers(5, size=700)], rng.integers(60, size=700)
    teacher[:30] = 7  # too long for its place in a stack
    arrays = np.zeros((5, 102)), rng.standard_normal((102, 102)) / 10, features[:50]

    def each_teachers_logits(rows):
        stack = LinearTeachers(features[rows], truth[rows], teacher[rows], teachers=60, device=CPU)
        polls = stack.logits(*arrays, usual_rows=11, link=Softmax(5))
        return {logits.tobytes() for poll in polls for logits in poll.logits}

    everyone = each_teachers_logits(np.arange(700))
    assert len(everyone) == 60
    for removed in (np.arange(30), *np.arange(30, 50)[:, None], np.flatnonzero(teacher == 3)):
        assert len(everyone - each_teachers_logits(np.delete(np.arange(700), removed))) == 1


def test_teachers_vote_alike_whether_a_cohort_is_small_enough_to_hold_or_is_streamed():
    """These weights overflow on a row of zeros, and on no patient's."""
    rng, model = np.random.default_rng(0), Architecture(name="mlp", input_shape=(3,), outputs=2)
    rows, start = rng.random((40, 3), np.float32), model.spec.initial_weights(model, 0)
    rows[:, 0], start["hidden.weight"][0], start["hidden.bias"][0] = 1, (-1e30, 0, 0), 5e29
    start["output.weight"][:, 0] = 1e30
    training = teacher_training(model, rows=30, head_start=True, seed=0)

    def logits(inputs):
        examples = Examples(inputs=inputs, targets=np.arange(40) // 20, teacher=np.arange(40) % 4)
        polls = poll_teachers(model, examples, training, rows, teachers=4, device=CPU, start=start)
        return np.concatenate([poll.logits for poll in polls])

    held = logits(rows)
    assert len(held) == 4
    np.testing.assert_array_equal(logits(Subset(rows, np.arange(40))), held)


class MixesRows(torch.nn.Linear):
    def forward(self, rows):
        if (rows[:, 0] == 9).any():
            raise ValueError("a patient's value")
        return super().forward(rows + rows.mean(0))


@pytest.mark.parametrize(
    ("name", "shape"), [("mlp", (33,)), ("grud", (6, 11)), ("cnn1d", (24, 11)), ("mixes", (5,))]
)
def test_a_students_score_for_one_row_owes_nothing_to_the_others(name, shape, monkeypatch):
    monkeypatch.setitem(plugins._registered, "mixes", lambda _: MixesRows(5, 2))
    model = Architecture(name=name, input_shape=shape, outputs=2, variables=3)
    network = build(model, CPU)
    rows = np.random.default_rng(0).random((131, *shape), np.float32)
    rows[5, 0], keys = 9, np.random.default_rng(1).integers(2**32, size=len(rows))
    whole, fewer = (
        separate_logits(
            model, network.export(network.start), rows[first:], keys[first:], device=CPU
        )
        for first in (0, 1)
    )
    np.testing.assert_array_equal(whole[1:], fewer)
    assert np.isnan(whole).any(axis=1).sum() == (name == "mixes")


def test_an_estimators_score_for_one_row_owes_nothing_to_the_others(monkeypatch):
    fits = []

    class Picky(LogisticRegression):
        def fit(self, *rows, **options):
            fits.append(self)
            return super().fit(*rows, **options)

        def predict_proba(self, rows):
            if (rows[:, 0] == 9).any():
                raise ValueError("a patient's value")
            return super().predict_proba(rows) + np.arange(len(rows))[:, None] / 1e6  # as rounding

    monkeypatch.setitem(plugins._registered, "picky", lambda _: Picky())
    model, rng = Architecture(name="picky", input_shape=(5,), outputs=2), np.random.default_rng(0)
    examples = made_up(model, 10)
    weights = training_set(examples, examples.target_matrix(model), np.arange(30), 0)
    rows, keys = rng.random((131, 5), np.float32), rng.integers(2**32, size=131)
    rows[0, 0] = 9
    whole, fewer = (
        separate_logits(model, weights, rows[first:], keys[first:], device=CPU) for first in (0, 1)
    )
    np.testing.assert_array_equal(whole[1:], fewer)
    assert np.isnan(whole[0]).all() and np.isfinite(fewer).all() and len(fits) == 2
