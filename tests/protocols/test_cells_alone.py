"""A cell means the same whatever else its column holds, to the last bit."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from protocols.records import cells
from protocols.records.read.times import Clock, parse_times
from protocols.records.select.formulas import Formula

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
ISO = st.builds(
    lambda when, mark, length, zone: when.isoformat(mark)[:length] + zone * (length > 10),
    st.datetimes() | st.datetimes(max_value=dt.datetime(120, 1, 1)),
    st.sampled_from("T "),
    st.sampled_from([10, 13, 16, 19, 23, 26]),
    st.sampled_from(["", "Z", "+01", "-0530", "+09:45"]),
)
NUMBERS = st.from_regex(r"[-+]?[0-9]{0,9}\.?[0-9]{0,20}([eE][-+]?[0-9]{1,3})?", fullmatch=True)
ODD = st.sampled_from(["NA", "x", "inf", "0x1f", "1_0", " 1", "1,5", "<2", "3/4/24", "1:30", ""])


def assert_alone(read, values, dtype="str"):
    together = np.asarray(read(pd.Series(values, dtype=dtype)))
    alone = np.concatenate([read(pd.Series([each], dtype=dtype)) for each in values])
    np.testing.assert_array_equal(together, alone)


def times(column, clock=None):
    found = parse_times(column, clock or Clock(), "", [])
    return np.column_stack([found.seconds, found.kinds])


@SEEDED
@given(ISO | NUMBERS, ODD)
@example("0001-01-01", "NA")
def test_times(cell, other):
    assert_alone(times, [cell, other])


def test_times_in_a_format_with_fractions():
    clock = Clock(dates="%Y%m%d %H%M%S.%f")
    spellings = ["99991231 000000.0", "20200101 000000.5", "20200101 000000.123456789"]
    assert_alone(lambda column: times(column, clock), spellings)


@SEEDED
@given(NUMBERS, ODD)
def test_numbers(cell, other):
    assert_alone(cells.numbers, [cell, other])


@pytest.mark.parametrize(
    "text",
    ["0 * x == 0", "0 * x in [0]", "years(('x' if x < 0 else '0001-01-01') - '2000-01-01')"],
)
@pytest.mark.parametrize("dtype", ["str", float, "category"])
def test_formulas(text, dtype):
    assert_alone(lambda x: Formula(text).values(pd.DataFrame({"x": x})), [-1, 2, 3], dtype)


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin"])
@pytest.mark.parametrize("placeholder", [dt.datetime.min, dt.datetime.max])
def test_no_formula_fails_on_a_time_that_python_cannot_hold(zone, placeholder):
    """A study could otherwise choose that row only if its patient has some condition."""
    times = pa.array([dt.datetime(2020, 1, 1), placeholder], pa.timestamp("us", zone))
    table = pd.DataFrame({"id": [1, 2], "end": pd.arrays.ArrowExtensionArray(times)})
    for chosen in (1, 2):
        present = Formula(f"present(end if id == {chosen} else '')").values(table)
        assert present[0] == (chosen == 1)
    assert Formula("hours((end if id > 0 else '') - end)").values(table)[0] == 0
