"""Workbooks, databases, statistical files and folders, and the limits on what is read."""

import datetime as dt
import decimal

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pyreadstat
import pytest

import fedpate
from protocols.errors import InputError
from protocols.records import cells
from protocols.records.read import files, grids
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table, stored_files
from protocols.records.read.times import Clock, parse_times
from protocols.records.records import Records


def spelt(column):
    own = cells.distinct(column, keep_zeros=not pd.api.types.is_numeric_dtype(column.dtype))
    return [own.spellings[at] for at in own.places]


def written(folder, text, name="a.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


def workbook(path, rows, **extra):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in extra.items():
        book.active[place] = value
    book.save(path)
    return path


@pytest.mark.parametrize("note", ["I10;E11;N18;J44;I50", "a|b|c|d\te\tf\tg", "x; y; z; w\n" * 40])
@pytest.mark.parametrize("title", ["", "Export; March\n\n"])
def test_other_delimiters_inside_cells_do_not_count(tmp_path, note, title):
    table = pd.DataFrame({"id": list("123456"), "note": note, "age": "50"})
    found = read_table(written(tmp_path, title + table.to_csv(index=False)))
    assert found.to_dict("list") == table.to_dict("list")


def test_a_repeated_header_is_an_error_only_when_it_is_asked_for(tmp_path):
    records = Records.load(written(tmp_path, "id,Complete?,age,Complete?\n1,a,50,b\n"))
    assert records.column("age").tolist() == ["50"]
    with pytest.raises(InputError, match=r"more than one column named 'Complete\?'"):
        records.column("Complete?")


def test_the_header_of_a_second_export_is_no_row(tmp_path):
    assert read_table(written(tmp_path, "id,x\n1,2\n\ufeffid,x\n3,4\n")).x.tolist() == ["2", "4"]


@pytest.mark.parametrize("mark", [";", "\t"])
def test_a_thousands_point_beside_decimal_commas_is_not_guessed(tmp_path, mark):
    path = written(tmp_path, "n;bmi\n1.250;25,3\n980;30\n1.234.567;\n".replace(";", mark))
    with pytest.raises(InputError, match=r"'n' holds '1\.250'.*--decimal"):
        read_table(path)
    table = read_table(path, FileFormat(decimal=","))
    assert (table.n.tolist(), table.bmi[0]) == (["1250", "980", "1234567"], "25.3")


def test_a_semicolon_file_may_have_decimal_points(tmp_path):
    assert read_table(written(tmp_path, "a;b\n1.250;0.5\n2.125;1\n")).a[0] == "1.250"


def test_a_workbook_with_errors_stray_cells_and_long_durations(tmp_path):
    rows = [["id", "x", "after"], [1, "#N/A", dt.timedelta(hours=26.5)], [2, 3.5, dt.time(7, 30)]]
    table = read_table(workbook(tmp_path / "a.xlsx", rows, XFD90000="note"))
    assert table.id.tolist() == ["1", "2"]
    np.testing.assert_array_equal(cells.numbers(table.x), [np.nan, 3.5])
    assert (parse_times(table.after, Clock(), "").seconds / 3600).tolist() == [26.5, 7.5]


def test_sheets_and_database_tables_are_named_like_files_in_a_folder(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"x": [1]}).to_excel(book, sheet_name="Notes", index=False)
        pd.DataFrame({"x": [2]}).to_excel(book, sheet_name="Stays", index=False)
    with duckdb.connect(tmp_path / "a.duckdb") as database:
        database.execute("CREATE TABLE notes AS SELECT 1 x; CREATE TABLE stays AS SELECT 2 x")
    for whole in (tmp_path / "a.xlsx", tmp_path / "a.duckdb"):
        assert spelt(read_table(whole / "stays").x) == ["2"]
        assert stored_files(whole / "stays") == [whole]
        for unnamed in (whole, whole / 'stays"; DROP TABLE notes; --'):
            with pytest.raises(InputError, match="Name the one to read"):
                read_table(unnamed)


