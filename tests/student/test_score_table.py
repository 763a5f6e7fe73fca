"""The table that explains noisy sums, against the cases that have a closed form."""

import numpy as np
import pytest
from scipy import special

from protocols.records.outcome import Outcome
from student.calibration import implied_counts, trend
from student.counts import CountTable
from student.quality import metrics
from student.tasks import task_of
from student.validation import validator_of
from student.validation.bands import ANY_NUMBER, Bands
from student.validation.classes import band_auroc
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


@pytest.mark.parametrize("bands", [(3, 8, 15, 30, 60, 120), (25, 60, 120)])
def test_a_life_table_gives_the_measures_of_the_exact_times_if_the_ill_are_lost_sooner(bands):
    times = {"bands": bands, "horizons": (60,)}
    outcome = Outcome(task="survival", classes=("0", "1"), columns=("days",), parameters=times)
    own = validator_of(task_of(outcome))
    rng = np.random.default_rng(0)
    score = rng.integers(10, size=50_000)
    death, lost = rng.exponential(300 / 1.3**score), rng.exponential(200 / 1.2**score).clip(max=120)
    time, event = np.minimum(death, lost), death < lost
    counts = own.scoring.counts(np.column_stack([event, time]), None, None)[:, 0]
    table = np.array([counts[score == each].sum(axis=0) for each in range(10)])
    weights, case = metrics.censoring_weights(time, event, 60), event & (time <= 60)
    auroc = metrics.weighted_auroc(score, weights * case, weights * ~case)[0]
    assert band_auroc(own._status(own._lasts[0], table)) == pytest.approx(auroc, abs=0.003)
    c_index = metrics.concordance(time, event, score)[0]
    assert own._concordance(table) == pytest.approx(c_index, abs=0.004)


def surveyed_risks(risks, faint=0):
    counts = np.bincount(np.searchsorted(ANY_NUMBER, risks), minlength=len(ANY_NUMBER) + 1)
    counts[np.searchsorted(ANY_NUMBER, [2, 4, 9])] += faint
    return Bands(ANY_NUMBER, 0.0 * counts).surveyed(counts, 20).as_risks(20)


def test_bands_of_risks_end_where_the_rows_do_and_no_round_threshold_cuts_one():
    risks = special.expit(np.random.default_rng(0).normal(-2.6, 0.95, 15_000))
    bands = surveyed_risks(risks).regridded()
    assert (risks > bands.edges[-1]).sum() == pytest.approx(bands.sizes[-1], rel=0.5)
    for threshold in (0.05, 0.1, 0.2):
        band = np.searchsorted(bands.edges, threshold)
        assert bands.points[band - 1].max() < threshold <= bands.points[band].min()
    assert surveyed_risks(risks, faint=45).risks
    assert not surveyed_risks(3 * risks).risks
