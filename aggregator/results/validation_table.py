"""validation.csv: every figure of a private validation, one to a row."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from protocols.study.study import Study
from student.quality.estimate import Estimate
from student.quality.quality import AT_THRESHOLD, EVERYONE, Quality
from student.tasks import Task

COLUMNS = ["group", "metric", "estimate", "lower", "upper"]
Figure = Estimate | float | None


def validation_source(study: Study, points: bool) -> str:
    """Return what a private validation's figures are of."""
    whom = "patients whom no teacher saw"
    if points:
        whom = "all the patients. The score is no risk, so its risks are those fitted to these patients"
    elif study.method.validate:
        whom = "all the patients, before recalibration"
    return f"From noisy counts over {whom}. The intervals include the noise."


def validation_table(
    qualities: Sequence[Quality], thresholds: Sequence[float], task: Task, *, points: bool
) -> pd.DataFrame:
    """Return everyone's rows, and then each group's. Only the headline measure is ever blank.

    With several heads, a metric names its head. Plain ones are then those of the last of several
    horizons, or else the classes' mean AUROC.

    Args:
        points: The risks were fitted to these patients, so everyone's calibration says nothing.
    """
    rows, headline = [], "auroc" if task.chance else task.measures[0].key
    for group, each in groupby(qualities, lambda quality: quality.group):
        heads = {own.head: _figures(own, thresholds, bool(group) or not points) for own in each}
        found = list(heads.values())[-1]
        if len(heads) > 1:
            found = (
                {"auroc": _mean([own["auroc"] for own in heads.values()])}
                if task.kind.has_classes
                else found
            )
            found = found | {
                f"{k} ({head})": v for head, own in heads.items() for k, v in own.items()
            }
        found = {headline: None} | found
        rows += [(group or EVERYONE, name, *_ends(figure)) for name, figure in found.items()]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table[table["estimate"].notna() | (table["metric"] == headline)].reset_index(drop=True)


def _figures(quality: Quality, thresholds: Sequence[float], calibration: bool) -> dict[str, Figure]:
    found: dict[str, Figure] = {**quality.estimates, "rows": quality.rows}
    risks = quality.risks
    if calibration:
        found["predicted"], found["calibration_error"] = (
            quality.predicted,
            quality.calibration_error,
        )
    if risks and calibration:
        found["calibration_slope"], found["calibration_intercept"] = (
            risks.slope(),
            risks.intercept(),
        )
    if risks:
        found.setdefault("brier_score", risks.brier_score())
        for each in map(risks.decision, thresholds):
            names = "flagged", *AT_THRESHOLD, "net_benefit"
            found |= {f"{name}_at_{each.threshold:g}": getattr(each, name) for name in names}
    return found


def _mean(figures: list[Figure]) -> Estimate | None:
    """The interval is as wide as any correlation between the heads could make it."""
    if not (known := [_ends(each) for each in figures if each]):
        return None
    value, low, high = np.mean(known, axis=0)
    return Estimate(value=value, low=low, high=high)


def _ends(figure: Figure) -> list[float]:
    ends = dict(figure).values() if isinstance(figure, Estimate) else (figure, None, None)
    return [np.nan if each is None else float(f"{each:.5g}") for each in ends]
