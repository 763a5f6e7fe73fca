"""A file gives the same cells wherever its pieces end and however they are stored, and every row."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.errors import InputError
from protocols.records import cells
from protocols.records.encode.table import Number, TableEncoding
from protocols.records.read import grids, stacking, typed
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table
from tests.cohorts import patients


@pytest.fixture(autouse=True, scope="module")
def tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grids, "BLOCK_BYTES", 200)
        patch.setattr(grids, "BLOCKS_A_PIECE", 2)
        patch.setattr(typed, "BATCH_ROWS", 17)
        yield


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", ", ", '"', "\n", "é"]), max_size=20).map("".join),
        min_size=1,
        max_size=40,
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_no_piece_ends_within_a_quoted_cell(tmp_path_factory, notes, newline, encoding):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator=newline, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([("n", "note", "m"), *((at, note, at) for at, note in enumerate(notes))])
    path = tmp_path_factory.mktemp("pieces") / "a.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    table = read_table(path, FileFormat(encoding=encoding, delimiter=","))
    assert table.note.fillna("").tolist() == notes


def test_a_quote_within_a_cell_opens_nothing(tmp_path):
    rows = ['1,5\'11","a\nb"', "2,6',c", "3,5'2\",d"] * 9
    (tmp_path / "a.csv").write_text("\n".join(["Ward export", "", "id,height,note", *rows]))
    table = read_table(tmp_path / "a.csv")
    assert table.height.tolist() == ["5'11\"", "6'", "5'2\""] * 9
    assert table.note.tolist() == ["a\nb", "c", "d"] * 9


@pytest.mark.parametrize("block", [200, 1 << 20])
@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize(
    "strays",
    [
        {251: '"fell at home'},
        {1: '"fell at home'},
        {399: '"fell at home'},
        {100: '"fell at home', 200: '"fell again'},
        {100: '"fell at home', 101: "5'11\""},
        {0: '"note', 3: "5'11\""},
    ],
)
def test_a_stray_quote_takes_no_row_away(tmp_path, monkeypatch, block, end, strays):
    monkeypatch.setattr(grids, "BLOCK_BYTES", block)
    lines = patients(400).assign(seen="seen").to_csv(index=False).splitlines()
    for at, cell in strays.items():
        lines[at] = lines[at].replace("seen", cell)
    (tmp_path / "a.csv").write_text("\n".join(lines) + end)
    with pytest.raises(InputError, match="quotation mark"):
        read_table(tmp_path / "a.csv")


def assert_same_meaning(one, other):
    for missing in ((), ("2.5",)):
        values = cells.numbers(other, missing)
        np.testing.assert_array_equal(cells.numbers(one, missing), values)
        assert cells.unread(one, values, missing) == cells.unread(other, values, missing)
    assert cells.respelt(one, str).tolist() == cells.respelt(other, str).tolist()


@pytest.mark.parametrize("most", [3, 20, 1000])
@pytest.mark.parametrize("odd", ["", "NA", ">89", " 7 ", "1e2", "007", "2.50", "pending", "inf"])
def test_packed_text_means_what_it_did(tmp_path, monkeypatch, most, odd):
    monkeypatch.setattr(stacking, "MAX_PACKED", most)
    rows = [f"{at},{at // 20 / 4}" for at in range(600)]
    rows[317], rows[325], rows[333] = f"317,{odd}", ",", "id,x"
    (tmp_path / "a.csv").write_text("\n".join(["id,x", *rows]))
    plain, packed = (read_table(tmp_path / "a.csv", pack=pack) for pack in (False, True))
    assert len(packed) == 598 and isinstance(packed.x.dtype, cells.Packed) == (most == 1000)
    for name in plain:
        assert_same_meaning(packed[name], plain[name])
        assert_same_meaning(packed[name][300:330], plain[name][300:330])


@pytest.mark.parametrize("distinct_rows", [0, 300])
def test_a_column_that_outgrows_packing_keeps_its_cells(monkeypatch, distinct_rows):
    monkeypatch.setattr(stacking, "MAX_PACKED", 100)
    texts = [*map(str, range(distinct_rows)), *["2.50", None] * 150, *map(str, range(600))]
    whole = pd.Series(texts, dtype=pd.ArrowDtype(pa.string()))
    column = stacking.GrowingColumn(pack=True)
    for first in range(0, len(whole), 150):
        column.add(whole[first : first + 150])
    pd.testing.assert_series_equal(column.whole(), whole)
    assert column.bytes == pytest.approx(whole.nbytes, rel=0.05)


def test_a_row_that_is_too_long_is_named_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr(grids, "BLOCK_BYTES", 2**20)
    (tmp_path / "a.csv").write_text("id,note\n" + "1,seen\n" * 40 + f"2,{'a' * 2**22}\n")
    with pytest.raises(InputError, match=r"a row of over 1 MB.*Parquet"):
        read_table(tmp_path / "a.csv")


def test_packed_numbers_mean_what_they_did(tmp_path):
    values = pa.array([-0.0, 0.0, np.nan, None, np.inf, 2.5, 1.7e9 + 0.1, 3] * 10)
    pa.parquet.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    packed = read_table(tmp_path / "a.parquet", pack=True).x
    assert isinstance(packed.dtype, cells.Packed)
    assert_same_meaning(packed, values.to_pandas())


def test_slices_of_a_packed_column_share_its_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1.5,a\n2.5,b\n" * 50)
    table = read_table(tmp_path / "a.csv", pack=True)
    parts = table.x[:9], table.iloc[[7, 3]].x, pd.Series(table.x.array.take([1, 2]))
    assert len({id(cells.stored_numbers(each).distinct) for each in parts}) == 1


def test_a_packed_columns_features_are_those_of_its_cells_under_any_knots(tmp_path):
    spellings = ["1.5", "", ">89", "-3", "pending", "inf", "999", "2.50", "1e2"] * 20
    rows = [f"{at},{cell},{cell}" for at, cell in enumerate(spellings)]
    (tmp_path / "a.csv").write_text("\n".join(["id,x,y", *rows]))
    plain, packed = (read_table(tmp_path / "a.csv", pack=pack) for pack in (False, True))
    assert isinstance(packed.x.dtype, cells.Packed)
    changes = {}, {"knots": (0, 3, 50)}, {"levels": (-2, 0, 1)}, {"bend": True}, {"gap": True}
    first = Number(name="x", knots=(0, 2, 100), levels=(-1, 0, 2))
    for change in (*changes, {"buckets": 3}, {"missing": ("999",)}):
        for column in (first, first.model_copy(update=change)):
            encoding = TableEncoding(columns=(column, column.model_copy(update={"name": "y"})))
            for table in (packed, packed.assign(y=plain.y)):
                assert encoding.encode(table).tobytes() == encoding.encode(plain).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "Int64", "category", object])
def test_a_columns_type_changes_no_cell(dtype):
    whole = pd.Series([65, 7, 0, 1_000_000])
    assert_same_meaning(pd.Series([*whole, None], dtype=dtype)[:4], whole)


def test_a_code_for_missing_is_found_in_what_was_a_float32_column():
    column = pd.Series([99.9, 36.6], dtype="float32")
    for each in (column, column.astype(float), cells.respelt(column, str)):
        assert np.isnan(cells.numbers(each, ["99.9"])).tolist() == [True, False]
