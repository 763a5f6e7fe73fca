"""Life tables over public bands of time.

A record's targets are whether the event happened, and when it or the censoring did. Its counts are
a 1 in the band of its event, or else a 1 shared between the two band edges around its censoring.
Summed, they are a life table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from student.counts import CountTable
from student.tasks.tables import pooled_table
from student.tasks.task import Targets

LARGEST_LOG_RATIO = 12.0


@dataclass(frozen=True, eq=False)
class TimeBands:
    """The bands between rising `edges`, which start at 0."""

    edges: Floats

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def cells(self) -> int:
        """One for the events in each band, and then one for the censoring at each edge."""
        return 2 * self.size + 1

    @property
    def cell_targets(self) -> Targets:
        """(cells, 2): the targets of a row whose counts are all in one cell."""
        return np.column_stack(
            [np.arange(self.cells) < self.size, np.r_[self.edges[1:], self.edges]]
        )

    def counts(self, targets: Targets) -> Floats:
        """Return (rows, cells): what each row adds to a life table."""
        event, band, along = self.placed(targets)
        counts, rows = np.zeros((len(targets), self.cells)), np.arange(len(targets))
        counts[rows, band] = event
        counts[rows, self.size + band] = ~event * (1 - along)
        counts[rows, self.size + band + 1] = ~event * along
        return counts

    def placed(self, targets: Targets) -> tuple[Bools, Ints, Floats]:
        """Return each row's event, its band and how far along that it is. Later events are censored."""
        time = np.minimum(targets[:, 1], self.edges[-1])
        band = np.searchsorted(self.edges[1:-1], time)
        along = (time - self.edges[band]) / np.diff(self.edges)[band]
        return (targets[:, 0] > 0) & (targets[:, 1] <= self.edges[-1]), band, along

    def at_risk(self, counts: Floats) -> Floats:
        """Return (..., bands) rows at risk, from (..., cells) counts."""
        leaving = counts[..., : self.size] + counts[..., self.size + 1 :]
        return np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]

    def hazards(self, counts: Floats) -> Floats:
        """Return each band's cumulative hazard, from (cells,) counts."""
        share = counts[: self.size] / self.at_risk(counts).clip(1e-12)
        return np.asarray(-np.log1p(-share.clip(0, 0.999)))

    def losses(self, counts: Floats) -> Floats:
        """Return (..., bands): of the rows that reach a band, the share censored at its start."""
        lost = counts[..., self.size : -1]
        return np.asarray(lost / (lost + self.at_risk(counts)).clip(1e-12)).clip(0, 1)

    def ending(self, counts: Floats) -> Bools:
        """Return the bands in which follow-up ends: most rows without an event do not get through."""
        through = self.at_risk(counts) - counts[: self.size]
        return np.asarray(counts[self.size : -1] > 1.5 * through)

    def chances(self, logits: Floats, hazards: Floats, losses: Floats) -> Floats:
        """Return (rows, cells): each row's chance of ending in each cell."""
        spared = np.exp(-np.outer(hazard_ratios(logits), hazards))
        reaching = np.cumprod(np.pad(spared * (1 - losses), ((0, 0), (1, 0)), constant_values=1), 1)
        return np.hstack([reaching[:, :-1] * (1 - losses) * (1 - spared), reaching * [*losses, 1]])

    def status(self, counts: Floats, last: int) -> tuple[Floats, Floats]:
        """Return each score band's rows with and without an event by the end of a band of time.

        `counts` is (..., score bands, cells). Events are weighted up for censoring.
        """
        followed = np.cumprod(1 - self.losses(counts.sum(axis=-2)), axis=-1).clip(0.01)
        cases = (counts[..., : last + 1] / followed[..., None, : last + 1]).sum(axis=-1)
        return cases, counts.sum(axis=-1) - cases

    def concordance(self, counts: Floats) -> Floats:
        """Return Harrell's C from (..., score bands, cells).

        Two events in one band of time are a pair too. Under constant hazards there, the chance that
        one comes first is a half, plus about a twelfth of the difference in cumulative hazard.
        """
        events, at_risk = counts[..., : self.size], self.at_risk(counts)
        later, happened = at_risk - events, events.sum(axis=-2)
        across = (events * (np.cumsum(later, axis=-2) - later / 2)).sum(axis=-2)
        hazards = -np.log1p(-(events / at_risk.clip(1)).clip(0, 0.95))
        lower_less_higher = 2 * np.cumsum(events, axis=-2) - events - happened[..., None, :]
        within = happened**2 / 4 + (events * hazards * lower_less_higher).sum(axis=-2) / 12
        pairs = happened * (later.sum(axis=-2) + happened / 2)
        return np.asarray((across + within).sum(axis=-1) / pairs.sum(axis=-1).clip(1))


def totals(tables: Sequence[CountTable]) -> tuple[Floats, Floats]:
    """Return the (cells,) counts of all the tables together, and their noise."""
    overall = pooled_table(tables)
    return overall.counts[0, 0], overall.variance[0]


def believed(counts: Floats, noise: Floats) -> Bools:
    """Return which (cells,) to believe: not those after the last clear one, nor faint censoring."""
    bands = len(counts) // 2
    clear = counts > np.minimum(2 * np.sqrt(noise), counts.max() - 1e-9)
    reached = max(np.r_[np.arange(bands) + 1, np.arange(bands + 1)][clear].max(initial=1), 1)
    return np.asarray(np.r_[np.arange(bands) < reached, clear[bands:]])


def hazard_ratios(logits: Floats) -> Floats:
    """Return hazard ratios. Unlike numpy's, SciPy's exponential treats every entry alike."""
    limited = logits.clip(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
    return np.asarray(special.exp2(limited * math.log2(math.e)))
