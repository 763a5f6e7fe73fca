"""validation.csv: every figure of a private validation, one to a row."""

from collections.abc import Mapping, Sequence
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


def validated_headline(qualities: Sequence[Quality], task: Task, points: bool) -> str | None:
    """Return what `--validate` found in one sentence, if it could judge."""
    if not (overall := [each for each in qualities if each.judged and not each.group]):
        return None
    last, measure = overall[-1], task.measures[0]
    found = _mean([each.auroc for each in overall]) if task.kind.has_classes else None
    text = f"{'mean ' * bool(found and overall[1:])}{measure.name} is "
    text += f"{found or last.estimates[measure.key]:.3f}"
    if error := last.estimates.get("mae"):
        text += f", and its mean absolute error is {error.value:.3g}"
    elif not (points or (found and overall[1:])):
        text += f", and its risks are off by {last.calibration_error:.3f} on average"
    return f"By a private estimate, its {text}."


def validation_table(
    qualities: Sequence[Quality],
    thresholds: Sequence[float],
    task: Task,
    cutoffs: Mapping[float, float],
) -> pd.DataFrame:
    """Return everyone's rows, and then each group's. Only the headline measure is ever blank.

    With several heads, a metric names its head. Plain ones are then those of the last of several
    horizons, or else the classes' mean AUROC.

    Args:
        cutoffs: The risks of a column of points. They were fitted to these patients, so everyone's
            calibration says nothing.
    """
    rows, headline = [], "auroc" if task.chance else task.measures[0].key
    named = {f"{each:g}": each for each in thresholds}
    named |= {f"score_{score:g}": risk for score, risk in cutoffs.items()}
    for group, each in groupby(qualities, lambda quality: quality.group):
        heads = {own.head: _figures(own, named, bool(group or not cutoffs)) for own in each}
        found = {headline: None} | list(heads.values())[-1]
        if len(heads) > 1 and task.kind.has_classes:
            found = {headline: _mean([own[headline] for own in heads.values()])}
        if len(heads) > 1:
            found |= {f"{k} ({head})": v for head, own in heads.items() for k, v in own.items()}
        if not group:
            found |= {f"risk_at_score_{score:g}": risk for score, risk in cutoffs.items()}
        rows += [(group or EVERYONE, name, *_ends(figure)) for name, figure in found.items()]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table[table["estimate"].notna() | (table["metric"] == headline)].reset_index(drop=True)


def _figures(
    quality: Quality, thresholds: dict[str, float], calibration: bool
) -> dict[str, Figure]:
    found: dict[str, Figure] = {**quality.estimates, "rows": quality.rows}
    if calibration:
        found |= {"predicted": quality.predicted, "calibration_error": quality.calibration_error}
    if not (risks := quality.risks):
        return found
    if calibration:
        found |= {"calibration_slope": risks.slope(), "calibration_intercept": risks.intercept()}
    found["brier_score"] = risks.brier_score()
    for at, threshold in thresholds.items():
        decision, names = risks.decision(threshold), ("flagged", *AT_THRESHOLD, "net_benefit")
        found |= {f"{name}_at_{at}": getattr(decision, name) for name in names}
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
