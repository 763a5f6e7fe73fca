"""The splines that a student adds hold about the same share of the hospitals' rows as of the pool's."""

import numpy as np
import pytest

from learners.linear.fixed_point import on_grid
from protocols.records.encode.table import Number, TableEncoding
from student.graded.growth import choose_expansion
from student.tuning import Tuning


@pytest.mark.parametrize("shift", [-0.1, -0.02, 0.01, 0.04])
@pytest.mark.parametrize("gaps", [0.1, 0.19, 0.21, 0.4])
@pytest.mark.parametrize("size", [8, 30])
def test_gaps_stay_at_their_knot_though_the_pool_was_shifted(shift, gaps, size):
    rng, column = np.random.default_rng(0), Number(name="x", knots=(0, 1), levels=(-3, 3))
    levels = on_grid(rng.normal(size=(6000, 1)).clip(-2.6, 2.6) * (rng.random((6000, 1)) > gaps))
    expansion = choose_expansion(
        TableEncoding(columns=(column,)),
        levels + shift,
        np.ones((1, 1)),
        size,
        np.r_[shift],
        Tuning(),
    )
    assert expansion.size >= size / 2
    real, pool = (np.square(expansion.design(x)[:, 2:]).mean(0) for x in (levels, levels + shift))
    assert (real < 1.5 * pool).all()
