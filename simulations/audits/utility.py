"""How good the predictions are: section 5 and appendix H.1."""

import pandas as pd
from numpy.typing import ArrayLike

from simulations.audits.predictions import one_question, predictions
from student.quality.metrics import risk_bands, risk_scores


def utility(outcome: ArrayLike, risk: ArrayLike) -> dict[str, float]:
    """AUROC, AUPRC, accuracy, Brier score and calibration error.

    Several classes or findings are scored one at a time and averaged, and the best and worst
    AUROC are added.

    Example:
        >>> utility([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9])["auroc"]
        0.75
    """
    each = utility_by_finding(outcome, risk)
    scores = {str(name): float(value) for name, value in each.mean().items()}
    scores["accuracy"] = float(predictions(outcome, risk).correct().mean())
    if len(each) > 1:
        scores |= {"best_auroc": each["auroc"].max(), "worst_auroc": each["auroc"].min()}
    return scores


def utility_by_finding(outcome: ArrayLike, risk: ArrayLike) -> pd.DataFrame:
    """One row for each finding or class. One that no record has, or all have, gets no AUROC."""
    given = predictions(outcome, risk)
    return pd.DataFrame(map(risk_scores, given.truth.T, given.risk.T))


def calibration_curve(outcome: ArrayLike, risk: ArrayLike) -> pd.DataFrame:
    """The `predicted` and `observed` rate in each tenth of the records, by risk."""
    predicted, observed, records = risk_bands(*one_question(outcome, risk))
    return pd.DataFrame({"predicted": predicted, "observed": observed, "records": records})
