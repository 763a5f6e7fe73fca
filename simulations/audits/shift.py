"""Whether records have drifted, and whether that hurts: section 6 and appendices A.2 and H.2."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from simulations.audits.predictions import codes, predictions
from simulations.audits.utility import utility

MAX_SHIFTED = 100
MIN_PATIENTS = 20
MAX_PATIENTS = 4000


@dataclass(frozen=True)
class Shift:
    """A domain classifier's held-out accuracy, and the rows that it finds the most shifted."""

    accuracy: float
    p_value: float
    tested: int
    most_shifted: Ints


def detect_shift(
    before: ArrayLike,
    after: ArrayLike,
    *,
    patients_before: ArrayLike | None = None,
    patients_after: ArrayLike | None = None,
    seed: int = 0,
) -> Shift:
    """Train a logistic model to tell two sets of encoded records apart, and test it against 0.5.

    The test needs independent records, so it takes one from each patient, and equally many from
    each side. The two sides must not share patients.

    Example:
        >>> before, after = np.random.default_rng(0).normal(size=(2, 500, 3))
        >>> detect_shift(before, after + 1).p_value < 0.05
        True
    """
    from scipy import stats  # These are slow to import, and only a comparison's workers need them.
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    old, new = _flat(before), _flat(after)
    if old.shape[1] != new.shape[1]:
        raise InputError("The two sets of records have different columns. Encode them alike.")
    random = np.random.default_rng(seed)
    sides = [
        _one_a_patient(codes(ids, len(rows)), random)
        for rows, ids in ((old, patients_before), (new, patients_after))
    ]
    size = min(*map(len, sides), MAX_PATIENTS)
    if size < MIN_PATIENTS:
        raise InputError(f"Testing for a shift takes {MIN_PATIENTS} patients on each side.")
    records = np.stack([old[sides[0][:size]], new[sides[1][:size]]], axis=1).reshape(2 * size, -1)
    is_new, cut = np.tile([False, True], size), 2 * (size // 2)
    classifier = make_pipeline(
        StandardScaler(), LogisticRegression(C=0.05, max_iter=1000, tol=1e-3)
    )
    classifier.fit(records[:cut], is_new[:cut])
    right = classifier.predict(records[cut:]) == is_new[cut:]
    return Shift(
        accuracy=float(right.mean()),
        p_value=float(stats.binomtest(int(right.sum()), len(right)).pvalue),
        tested=len(right),
        most_shifted=np.argsort(-classifier.decision_function(new), kind="stable")[:MAX_SHIFTED],
    )


def malignancy(outcome: ArrayLike, risk: ArrayLike, shift: Shift) -> float:
    """The error rate on the most shifted records, given predictions for all of `after`.

    The paper tabulates the accuracy, which is one minus this.
    """
    return float(1 - predictions(outcome, risk).correct()[shift.most_shifted].mean())


def generalisation_gap(
    familiar_outcome: ArrayLike,
    familiar_risk: ArrayLike,
    shifted_outcome: ArrayLike,
    shifted_risk: ArrayLike,
    *,
    metric: str = "auroc",
) -> float:
    """A score on held-out records like the training ones, less that score on shifted records."""
    familiar = utility(familiar_outcome, familiar_risk)
    if metric not in familiar:
        raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(familiar)}.")
    return familiar[metric] - utility(shifted_outcome, shifted_risk)[metric]


def gap_correlation(gaps: ArrayLike, malignancies: ArrayLike) -> tuple[float, float]:
    """Pearson's r across periods, and its p-value. A positive r means a lack of robustness.

    Both are NaN with fewer than three periods, or when either series is constant.
    """
    pairs = np.column_stack([np.asarray(gaps, dtype=float), np.asarray(malignancies, dtype=float)])
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) < 3 or np.ptp(pairs, axis=0).min() < 1e-9:
        return np.nan, np.nan
    from scipy import stats

    r, p = stats.pearsonr(*pairs.T)
    return float(r), float(p)


def _flat(records: ArrayLike) -> Floats:
    values = np.asarray(records, dtype=float)
    if not values.size or not np.isfinite(values).all():
        raise InputError("The records must be encoded as numbers, with none missing.")
    return values.reshape(len(values), -1)


def _one_a_patient(patients: Ints, random: np.random.Generator) -> Ints:
    order = random.permutation(len(patients))
    return order[np.sort(np.unique(patients[order], return_index=True)[1])]
