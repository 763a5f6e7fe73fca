"""Reading noisy life tables: what to believe, how far follow-up goes, and the hazards behind them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, band_of
from protocols.outcomes.life_table import LifeTable, hazard_ratios
from protocols.outcomes.survival import Survival
from student.calibration import Calibration
from student.counts import CountTable
from student.least_squares import least_squares
from student.tasks.tables import pooled_table

HAZARD_DRIFT = 0.7  # the prior deviation of the log hazard from one band to the next
# The prior of a calibration: its log slope, its bend, and the slope's change after the horizons.
USUAL_CURVE, CURVE_DEVIATIONS = np.array([0.1, 0, 0]), np.array([0.2, 0.2, 0.15])
MAX_TYPICAL = 1_000
FAINT, CLEAR = 2, 3.5  # deviations of the noise
# If follow-up ends at a horizon, at most this share is censored at the edge before.
USUAL_LOSS = 0.25


class LifeCounts(NamedTuple):
    """(heads, score bands, cells) `counts` without the cells that are only noise, and their `noise`."""

    kind: Survival
    counts: Floats
    noise: Floats

    @classmethod
    def of(cls, kind: Survival, tables: Sequence[CountTable]) -> Self:
        """Return the last table. The others are of the same rows, so they show part of its noise."""
        last, overall = tables[-1], pooled_table(tables)
        excess = last.counts.sum(axis=1, keepdims=True) - overall.counts
        kept = believed(kind, overall.counts[:, 0], overall.variance)[:, None]
        counts = kept * (last.counts - excess / last.counts.shape[1])
        noise = np.broadcast_to(kept * last.variance[:, None], counts.shape)
        return cls(kind, balanced(kind, counts, noise), noise)

    @classmethod
    def overall(cls, kind: Survival, tables: Sequence[CountTable]) -> Self:
        """Return all the tables as one band of scores."""
        return cls.of(kind, [pooled_table(tables)])

    @property
    def totals(self) -> Floats:
        """(heads, cells), over the bands of scores."""
        return np.asarray(self.counts.sum(axis=1))

    @property
    def occupied(self) -> Bools:
        """The bands of time in which rows are clearly at risk."""
        noise = self.noise[0].sum(axis=0)
        variance = self.kind.at_risk(noise)
        if self.kind.entry:  # Counting forwards from the entries gives a second estimate.
            variance *= 1 - variance / noise[:-1].sum()
        least = ENOUGH_TO_JUDGE + CLEAR * np.sqrt(variance.clip(0))
        return np.asarray(self.kind.at_risk(self.totals[0]) > least)

    @property
    def shows_events(self) -> bool:
        """Whether the events by the last horizon stand clear of the noise."""
        early = np.flatnonzero(self.kind.edges[1:] <= self.kind.horizons[-1])
        return bool(self.totals[0, early].sum() > FAINT * np.sqrt(self.noise[0][:, early].sum()))

    @property
    def start(self) -> int:
        """The band from which risks count: the first, unless entry is clearly later, as at an age."""
        first = int(self.occupied.argmax())
        return first if first > 1 else 0

    @property
    def capped(self) -> Bools:
        """The bands that end at a horizon at which follow-up does too."""
        kind, occupied = self.kind, self.occupied
        last = occupied & ~np.r_[occupied[1:], False] & np.isin(kind.edges[1:], kind.horizons)
        return np.asarray(last & (kind.life_table(self.totals).losses < USUAL_LOSS))

    @property
    def followed(self) -> Bools:
        """The bands to whose end rows are followed. Being censored within one does not show that."""
        reached = np.r_[self.occupied[1:], False] | self.capped
        until = np.logical_or.accumulate(reached[::-1])[::-1]
        return np.asarray(until & (np.arange(self.kind.bands) >= self.start))


def believed(kind: Survival, counts: Floats, noise: Floats) -> Bools:
    """Return which (heads, cells) to believe: not those after the last clear one.

    Where censoring is all that the cells of the edges hold, faint ones are not believed either.
    """
    bands, sizes = kind.bands, np.abs(counts) if kind.entry else counts
    clear = sizes > np.minimum(FAINT * np.sqrt(noise), sizes.max() - 1e-9)
    edges = np.r_[np.arange(bands) + 1, np.arange(bands + 1), [0] * bool(kind.entry)]
    kept = np.tile(edges <= edges[clear.any(axis=0)].max(initial=1), (len(counts), 1))
    if not (kind.entry or kind.outcome.competing):
        kept[:, bands:] = clear[:, bands:]
    return kept


def balanced(kind: Survival, counts: Floats, noise: Floats) -> Floats:
    """Return the nearest (..., cells) counts in which as many rows leave as enter."""
    if not kind.entry:
        return counts
    flows = noise * (np.arange(kind.cells) < kind.cells - 1)
    excess = counts[..., :-1].sum(axis=-1, keepdims=True)
    return np.asarray(counts - excess * flows / flows.sum(axis=-1, keepdims=True))


def ending(kind: Survival, counts: Floats) -> Bools:
    """Return the bands in which follow-up ends: most rows without an event do not get through."""
    through = kind.at_risk(counts) - counts[: kind.bands]
    return np.asarray(counts[kind.censoring][:-1] > 1.5 * through)


def typical_rows(scores: Floats, most: int) -> Floats:
    """Return at most so many of the (rows, heads) scores, at even quantiles of the first head's."""
    size = min(len(scores), most)
    places = ((np.arange(size) + 0.5) * len(scores) / size).astype(int)
    return np.asarray(scores[np.argsort(scores[:, 0])[places]])


