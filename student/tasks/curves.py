"""Table 1's lines for a time to an event: its curves, and the numbers at risk."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from protocols.arrays import Floats
from protocols.outcomes.life_table import incidence
from protocols.outcomes.survival import Survival, time_text
from student.counts import CountTable
from student.quality.estimate import Estimate, redrawn, renoised, resampled_estimate
from student.tasks.life_table import LifeCounts, balanced, fitted_hazards
from student.tasks.tables import Statistic, pooled_table

SURVIVAL, INCIDENCE, COMPETING = "survival", "cumulative incidence", "competing incidence"
CURVES = SURVIVAL, INCIDENCE, COMPETING
AT_RISK = "at risk"


def smoothed_hazards(kind: Survival, tables: Sequence[CountTable]) -> Floats:
    """Return the cohort's (heads, bands) cumulative hazards, which rise and change gradually."""
    heads = len(kind.outcome.heads)
    fitted = fitted_hazards(kind, np.zeros((1, heads)), [pooled_table(tables)])
    return np.reshape(fitted.baseline, (heads, -1))


def event_shares(
    kind: Survival, tables: Sequence[CountTable], generator: np.random.Generator
) -> Iterator[Statistic]:
    """Yield the share of the patients who were seen to have each event."""
    found = LifeCounts.overall(kind, tables)
    both = found.totals, renoised(found.totals, found.noise[:, 0], generator)
    # Later events are not counted, which needs saying only if follow-up may go on that long.
    until = f" by {time_text(kind.edges[-1])}" if found.occupied[-1] else ""
    patients = slice(-1, None) if kind.entry else slice(None)
    for head, name in enumerate(("event", "competing event")[: len(found.counts)]):
        shares = (
            each[..., head, : kind.bands].sum(-1) / each[..., head, patients].sum(-1).clip(1)
            for each in both
        )
        yield Statistic("share", name + until, resampled_estimate(*shares))


def curve_points(
    kind: Survival, tables: Sequence[CountTable], generator: np.random.Generator
) -> Iterator[Statistic]:
    """Yield the Kaplan-Meier curve and any Aalen-Johansen ones, as far as rows are followed."""
    found = LifeCounts.overall(kind, tables)
    noise = found.noise[:, 0]
    again = balanced(kind, redrawn(found.totals, noise, generator), noise)
    shares = (
        again[..., : kind.bands]
        / kind.at_risk(again).clip(1)
        * np.logical_or.accumulate(found.followed)
    )
    redrawn_hazards = -np.log1p(-shares.clip(-1, 0.999)).cumsum(axis=-1)
    curves = _curves(smoothed_hazards(kind, tables)[None]), _curves(redrawn_hazards)
    for name, (curve,), others in zip(CURVES, *curves, strict=False):
        for band in np.flatnonzero(found.followed):
            point = resampled_estimate(curve[band], others[:, band])
            yield Statistic(name, time_text(kind.edges[band + 1]), point)


def numbers_at_risk(kind: Survival, table: CountTable) -> Iterator[Statistic]:
    """Yield them at 0 and at the curve's times.

    Of the rows censored around an edge, half are taken to have reached it, unless follow-up ends there.
    """
    found, cells = LifeCounts.overall(kind, [table]), np.eye(kind.cells)
    later = np.pad(kind.at_risk(cells), ((0, 0), (0, 1))).T
    reached = np.r_[not kind.entry, np.where(found.capped, 1, 0.5)][:, None] * cells[kind.censoring]
    for edge in np.flatnonzero(np.r_[not found.start, found.followed]):
        weights = later[edge] + reached[edge]
        count, variance = weights @ found.totals[0], weights**2 @ found.noise[0, 0]
        estimate = Estimate.normal(count, variance, (0, math.inf))
        yield Statistic(AT_RISK, time_text(kind.edges[edge]), estimate)


def _curves(hazards: Floats) -> list[Floats]:
    """Return each of `CURVES` as (tables, bands), from (tables, heads, bands) cumulative hazards."""
    free = np.exp(-hazards.sum(axis=1))
    if hazards.shape[1] == 1:
        return [free]
    risk = np.column_stack(incidence([np.ones(1)] * 2, hazards.transpose(1, 2, 0)))
    return [free, risk, 1 - free - risk]
