"""A file gives the same cells wherever its blocks end, and the same numbers as text or as floats."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.errors import InputError
from protocols.records import cells
from protocols.records.read import blocks, grids
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import read_table
from protocols.records.read.stacking import Stack


@pytest.fixture(autouse=True, scope="module")
def tiny_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "OPENING_BYTES", 24)
        patch.setattr(blocks, "BLOCK_BYTES", 37)
        yield


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.text('ab,"\n é', max_size=30), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_no_block_ends_within_a_quoted_cell(tmp_path_factory, notes, newline, encoding):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator=newline, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([("n", "note", "m"), *((at, note, at) for at, note in enumerate(notes))])
    path = tmp_path_factory.mktemp("blocks") / "a.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert read_table(path, FileFormat(encoding=encoding, delimiter=",")).note.tolist() == notes


def test_a_quote_within_a_cell_opens_nothing(tmp_path):
    rows = ['1,5\'11","a\nb"', "2,6',c", "3,5'2\",d"] * 9
    (tmp_path / "a.csv").write_text("\n".join(["Ward export", "id,height,note", *rows]))
    table = read_table(tmp_path / "a.csv")
    assert table.height.tolist() == ["5'11\"", "6'", "5'2\""] * 9
    assert table.note.tolist() == ["a\nb", "c", "d"] * 9


def test_a_quote_that_is_never_closed_is_refused_before_memory_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 500)
    (tmp_path / "a.csv").write_text("a,b\n" + "1,2\n" * 40 + '3,"4\n' + "5,6\n" * 500)
    with pytest.raises(InputError, match="quotation mark"):
        read_table(tmp_path / "a.csv")


@pytest.mark.parametrize("odd", ["", "NA", "?", ">89", " 7 ", "1e2", "+5", "pending", "inf", "x"])
def test_numbers_read_as_floats_mean_what_their_text_does(tmp_path, odd):
    rows = [f"{at},{at / 4}" for at in range(40)]
    rows[17], rows[25], rows[30], rows[33] = f"17,{odd}", ",", "NA,NA", "id,x"
    (tmp_path / "a.csv").write_text("\n".join(["id,x", *rows]))
    text = read_table(tmp_path / "a.csv")
    typed = read_table(tmp_path / "a.csv", numbers=dict.fromkeys(["id", "x"], pa.float64()))
    assert len(typed) == 38 and (typed.x.dtype == float) == (odd not in ("pending", "x"))
    for name in text:
        values = cells.numbers(text[name])
        np.testing.assert_array_equal(cells.numbers(typed[name]), values)
        assert cells.unread(typed[name], values) == cells.unread(text[name], values)


def test_paired_quotes_cut_blocks_just_where_a_scan_of_each_row_does(tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "a.csv"
    monkeypatch.setattr(blocks, "OPENING_BYTES", 8)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 12)
    pieces = ['"', '""', ",", "\n", "\r\n", "a", ',"a"', '\n"a,"']

    def cuts():
        return [bytes(block.text) for block in blocks.row_blocks(path, "utf-8", ",", 0)]

    for _ in range(300):
        path.write_bytes("".join(rng.choice(pieces, 30)).encode())
        with monkeypatch.context() as scanning:
            scanning.setattr(blocks, "_paired", lambda *_: False)
            expected = cuts()
        assert cuts() == expected


def test_a_code_for_missing_is_found_in_a_float32_column():
    column = pd.Series([99.9, 36.6], dtype="float32")
    assert np.isnan(cells.numbers(column, ["99.9"])).tolist() == [True, False]


def test_a_word_in_one_block_changes_no_other_cells_float(tmp_path):
    low = np.random.default_rng(0).uniform(1, 200, 40).astype(np.float32)
    halfway = (low.astype(float) + np.nextafter(low, np.inf)) / 2
    rows = "".join(f"1,{each}\n" for each in [0.1, *halfway.tolist()])

    def read(last):
        (tmp_path / "a.csv").write_text(f"id,x\n{rows}2,{last}\n")
        return cells.numbers(read_table(tmp_path / "a.csv", numbers={"x": pa.float32()}).x)[:-1]

    np.testing.assert_array_equal(read("pending"), read("5.5"))


@pytest.mark.parametrize("expected", [0.1, 3, 50])
def test_floats_are_stacked_whole_however_many_pieces_were_expected(expected):
    stack = Stack({"x": pa.float32(), "y": pa.float32()}, pieces=expected, room=10**9)
    whole = pd.DataFrame({"id": range(90), "x": np.arange(90, dtype="float32") / 4, "y": 1.5})
    whole = whole.astype({"y": "float32"})
    for first in range(0, 90, 10):
        piece = whole[first : first + 10]
        stack.add(piece.assign(y="pending") if first == 50 else piece)
    table = stack.table()
    assert table.id.tolist() == list(range(90)) and table.x.equals(whole.x)
    assert table.y.tolist() == ["1.5"] * 50 + ["pending"] * 10 + ["1.5"] * 30


def test_a_row_may_be_longer_than_the_piece_that_one_core_parses(tmp_path, monkeypatch):
    monkeypatch.setattr(grids, "PIECE_BYTES", 64)
    (tmp_path / "a.csv").write_text("x,note\n1,a\n2," + "b" * 500 + "\n3,c\n")
    for numbers in (None, {"x": pa.float64()}):
        assert read_table(tmp_path / "a.csv", numbers=numbers).note.str.len().tolist() == [
            1,
            500,
            1,
        ]
