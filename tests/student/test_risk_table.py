"""Thresholds, net benefit and the calibration line, from records and from noisy counts."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix

from student.quality.estimate import redrawn
from student.quality.risk_table import BandRisks, RecordRisks

SLOPE, THRESHOLD, BANDS = 0.7, 0.25, 8


def drawn(rows, generator):
    """Risks that are too extreme, and outcomes."""
    logits = generator.normal(-1.5, 1.2, rows)
    return special.expit(logits), generator.random(rows) < special.expit(SLOPE * logits - 0.2)


def test_the_figures_are_scikit_learns():
    risk, died = drawn(3000, np.random.default_rng(0))
    table = RecordRisks.of(risk, died, np.arange(3000))
    (tn, fp), (fn, tp) = confusion_matrix(died, risk >= THRESHOLD)
    found = table.decision(THRESHOLD)
    assert [each.value for each in found[2:6]] == pytest.approx(
        [tp / (tp + fn), tn / (tn + fp), tp / (tp + fp), tn / (tn + fn)]
    )
    assert found.net_benefit == pytest.approx((tp - fp / 3) / 3000)
    fitted = LogisticRegression(C=1e9, tol=1e-9).fit(special.logit(risk)[:, None], died)
    assert table.slope().value == pytest.approx(fitted.coef_[0, 0], abs=1e-4)
    shifted = special.expit(special.logit(risk) + table.intercept().value)
    assert shifted.mean() == pytest.approx(died.mean())


def test_repeating_each_patients_row_does_not_narrow_an_interval():
    risk, died = drawn(1000, np.random.default_rng(1))
    once, often = (
        RecordRisks.of(*(np.repeat(each, times) for each in (risk, died, np.arange(1000))))
        for times in (1, 5)
    )
    assert often.slope().low == pytest.approx(once.slope().low)
    assert often.decision(0.2).ppv.low == pytest.approx(once.decision(0.2).ppv.low, abs=0.005)


def test_what_nothing_lies_behind_is_not_given():
    table = RecordRisks.of(np.full(50, 0.2), np.arange(50) < 10, np.arange(50))
    assert (table.slope(), table.decision(0.5).ppv) == (None, None)
    assert table.decision(0.5).sensitivity.high > 0.2


def test_intervals_from_noisy_counts_cover_the_truth():
    generator, noise = np.random.default_rng(2), np.full(2, 12.0**2)
    truth = RecordRisks.of(*drawn(200_000, generator), np.arange(200_000))
    wanted = [SLOPE, truth.intercept().value, *(e.value for e in truth.decision(THRESHOLD)[2:6])]
    covered = []
    for _ in range(100):
        pool, (risk, died) = drawn(500, generator)[0], drawn(1500, generator)
        edges = np.quantile(pool, np.arange(1, BANDS) / BANDS)
        band = np.searchsorted(edges, risk)
        counts = np.column_stack([np.bincount(band, own, BANDS) for own in (~died, died)])
        counts = counts + generator.normal(0, np.sqrt(noise), counts.shape)
        again = np.moveaxis(redrawn(counts, noise, generator), -1, 0)
        table = BandRisks.of(pool, np.searchsorted(edges, pool), counts.T[::-1], again[::-1])
        found = [table.slope(), table.intercept(), *table.decision(THRESHOLD)[2:6]]
        covered.append([e.low <= w <= e.high for e, w in zip(found, wanted, strict=True)])
    rates = np.mean(covered, axis=0)
    assert rates.min() >= 0.88, rates
    assert rates.mean() < 0.99
