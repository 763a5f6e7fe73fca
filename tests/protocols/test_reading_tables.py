"""A file as people really save it reads like the clean one, or gives a message that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.outcomes import outcome_kind
from protocols.records.check.drift import check_table
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.fitting import fit_encoding
from protocols.records.mapping import in_study_terms
from protocols.records.outcome import Outcome
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table
from protocols.records.records import Records
from protocols.records.settings import LocalColumn
from protocols.records.writing import write_csv
from tests import cohorts

TABLE = cohorts.patients(120)
FEATURES = ["age", "pressure", "lactate", "ward", "sex"]
ENCODING = fit_encoding(TABLE, dict.fromkeys(FEATURES, ColumnSetting()), Observer())
CLEAN = TABLE.to_csv(index=False)


def text(table=TABLE, **options):
    return table.to_csv(**{"index": False} | options)


def blanks(mark):
    return text(na_rep=mark)


VARIANTS = {
    "semicolons and decimal commas": text(sep=";", decimal=","),
    "three decimals after a comma": text(sep=";", decimal=",", float_format="%.3f"),
    "quoted decimal commas": text(decimal=","),
    "tabs": text(sep="\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "mark before a quoted header": "\ufeff" + text(quoting=1),
    "CRLF": text(lineterminator="\r\n"),
    "title": "Ward export, March\n\n" + CLEAN,
    "padded title": "Ward export,,,,,,\n,,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\nP000007", "\n\n,,,,,,\n  \nP000007") + ",,,,,,\n\n",
    "reordered and extra columns": text(TABLE[TABLE.columns[::-1]].assign(note='a, "b"\nc')),
    "saved index": text(index=True),
    "stray spaces": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "question marks": blanks("?"),
    "NA": blanks("NA"),
    "labels as 1.0": text(TABLE.assign(died=TABLE.died.astype(float))),
    "labels as TRUE": text(TABLE.assign(died=TABLE.died.map({0: "FALSE", 1: "TRUE"}))),
    "labels as yes": text(TABLE.assign(died=TABLE.died.map({0: "no", 1: "Yes"}))),
}


def assert_same(table):
    records = Records(table, "the file")
    assert check_table(ENCODING, table, "the file").faults == []
    np.testing.assert_array_equal(ENCODING.encode(table), ENCODING.encode(TABLE))
    assert records.ids("patient").tolist() == TABLE.patient.tolist()
    truth = outcome_kind(Outcome(classes=("0", "1"))).read(records, "died")[1]
    assert truth[:, 0].tolist() == TABLE.died.astype(bool).tolist()


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_csv_variant_reads_like_the_clean_file(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert_same(read_table(tmp_path / "a.csv"))


def test_other_containers_read_like_the_clean_file(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    TABLE.astype({"ward": "category"}).to_parquet(tmp_path / "a.parquet")
    TABLE.set_index("patient").to_parquet(tmp_path / "indexed.parquet")
    TABLE.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for path in tmp_path.iterdir():
        assert_same(read_table(path))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_by_name(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(text(TABLE.assign(town="Köln")).encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_table(tmp_path / "a.csv")
    assert_same(read_table(tmp_path / "a.csv", FileFormat(encoding=encoding)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8\n", "Expected 3 columns"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=f"a.csv.*{cause}"):
        read_table(tmp_path / "a.csv")


def test_a_comma_that_could_be_either_mark_is_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text(text(TABLE.astype(str).assign(pressure="1,234")))
    (fault,) = check_table(ENCODING, read_table(tmp_path / "a.csv"), "a.csv").faults
    assert all(part in fault for part in ("a.csv", "'pressure'", "'1,234'", "--decimal"))
    for mark, value in ((".", "1234"), (",", "1.234")):
        assert read_table(tmp_path / "a.csv", FileFormat(decimal=mark)).pressure[0] == value


def test_the_decimal_mark_of_a_workbook_applies_to_its_text_alone(tmp_path):
    table = pd.DataFrame({"days": ["1.043", 129], "risk": ["0,4", "0,25"], "dose": [1.125, 2.375]})
    table.to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(InputError, match=r"'days' holds '1\.043'.*--decimal"):
        read_table(tmp_path / "a.xlsx")
    read = read_table(tmp_path / "a.xlsx", FileFormat(decimal=","))
    assert read.iloc[0].tolist() == ["1043", "0.4", "1.125"]


def test_patient_007_is_not_patient_7_and_a_blank_id_is_a_fault(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n007,1\n7,2\n7.0,3\n9007199254740993,4\n")
    assert Records.load(tmp_path / "a.csv").ids("id").tolist() == [
        "007",
        "7",
        "7",
        "9007199254740993",
    ]
    with pytest.raises(InputError, match="'id' is blank in 1 of its rows, first in record 2"):
        Records.load(pd.DataFrame({"id": ["a", None]})).ids("id")


def test_a_hospital_maps_its_own_names_codes_and_units():
    own = TABLE.rename(columns={"age": "Alter (Monate)"}).assign(
        sex=TABLE.sex.map({"F": 2, "M": 1})
    )
    own["Alter (Monate)"] *= 12
    local = {
        "age": LocalColumn(source="alter (monate)", multiply=1 / 12),
        "sex": LocalColumn(codes={"1": "M", "2": "F"}),
    }
    mapped = in_study_terms(Records.load(own), local).table
    np.testing.assert_allclose(ENCODING.encode(mapped), ENCODING.encode(TABLE), atol=1e-6)


def test_text_that_a_spreadsheet_would_run_is_written_inert(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "-3.5", "007", 'a,"b"']
    write_csv(tmp_path / "a.csv", [pd.DataFrame({"=name": cells})])
    written = read_table(tmp_path / "a.csv", FileFormat(delimiter=","))
    assert written["'=name"].tolist() == ["'" + cell for cell in cells[:4]] + cells[4:]