def fitted_hazards(kind: Survival, scores: Floats, tables: Sequence[CountTable]) -> Calibration:
    """Return the hazards and the curves under which typical `scores` best explain the counts."""
    scores = typical_rows(scores, MAX_TYPICAL * scores.shape[1] ** 2)
    found, bands = LifeCounts.of(kind, tables), band_of(scores, tables[-1].edges)
    table, start = kind.life_table(found.totals), LifeCounts.overall(kind, tables).start
    fits = [
        _CauseFit(kind, table, start, own, band == np.arange(len(counts))[:, None], counts, noise)
        for own, band, counts, noise in zip(
            scores.T, bands.T, found.counts, found.noise, strict=True
        )
    ]
    for _ in range(3):
        for fit in fits:
            others = (each.hazards(each.free) for each in fits if each is not fit)
            fit.refine(sum(others, np.zeros(1)))
    each_head = [dict(fit.calibration(fit.free)) for fit in fits]
    return Calibration(**{name: sum((own[name] for own in each_head), ()) for name in each_head[0]})


class _CauseFit:
    """One cause's hazard in each band of time and its curve, which together are `free`.

    Args:
        start: The first band with a hazard.
        scores: (rows,), of typical records.
        members: (score bands, rows), which of those lie in each.
        counts, noise: (score bands, cells).
    """

    def __init__(
        self,
        kind: Survival,
        table: LifeTable,
        start: int,
        scores: Floats,
        members: Bools,
        counts: Floats,
        noise: Floats,
    ) -> None:
        self._table, self._scores, self._members = table, scores, members.astype(float)
        self._bands, self._late = kind.bands, kind.edges[1:] > kind.horizons[-1]
        self._events, self._at_risk = counts[:, : kind.bands], kind.at_risk(counts).clip(0)
        self._noise = noise[:, : kind.bands], kind.at_risk(noise)
        widths = np.diff(kind.edges) * (np.arange(kind.bands) >= start)
        self._used = members.any(axis=1, keepdims=True) & (self._noise[1] > 0) & (widths > 0)
        person_time = max((self._at_risk * widths).sum(), widths[start])
        self._crude = max(self._events.sum(), 1) / person_time * widths
        self.free: Floats = np.r_[np.zeros(kind.bands), USUAL_CURVE]

    def calibration(self, free: Floats) -> Calibration:
        return Calibration(
            centre=(float(self._scores.mean()),),
            intercept=(0,),
            slope=(math.exp(free[self._bands]),),
            bend=(0.9 * math.tanh(free[self._bands + 1]),),
            threshold=(0.5,),
            baseline=np.cumsum(self._crude * np.exp(free[: self._bands])).tolist(),
        )

    def hazards(self, free: Floats) -> Floats:
        """Return (rows, bands): each typical record's cumulative hazard over each band."""
        logits = np.outer(self.calibration(free).curve(0, self._scores), 1 + self._late * free[-1])
        return np.asarray(hazard_ratios(logits) * self._crude * np.exp(free[: self._bands]))

    def refine(self, others: Floats) -> None:
        """Refit, with the weights of the fit so far, and given the other causes' `hazards`."""
        share, (of_events, of_at_risk) = self._shares(self.free, others), self._noise
        variance = self._at_risk * share * (1 - share) + 0.1
        variance += of_events * (1 - 2 * share) + share**2 * of_at_risk
        misfit = partial(self._misfit, others=others, deviations=np.sqrt(variance))
        self.free = least_squares(misfit, self.free, limit=15)

    def _shares(self, free: Floats, others: Floats) -> Floats:
        """Return, for each band of scores and of time, the share at risk who have the event."""
        spared = np.exp(-self.hazards(free))
        at_risk = self._table.at_risk(spared * np.exp(-others)) * np.exp(-others / 2) + 1e-12
        ended = self._members @ (at_risk * (1 - spared))
        return np.asarray(ended / (self._members @ at_risk + 1e-30))

    def _misfit(self, free: Floats, others: Floats, deviations: Floats) -> Floats:
        errors = (self._events - self._at_risk * self._shares(free, others)) / deviations
        levels, curve = np.split(free, [self._bands])
        priors = np.diff(levels) / HAZARD_DRIFT, (curve - USUAL_CURVE) / CURVE_DEVIATIONS
        return np.concatenate([errors[self._used], *priors, levels[:1] / 5])