def test_parquet_decimals_are_exact_and_categoricals_stay_categorical(tmp_path):
    values = [decimal.Decimal(text) for text in ("90071992547409931", "0", "1.50", "100")]
    parquet.write_table(pa.table({"x": pa.array(values, pa.decimal128(38, 10))}), tmp_path / "a.pq")
    assert read_table(tmp_path / "a.pq").x.tolist() == ["90071992547409931", "0", "1.5", "100"]
    pd.DataFrame({"x": pd.Categorical([3, 7])}).to_parquet(tmp_path / "b.pq")
    assert read_table(tmp_path / "b.pq").x.dtype == "category"


@pytest.mark.parametrize(
    ("name", "write", "gap", "declared"),
    [
        ("a.dta", pyreadstat.write_dta, "a", {"missing_user_values": {"weight": ["a"]}}),
        ("a.sav", pyreadstat.write_sav, 999, {"missing_ranges": {"weight": [999]}}),
    ],
)
def test_value_labels_and_declared_gaps(tmp_path, name, write, gap, declared):
    table = pd.DataFrame({"sex": [1, 2, 3], "weight": [70.5, gap, 80.0]})
    labels = {"sex": {1: "Male", 2: "Female"}}
    write(table, str(tmp_path / name), variable_value_labels=labels, **declared)
    found = read_table(tmp_path / name)
    assert spelt(found.sex) == ["Male", "Female", "3"]
    np.testing.assert_array_equal(cells.numbers(found.weight), [70.5, np.nan, 80])
    assert spelt(read_table(tmp_path / name, FileFormat(value_labels=False)).sex) == list("123")


def test_a_sas_transport_file(tmp_path):
    table = pd.DataFrame({"dx": ["042", "250.00"], "age": [50, np.nan]})
    pyreadstat.write_xport(table, str(tmp_path / "a.xpt"))
    found = read_table(tmp_path / "a.xpt")
    assert (spelt(found.dx), spelt(found.age)) == (["042", "250.00"], ["50", ""])


@pytest.mark.parametrize("name", ["a.dta", "a.sas7bdat", "a.xlsx", "a.duckdb", "a.pq", "a.xls"])
def test_a_damaged_or_unknown_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match=name):
        read_table(written(tmp_path, "not a table\n" * 2000, name))


def test_in_a_folder_a_file_without_ids_is_one_stay(tmp_path):
    written(tmp_path, "HR|hour\n80|1\n85|2\n", "p1.psv")
    written(tmp_path, "HR|hour\n70|1\n", "p2.psv")
    assert read_table(tmp_path, id_column="stay").stay.tolist() == ["p1", "p1", "p2"]
    written(tmp_path, "other|hour\n70|1\n", "p3.psv")
    with pytest.raises(InputError, match="different columns"):
        read_table(tmp_path)


