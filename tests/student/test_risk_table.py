"""Thresholds, net benefit and the calibration line, from records and from noisy counts."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix

from student.quality.risk_table import RecordRisks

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
