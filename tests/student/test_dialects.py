"""Each database's SQL agrees with `predict`: in its own server, or else as SQLGlot reads it."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlglot
from sqlglot import exp

import fedpate
from protocols.records.encode.table import Number
from student.export.computation import computation
from student.export.dialects import DIALECTS
from student.export.sql import to_sql
from tests.cohorts import patients, pool, timed
from tests.databases import SERVERS, NotInstalledError, QueryError
from tests.student import test_export
from tests.student.test_export import AGE, CELLS, COLUMNS, STORED, drawn, predicted, with_columns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AS_LABORATORIES_WRITE = [
    ">89",
    "< 21",
    "45 %",
    "33,5",
    "1,234",
    "1,234.5",
    "−4",
    "85+",
    "80 or older",
]
TABLE = drawn(
    CELLS | {AGE: [*CELLS[AGE], *AS_LABORATORIES_WRITE, "inf", "1e999", "2E300", "4e-200", None]}
)


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as running:

        @cache
        def server(dialect):
            try:
                return running.enter_context(SERVERS[dialect]())
            except NotInstalledError as error:
                pytest.skip(str(error))

        yield server


@pytest.fixture(scope="module")
def student():
    """Its names and categories hold quotes, backslashes and SQL."""
    return with_columns(fedpate.load_student(STORED / "students/classes"), COLUMNS)


def query_of(student, dialect, keep=()):
    return to_sql(computation(student), DIALECTS[dialect], keep)


def assert_agrees(found, student, table):
    expected = predicted(student, table)
    np.testing.assert_allclose(found.to_numpy(float), expected.to_numpy(float), atol=1e-9, rtol=0)


def assert_agrees_in(server, dialect, student, table):
    server.load(table.assign(Place=np.arange(len(table))))
    found = server.query(query_of(student, dialect, ["Place"]))
    assert found["Place"].tolist() == server.query("SELECT * FROM records")["Place"].tolist()
    assert_agrees(found.set_index("Place").sort_index(), student, table)


@pytest.mark.parametrize("dialect", ["sqlite", "duckdb"])
def test_any_cell_in_an_embedded_database(student, dialect):
    run = getattr(test_export, f"in_{dialect}")
    assert_agrees(run(query_of(student, dialect), TABLE), student, TABLE)


@pytest.mark.parametrize("dialect", SERVERS)
def test_any_cell_in_a_server(servers, student, dialect):
    assert_agrees_in(servers(dialect), dialect, student, TABLE)


def test_a_time_to_an_event_in_each_server(servers):
    options = {"label": "died", "duration": "days", "horizons": [7.5, 30], "rounds": 3, "seed": 0}
    student = fedpate.simulate(timed(patients()), pool=pool(), patient="patient", **options).student
    for dialect in SERVERS:
        assert_agrees_in(servers(dialect), dialect, student, patients(300, seed=5))


@pytest.mark.parametrize("dialect", SERVERS)
def test_a_student_as_wide_as_that_of_icu_stays(servers, student, dialect):
    shape = {"knots": tuple(range(-2, 13)), "levels": tuple(np.linspace(-0.3, 0.3, 15))}
    columns = tuple(Number(name=f"HR {at}", **shape, bend=True, gap=True) for at in range(185))
    wide, server = with_columns(student, columns), servers(dialect)
    values = np.random.default_rng(0).normal(7, 4, (100, 185))
    table = pd.DataFrame(values, columns=[each.name for each in columns])
    table.iloc[0] *= -1e-100  # whose text is long
    assert_agrees_in(server, dialect, wide, table.mask(table > 12))
    if dialect == "postgres":
        grown = "INSERT INTO records SELECT records.* FROM records, generate_series(1, 119)"
        plan = server.run(f"{grown}; ANALYZE records; EXPLAIN {query_of(wide, dialect)}")
        assert "Seq Scan on records" in plan and "JIT" not in plan


def test_postgres_finds_a_name_whether_or_not_the_table_quoted_it(servers, student, cli):
    student = with_columns(student, (Number(name="AGE", knots=(0, 90), levels=(-1, 1)),))
    student.save("student")
    assert cli("export", "student", "--dialect", "postgres", "--out", "s.sql")[0] == 0
    server, table = servers("postgres"), pd.DataFrame({"AGE": [20.0, 70.0]})
    query = Path("s.sql").read_text("utf-8")
    for name in ("AGE", "age"):
        server.load(table.set_axis([name], axis="columns"))
        assert_agrees(server.query(query), student, table)
    server.load(table.set_axis(["years"], axis="columns"))
    with pytest.raises(QueryError, match="records has no column age"):
        server.query(query)


@pytest.mark.parametrize("dialect", ["tsql", "oracle", "snowflake", "bigquery"])
def test_the_other_dialects_agree_when_translated_back(student, dialect):
    tree = sqlglot.parse_one(query := query_of(student, dialect), read=dialect)
    assert query.startswith("WITH") and len(list(tree.find_all(exp.With))) == 1
    for node in list(tree.find_all(exp.Collate, exp.Where)):  # DuckDB has neither of theirs.
        node.replace(node.this if isinstance(node, exp.Collate) else None)
    for cast in list(tree.find_all(exp.Cast)):
        if cast.to.this.name not in ("INT", "BIGINT", "TEXT", "VARCHAR", "NVARCHAR"):
            cast.replace(exp.TryCast(this=cast.this, to=exp.DataType.build("double")))
    names = (
        sqlglot.parse_one(DIALECTS[dialect].identifier(each), read=dialect).name for each in TABLE
    )
    found = test_export.in_duckdb(tree.sql("duckdb"), TABLE.set_axis(list(names), axis="columns"))
    assert_agrees(found, student, TABLE)


def test_a_student_that_is_too_wide_for_the_database_is_refused(student):
    columns = tuple(Number(name=f"x{at}", knots=(0, 1), levels=(0, 1)) for at in range(1001))
    with pytest.raises(fedpate.InputError, match="allows 1,000"):
        query_of(with_columns(student, columns), "oracle")
