"""Gaps between groups of patients: section 7.1 and appendix A.3."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from simulations.audits import predictions as shared
from student.quality.estimate import variance_by_patient
from student.quality.metrics import auroc_with_terms

GAPS = ("auroc", "parity", "recall", "specificity")
MIN_PATIENTS = 10
COLUMNS = ["group", "reference", "gap", "score", "value", "low", "high", "judged"]


class _Estimate(NamedTuple):
    """A statistic, each record's term of its linearisation, and a floor on its variance."""

    value: float
    terms: Floats
    min_variance: float = 0.0


def flagged_share(prevalence: float) -> float:
    """The operating point: flag twice as many records as have the outcome, and at most half."""
    return min(0.5, 2 * prevalence)


def fairness_gaps(
    outcome: ArrayLike,
    risk: ArrayLike,
    group: ArrayLike,
    *,
    threshold: float | None = None,
    reference: str | None = None,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Each group's AUROC, share flagged (parity), recall and specificity, less the reference's.

    One row for each group and gap: the group's own `score`, the gap's `value`, and its interval
    from `low` to `high`. The reference is the largest group unless named. Risks above `threshold`
    are flagged; by default that is `flagged_share` of the records. A group is not `judged`, and
    has no numbers, unless it and the reference each have ten patients with the outcome and ten
    without.

    Example:
        >>> gaps = fairness_gaps([0, 1] * 30, [0.2, 0.7] * 30, ["a"] * 40 + ["b"] * 20)
        >>> gaps.query("group == 'b'").value.tolist()
        [0.0, 0.0, 0.0, 0.0]
    """
    truth, chance = shared.one_question(outcome, risk)
    groups, people = shared.names(group, len(truth)), shared.codes(patients, len(truth))
    if threshold is None:
        threshold = float(np.quantile(chance, 1 - flagged_share(float(truth.mean()))))
    if reference is None:
        reference = str(groups.value_counts().idxmax())
    if reference not in groups.categories:
        raise InputError(f"No record is in the reference group {reference!r}. Name another.")
    estimates = {
        name: _estimates(truth, chance, chance > threshold, people, np.asarray(groups == name))
        for name in groups.categories
    }
    rows = []
    for name, own in estimates.items():
        base = estimates[reference]
        for gap in GAPS:
            if not own or not base:
                rows.append((name, reference, gap, np.nan, np.nan, np.nan, np.nan, False))
                continue
            value = own[gap].value - base[gap].value
            variance = variance_by_patient(own[gap].terms - base[gap].terms, people)
            if name != reference:
                variance = max(variance, own[gap].min_variance + base[gap].min_variance)
            half = shared.half_width(variance, confidence)
            rows.append(
                (name, reference, gap, own[gap].value, value, value - half, value + half, True)
            )
    return pd.DataFrame(rows, columns=COLUMNS)


def _estimates(
    truth: Bools, risk: Floats, flagged: Bools, patients: Ints, inside: Bools
) -> dict[str, _Estimate]:
    if min(len(np.unique(patients[inside & side])) for side in (truth, ~truth)) < MIN_PATIENTS:
        return {}
    terms = np.zeros(len(truth))
    auroc, terms[inside] = auroc_with_terms(truth[inside], risk[inside])
    return {
        "auroc": _Estimate(auroc, terms),
        "parity": _proportion(flagged, inside),
        "recall": _proportion(flagged, inside & truth),
        "specificity": _proportion(~flagged, inside & ~truth),
    }


def _proportion(hit: Bools, among: Bools) -> _Estimate:
    records, share = int(among.sum()), float(hit[among].mean())
    # A share of 0 or 1 still has an error: Agresti and Caffo 2000.
    shrunk = (share * records + 1) / (records + 2)
    return _Estimate(share, among * (hit - share) / records, shrunk * (1 - shrunk) / (records + 2))
