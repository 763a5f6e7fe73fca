"""The arithmetic on all columns at once, against its definition for one."""

import numpy as np
import pandas as pd
import pytest

from protocols.records import cells
from protocols.records.encode.table import Category, Number, TableEncoding
from protocols.study.methods.graded import HistogramRequest

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("rows", [1, 255, 5000])
def test_levels_bends_gaps_and_flags(rows):
    knots = {"a": (0, 1), "b": np.sort(RNG.normal(size=300)), "c": 1e9 + np.arange(5.0) ** 2}
    columns = [
        Number(name=n, knots=k, levels=np.linspace(-3, 2, len(k)), bend=n != "a", gap=n != "c")
        for n, k in knots.items()
    ]
    table = pd.DataFrame({n: RNG.uniform(k[0] - 1, k[-1] + 1, rows) for n, k in knots.items()})
    table = table.mask(RNG.random(table.shape) < 0.2).assign(ward=RNG.choice(list("xyz"), rows))
    wanted = [1.5 * (table.ward == "z"), 1.5 * (table.ward == "x")]
    for column in columns:
        level = np.interp(table[column.name], column.knots, column.levels)
        wanted += [level] + [0.65 * (abs(level) - 0.8)] * column.bend
        wanted += [0.7 * np.isnan(level)] * column.gap
    encoding = TableEncoding(columns=(Category(name="ward", categories=("z", "x")), *columns))
    np.testing.assert_allclose(encoding.encode(table).T, np.nan_to_num(wanted), atol=2e-6)


def test_a_histogram_skips_only_values_without_weight():
    edges, weights = (
        np.sort(RNG.integers(-3, 4, (60, 5))).astype("f4"),
        RNG.integers(2, size=(60, 6)),
    )
    values = RNG.choice([np.nan, *np.arange(-4, 4.5, 0.5)], (60, 200))
    column, row, bins = HistogramRequest(np.arange(60), edges, weights).counted(values)
    found = np.full(values.shape, -1)
    found[column, row] = np.where(weights[column, bins], bins, -1)
    for at, own in enumerate(values):
        wanted = np.searchsorted(edges[at], own, "right")
        assert (found[at] == np.where(weights[at, wanted] & ~np.isnan(own), wanted, -1)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "Float32", "float32[pyarrow]"])
def test_no_neighbour_changes_a_floats_category(dtype):
    column = pd.Series([-0.0, 0.0, 0.1, 0.1], dtype=dtype)
    for first in range(4):
        together = cells.distinct(column[first:])
        for at, place in enumerate(together.places, first):
            assert together.spellings[place] == cells.distinct(column[at : at + 1]).spellings[0]
