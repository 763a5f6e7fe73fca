"""What is exported agrees with `predict`, in engines and on records that the self-check never saw."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import fedpate
from learners.linear.expansion import Expansion
from learners.model import Model
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category, Number
from protocols.records.select.cohort import CohortRules
from protocols.records.settings import LocalColumn
from student.export import computation
from tests.cohorts import CAUSES, competing, patients, pool, stays, timed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STORED = Path(__file__).parents[1] / "formats/1"
WARD, AGE = 'ward"; DROP TABLE records; --', "patient's {age}"
WARDS = ("St. Mary's", 'the "annex"', "Ψυχιατρική", "Straße 1", "a{0}\\b", "50% [x]", "")
CELLS = {
    AGE: ["17", "44.4", "61.25", "1e2", "-3", "999", "", "NA", "pending", "5-7", "1.2.3", ".5"],
    WARD: [
        *WARDS,
        " st.  mary's. ",
        "ΨΥΧΙΑΤΡΙΚΉ",
        "STRASSE 1",
        "n/a",
        "-",
        "Ward B",
        "未知",
        "yes",
    ],
    "smoker": ["1", "0", "1.0", "TRUE", "No", "", "ex"],
    "code": ["250", "250.0", "250.00", "250.000", "428.0", "428", "V10", ""],
    "open": ["3", "12.5", "", "high", "Low", "x9"],
}
COLUMNS = (
    Number(
        name=AGE, knots=(20, 50, 90), levels=(-2, 0.1, 1.7), bend=True, gap=True, missing=("999",)
    ),
    Category(name=WARD, categories=WARDS, buckets=4, missing=("-",)),
    Category(name="smoker", categories=("no", "yes")),
    Category(name="code", categories=("250.00", "250", "250.0", "428.0"), buckets=2),
    Number(name="open", knots=(0, 20), levels=(-1, 1), gap=True, buckets=3),
)


@pytest.fixture(scope="module")
def run():
    return fedpate.simulate(patients(), pool=pool(), label="died", patient="patient", seed=0)


def drawn(cells, rows=600):
    generator = np.random.default_rng(1)
    return pd.DataFrame({name: generator.choice(own, rows) for name, own in cells.items()})


def with_columns(student, columns, **changes):
    """A student of these columns with random weights, splines and pairs among them."""
    encoding, generator = Encoding(columns=columns), np.random.default_rng(0)
    count = len(encoding.names)
    architecture = student.model.architecture.model_copy(update={"input_shape": (count,)})
    scores = generator.normal(0, 0.5, (3, count + 1)).astype(np.float32)
    expansion = Expansion({0: np.array([-1.5, -0.5, 0, 1.5], np.float32)}, scores)
    rows = generator.normal(0, 0.4, (architecture.outputs, 1 + count + expansion.size))
    student = replace(student, weights=Model.linear(architecture, rows, expansion).weights)
    return student.with_description(encoding=encoding, architecture=architecture, **changes)


def predicted(student, table):
    """As `predictions`, without its complaints about words among numbers."""
    scores = student.model.scores_of(partial(student.encoder.inputs, student.read(table)))
    return student.task.predictions(scores, student.description.calibration).select_dtypes("number")


def in_sqlite(query, table):
    with closing(sqlite3.connect(":memory:")) as database:
        table.to_sql("records", database, index=False)
        return pd.read_sql(query, database)


def in_duckdb(query, table):
    with duckdb.connect() as database:
        return database.register("records", table).execute(query).df()


def in_onnxruntime(path, table):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feed = {
        each.name: table[each.name].astype("str").fillna("").to_numpy(object)
        if each.type == "tensor(string)"
        else pd.to_numeric(table[each.name], errors="coerce").to_numpy(float)
        for each in session.get_inputs()
    }
    names = [each.name for each in session.get_outputs()]
    return pd.DataFrame(dict(zip(names, session.run(None, feed), strict=True)))


def assert_agrees_everywhere(student, table, folder):
    expected = predicted(student, table)
    fedpate.export(student, folder / "s.sql", format="sql")
    fedpate.export(student, folder / "s.onnx", format="onnx")
    query = (folder / "s.sql").read_text("utf-8")
    found = (
        in_sqlite(query, table),
        in_duckdb(query, table),
        in_onnxruntime(folder / "s.onnx", table),
    )
    for each in found:
        pd.testing.assert_frame_equal(each, expected, atol=1e-9, rtol=0)
    return query


def test_the_default_student_agrees_on_typed_columns_with_gaps(run, tmp_path):
    table = patients(3000, seed=5).replace({"ward": {"surgical": "day unit"}})
    query = assert_agrees_everywhere(run.student, table, tmp_path)
    assert query.startswith("SELECT")
    with pytest.raises(pd.errors.DatabaseError, match="no such column"):
        in_sqlite(query, table.drop(columns="age"))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (timed, {"label": "died", "duration": "days", "horizons": [7.5, 30]}),
        (competing, {"label": "died", "duration": "days", "horizons": [7.5, 30]} | CAUSES),
        (stays, {"label": "stay", "bounds": (0, 200)}),
    ],
)
def test_a_time_to_an_event_and_a_number_agree(make, options, tmp_path):
    tables = {"A": make(patients()), "B": make(patients(first_id=5000, seed=1))}
    run = fedpate.simulate(tables, pool=pool(), patient="patient", seed=0, rounds=3, **options)
    assert_agrees_everywhere(run.student, patients(1000, seed=5), tmp_path)


@pytest.mark.parametrize("classes", [2, 3])
def test_any_name_or_spelling_stays_text_and_agrees(run, tmp_path, classes):
    student = run.student if classes == 2 else fedpate.load_student(STORED / "students/classes")
    assert_agrees_everywhere(with_columns(student, COLUMNS), drawn(CELLS), tmp_path)


def test_formulas_and_a_hospitals_mappings_are_inside(run, tmp_path):
    derive = {
        "bmi": "kg / metres ** 2",
        "score": "log(age - 35) - sqrt(abs(66 - age)) * exp(-metres) + (66 - age) ** 3 / 1e4",
        "frail": "age > 70 and not (sex == 'F' or max(kg, 60) >= 80) or sex in ['X']",
        "band": "'old' if age > 60 else 'young' if present(sex) else 'other'",
    }
    columns = (
        Number(name="bmi", knots=(15, 40), levels=(-2, 2), gap=True),
        Number(name="age", knots=(20, 90), levels=(-2, 2), missing=("999",)),
        Number(name="score", knots=(-3, 6), levels=(-2, 2), gap=True),
        Category(name="frail", categories=("0", "1")),
        Category(name="band", categories=("old", "young"), buckets=2),
    )
    rules = {"cohort": CohortRules(derive=derive), "missing": {"age": ("999",)}}
    reading = run.student.description.reading.model_copy(update=rules)
    mappings = {
        "kg": LocalColumn(source="pounds", multiply=0.4536, missing=("0",)),
        "sex": LocalColumn(source="gender", codes={"1": "M", "2": "F"}),
    }
    student = replace(with_columns(run.student, columns, reading=reading), columns=mappings)
    cells = {
        "pounds": ["120", "181.5", "260", "0", ""],
        "metres": ["1.6", "1.83", "0", ""],
        "age": ["35", "66", "81", "999", ""],
        "gender": ["1", "2", "x", ""],
    }
    assert_agrees_everywhere(student, drawn(cells), tmp_path)


def test_a_formula_that_cannot_be_exported_is_asked_for(run, tmp_path):
    rules = CohortRules(derive={"age": "days(admitted - born) / 365"})
    reading = run.student.description.reading.model_copy(update={"cohort": rules})
    done = fedpate.export(
        run.student.with_description(reading=reading), tmp_path / "s", format="sql"
    )
    assert done.underived == ("age",)
    assert "born" not in done.inputs


def test_a_format_1_student_gives_the_risks_that_it_gave(cli):
    table = pd.read_csv(STORED / "records.csv", keep_default_na=False, na_values=[""])
    assert (
        cli("export", STORED / "logistic", "--format", "sql", "--out", "s.sql", "--keep", "mlp")[0]
        == 0
    )
    found = in_sqlite(Path("s.sql").read_text("utf-8"), table)
    assert list(found) == ["mlp", "p_0", "p_1"]
    assert found["p_1"].to_numpy() == pytest.approx(table["logistic"], abs=1e-5)
    assert cli("export", STORED / "mlp", "--out", "s.onnx")[0] == 0
    assert in_onnxruntime("s.onnx", table)["p_1"].to_numpy() == pytest.approx(
        table["mlp"], abs=1e-5
    )
    assert b"site-packages" not in Path("s.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "kind", "is_sql"),
    [("s.ONNX", None, False), ("s.sql", None, True), ("s", None, True), ("s.onnx", "sql", True)],
)
def test_the_format_follows_the_suffix_unless_it_is_given(tmp_path, name, kind, is_sql):
    fedpate.export(fedpate.load_student(STORED / "logistic"), tmp_path / name, format=kind)
    assert (b"SELECT" in (tmp_path / name).read_bytes()) == is_sql


def test_a_network_that_corrects_a_linear_student_is_added_to_it(tmp_path):
    base, student = (fedpate.load_student(STORED / name) for name in ("logistic", "mlp"))
    table = pd.read_csv(STORED / "records.csv")
    both = replace(student, weights=student.model.correcting(base.model, 0.4).weights)
    fedpate.export(both, tmp_path / "s.onnx", format="onnx")
    found = in_onnxruntime(tmp_path / "s.onnx", table)
    pd.testing.assert_frame_equal(found, predicted(both, table), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["series", "grud", "images"])
def test_students_of_events_and_images_run_in_onnxruntime(name, tmp_path):
    folder = STORED / "students"
    student, path = fedpate.load_student(folder / name), tmp_path / "s.onnx"
    given = (
        {"records": STORED / "inputs/images.npz"}
        if student.description.encoding.images
        else {"records": STORED / "inputs/stays.csv", "events": STORED / "inputs/events.csv"}
    )
    outputs = fedpate.export(student, path, format="onnx").outputs
    found = onnxruntime.InferenceSession(path).run(
        None, fedpate.onnx_inputs(student, path, **given)
    )
    expected = pd.read_csv(folder / f"{name}.csv")[list(outputs)]
    assert np.column_stack(found) == pytest.approx(expected.to_numpy(), abs=1e-3)


def test_an_export_that_disagrees_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(computation, "interp", lambda value, *_: value * 0)
    for kind in ("sql", "onnx"):
        with pytest.raises(fedpate.InputError, match="Nothing was written"):
            fedpate.export(run.student, tmp_path / "s", format=kind)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("student", "options", "cause"),
    [
        ("mlp", ["--format", "sql", "--out", "s"], "Use --format onnx"),
        ("logistic", ["--format", "pmml", "--out", "s"], "Choose sql or onnx"),
        ("logistic", ["--dialect", "db2", "--out", "s"], "Choose from sqlite, duckdb, postgres"),
        ("logistic", ["--format", "onnx", "--dialect", "mysql", "--out", "s"], "for --format sql"),
        ("logistic", ["--format", "sql", "--out", "mine"], "already exists"),
        ("logistic", ["--format", "sql", "--out", "s", "--keep", "P_1"], "that the query computes"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(cli, student, options, cause):
    Path("mine").write_text("mine")
    status, _, error = cli("export", STORED / student, *options)
    assert (status, cause in error) == (1, True)
    assert {each.name: each.read_text() for each in Path().iterdir()} == {"mine": "mine"}
