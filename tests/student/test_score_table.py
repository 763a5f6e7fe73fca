"""The table that explains noisy sums, against the cases that have a closed form."""

import numpy as np
import pytest

from student.calibration import implied_counts, trend
from student.counts import CountTable
from student.validation.table import Sums, fitted_table

COUNTS = np.array([[900.0, 20], [700, 60], [300, 150]])
EACH = np.eye(COUNTS.size).reshape(*COUNTS.shape, -1)


def fitted(variance):
    terms = [(30 * np.eye(3), np.eye(2))]
    sums = [Sums(EACH, COUNTS.ravel(), variance)]
    return fitted_table(sums, np.zeros((3, 1)), np.full((3, 2), 100.0), terms, np.eye(2))


def test_under_a_flat_prior_each_count_keeps_its_value_its_noise_and_its_sampling():
    table = fitted(25.0)
    assert table.counts == pytest.approx(COUNTS, abs=0.5)
    assert table.covariance(EACH) == pytest.approx(np.diag(COUNTS.ravel() + 25), rel=0.01, abs=0.01)


def test_a_rate_without_noise_has_the_binomial_variance():
    table, rate = fitted(1e-6), COUNTS[:, 1].sum() / COUNTS.sum()
    slopes = table.derivatives(lambda own: own[..., 1:].sum(-2) / own.sum((-2, -1))[..., None])
    assert table.variance(slopes) == pytest.approx(rate * (1 - rate) / COUNTS.sum(), rel=0.01)


def test_scores_imply_their_own_trend_whatever_their_level():
    banded = CountTable(COUNTS[None], np.full((1, 2), 4.0), np.array([[-3.0, -1.5]]))
    right = np.log(COUNTS[:, 1:] / COUNTS[:, :1])
    assert trend(implied_counts(right + 0.2, banded)) == pytest.approx(trend(banded), rel=0.03)
    steep = np.array([[-8.0], [-2.4], [2]])
    assert trend(implied_counts(steep, banded)) > 1.4 * trend(banded)