@pytest.mark.parametrize("limit", [("MAX_ROWS", 2_000), ("memory_bytes", lambda: 80_000)])
def test_a_table_past_a_limit_is_refused_before_its_end_is_read(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(grids, "BLOCK_BYTES", 1_024)
    monkeypatch.setattr(grids, "OPENING_CHARACTERS", 1_000)
    monkeypatch.setattr(files, *limit)
    with pytest.raises(InputError, match="too many rows"):
        read_table(written(tmp_path, "a,b\n" + "1,2\n" * 100_000 + "broken\n"))


@pytest.mark.parametrize(
    ("labels", "values", "expected"),
    [
        ({0: "No pain", 10: "Worst pain"}, [0, 4, 10], ["0", "4", "10"]),
        ({1: "Never", 3: "Sometimes", 5: "Always"}, [1, 2, 5], ["1", "2", "5"]),
        ({85: "85 or older", 99: "Refused"}, [40, 85, 99], ["40", "85", ""]),
        ({0: "Infant", 1: "Toddler", 89: "89 or older"}, [1, 40, 89], ["1", "40", "89"]),
        ({-9: "Not asked", -8: "Don't know"}, [3, -8, 12], ["3", "", "12"]),
        ({1: "Ward", 2: "Home", 9: "Unknown"}, [1, 2, 9], ["Ward", "Home", "Unknown"]),
        ({110: "Leeds", 240: "York"}, [110, 240, 110], ["Leeds", "York", "Leeds"]),
        ({1: "Yes", 5: "No"}, [1, 5, 5], ["Yes", "No", "No"]),
    ],
)
def test_labels_that_mark_a_scale_leave_it_a_number(tmp_path, labels, values, expected):
    table, path = pd.DataFrame({"x": values}), tmp_path / "a.sav"
    pyreadstat.write_sav(table, str(path), variable_value_labels={"x": labels})
    assert spelt(read_table(path).x) == expected


def test_a_top_coded_value_is_its_number():
    column = pd.Series(["85+", "90 or older", "65 and over", "+", "1+2"], dtype="str")
    np.testing.assert_array_equal(cells.numbers(column), [85, 90, 65, np.nan, np.nan])


def test_statas_dates_in_every_format(tmp_path):
    forms = ["tc", "td", "tw", "tm", "tq", "th"]
    table = pd.DataFrame({form: pd.to_datetime(["2021-01-01", None]) for form in forms})
    table.to_stata(tmp_path / "a.dta", convert_dates={f: f for f in forms}, write_index=False)
    shown = {"x": "%tdCCYY-NN-DD"}
    pyreadstat.write_dta(
        pd.DataFrame({"x": [22281, None]}), str(tmp_path / "b.dta"), variable_format=shown
    )
    for _, column in (
        *read_table(tmp_path / "a.dta").items(),
        *read_table(tmp_path / "b.dta").items(),
    ):
        seconds = parse_times(column, Clock(), "").seconds
        np.testing.assert_array_equal(seconds, [pd.Timestamp("2021-01-01").timestamp(), np.nan])


@pytest.mark.parametrize("name", ["a.sav", "a.xpt"])
@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
def test_the_encoding_of_a_statistical_file_can_be_given(tmp_path, name, encoding):
    write = pyreadstat.write_sav if name == "a.sav" else pyreadstat.write_xport
    write(pd.DataFrame({"town": ["Z~rich", "Bern"]}), str(path := tmp_path / name))
    path.write_bytes(path.read_bytes().replace(b"Z~rich", "Zürich".encode(encoding)))
    assert spelt(read_table(path, FileFormat(encoding=encoding)).town) == ["Zürich", "Bern"]
    with pytest.raises(InputError, match="--encoding"):
        read_table(path)


@pytest.mark.parametrize(("version", "lost"), [(5, 3), (5, 80), (8, 240), (8, 1001)])
def test_a_transport_file_that_was_cut_short(tmp_path, version, lost):
    table, path = pd.DataFrame(np.ones((100, 3)), columns=list("abc")), tmp_path / "a.xpt"
    pyreadstat.write_xport(table, str(path), file_format_version=version)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(InputError, match="cut short"):
        read_table(path)


def test_a_databases_intervals_are_spans_of_time(tmp_path):
    with duckdb.connect(tmp_path / "a.duckdb") as database:
        database.execute(
            "CREATE TABLE stays AS FROM (VALUES (INTERVAL '2 days 90 minutes'), (NULL)) t(waited)"
        )
        database.table("stays").to_parquet(str(tmp_path / "a.parquet"))
    for name in ("a.duckdb/stays", "a.parquet"):
        hours = parse_times(read_table(tmp_path / name).waited, Clock(), "").seconds / 3600
        np.testing.assert_array_equal(hours, [49.5, np.nan])


def test_a_numeric_outcome_whose_values_all_have_labels_names_the_option(tmp_path):
    table = pd.DataFrame({"id": range(600), "age": np.arange(600) % 70, "grade": [1, 2, 3] * 200})
    labels = {"grade": {1: "Poor", 2: "Fair", 3: "Good"}}
    pyreadstat.write_sav(table, str(tmp_path / "a.sav"), variable_value_labels=labels)
    with pytest.raises(InputError, match="--no-value-labels"):
        fedpate.simulate(tmp_path / "a.sav", label="grade", bounds=(1, 3), patient="id")
