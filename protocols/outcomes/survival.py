"""A time to an event, with censoring: proportional hazards over public bands of time.

A record's targets are whether the event happened, and when it or the censoring did. Its counts are
a 1 in the band of its event, or else a 1 shared between the two band edges around its censoring.
Summed, they are a life table: the events in each band, and then the censoring at each edge.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.classes import Classes, ClassOptions, LabelValues, TwoClasses
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, OutcomeKind, Targets
from protocols.records import cells
from protocols.records.faults import Fault
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.sections import ColumnName, Flag, Several

MAX_HORIZONS = 12
BAND_ENDS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)  # in multiples of the longest horizon
NEAR_A_HORIZON = 0.2  # in log time
LARGEST_LOG_RATIO = 12.0


class SurvivalOptions(LabelValues):
    duration: ColumnName = None
    """For a time to an event: the column that says when the event, or the censoring, happened."""
    horizons: Annotated[
        Several[Annotated[float, Field(ge=1e-6, le=1e12)]], Flag("H", "horizon")
    ] = Field(default=(), max_length=MAX_HORIZONS)
    """A time, in the unit of `duration`, by which to predict the event's risk."""

    @model_validator(mode="after")
    def _has_a_horizon(self) -> Self:
        if self.duration and not self.horizons:
            raise ValueError("--duration needs a --horizon: a time by which to predict the risk")
        return self


class Survival(OutcomeKind):
    """The score is the log of a record's hazard, relative to the baseline's.

    Attributes:
        horizons: The times by which a risk is predicted. Each ends a band.
        edges: The rising times between the bands, from 0.
        bands: How many bands there are.
    """

    name = "survival"
    Options = SurvivalOptions
    switch = "duration"
    meaning = "the outcome is the time to one event"
    censored = True

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        ends, self.horizons = (outcome.parameters.get(each, ()) for each in ("bands", "horizons"))
        self.edges, self.bands = np.array([0, *ends], float), len(ends)
        if outcome.separator:
            raise InputError("A time to an event has one event, and no list of findings.")
        whole = len(outcome.classes) == 2 and len(outcome.columns) == 1 and self.horizons
        if not (whole and (np.diff(self.edges) > 0).all() and set(self.horizons) <= set(ends)):
            raise InputError("A time to an event needs a duration, and bands that end at horizons.")
        self._event, (self.duration,) = TwoClasses(outcome), outcome.columns

    @classmethod
    def declare(cls, label: str, options: SurvivalOptions) -> Outcome:
        values = ClassOptions(classes=options.classes, positive=options.positive)
        event = Classes.declare(label, values)
        if len(event.classes) != 2:
            raise InputError(
                f"With --duration, the label says whether the event happened, but "
                f"{label!r} has {len(event.classes)} values. Name the event with "
                "--positive, and every other value counts as censored."
            )
        horizons = sorted(set(options.horizons))
        ends = [float(f"{horizons[-1] * each:.6g}") for each in BAND_ENDS]
        ends = [
            end for end in ends if np.abs(np.log(horizons) - np.log(end)).min() > NEAR_A_HORIZON
        ]
        parameters = {"horizons": tuple(horizons), "bands": tuple(sorted([*ends, *horizons]))}
        return event.model_copy(
            update={"task": cls.name, "columns": (options.duration,), "parameters": parameters}
        )

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        labelled, event = self._event.read(records, label)
        time = cells.numbers(records.column(self.duration))
        return labelled & (time >= 0), np.column_stack([event, np.nan_to_num(time)])

    def faults(self, records: Records, label: str) -> list[Fault]:
        return self._event.faults(records, label)

    def doubts(self, records: Records, label: str) -> list[str]:
        name, (labelled, targets) = self.duration, self.read(records, label)
        found, (event, time) = [], targets[labelled].T
        if unusable := (self._event.read(records, label)[0] & ~labelled).sum():
            found.append(f"{name!r} is blank, negative or not a number in {unusable:,} rows.")
        if len(time) and not (time >= self.horizons[-1]).any():
            found.append(
                f"nobody is followed as far as the horizon of {time_text(self.horizons[-1])}, "
                f"since {name!r} is at most {time.max():g}. Are they in the same unit?"
            )
        elif event.sum() >= ENOUGH_TO_JUDGE and not self.placed(targets[labelled])[0].any():
            found.append(f"every event is long after the horizon. Is {name!r} in the same unit?")
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets[:, :1] > 0)

    def informative(self, targets: Targets, shares: Floats) -> float:
        return float(shares[self.placed(targets)[0]].sum())

    def summary(self, targets: Targets) -> str:
        median = np.median(targets[:, 1]) if len(targets) else 0
        return f"{super().summary(targets)} Median {self.duration!r}: {median:g}."

    @property
    def cells(self) -> int:
        return 2 * self.bands + 1

    @property
    def extreme_cells(self) -> list[int]:
        """An event or a censoring within the first band."""
        return [0, self.bands, self.bands + 1]

    def counts(self, targets: Targets) -> Floats:
        event, band, along = self.placed(targets)
        counts, rows = np.zeros((len(targets), self.cells)), np.arange(len(targets))
        counts[rows, band] = event
        counts[rows, self.bands + band] = ~event * (1 - along)
        counts[rows, self.bands + band + 1] = ~event * along
        return counts[:, None]

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """An event is known only by its band, so ties and durations of 0 are nothing special."""
        event, band, along = self.placed(targets)
        hazards, ratio = self.hazards(baseline[0]), hazard_ratios(logits[:, 0])
        before, within = (np.cumsum(hazards) - hazards)[band] * ratio, hazards[band] * ratio
        return (np.where(event, 1 / special.exprel(within), -along * within) - before)[:, None]

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        chances = self.chances(logits[:, 0], self.hazards(baseline[0]), self.losses(baseline[0]))
        return np.asarray(chances[:, : self.bands].sum(axis=1, keepdims=True))

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        chances = self.chances(logits[:, 0], self.hazards(baseline[0]), self.losses(baseline[0]))
        drawn = (chances.cumsum(axis=1)[:, :-1] < generator.random((len(logits), 1))).sum(axis=1)
        return np.asarray(self.cell_targets[drawn])

    def own_baseline(self, baseline: Floats, logits: Floats, weights: Floats) -> Floats:
        """Those at most risk leave first, so a row's own hazard rises faster than the cohort's."""
        grid = np.linspace(-16, 10, 261)  # of a row's log cumulative hazard
        spared = np.average(np.exp(-np.exp(grid + logits)), axis=0, weights=weights)
        cohort = np.log(-np.log(spared.clip(1e-300, 1 - 1e-15)))
        wanted = np.log(self.hazards(baseline[0]).cumsum().clip(1e-12))
        hazards = np.diff(np.exp(np.interp(wanted, cohort, grid)), prepend=0)
        return self.chances(np.zeros(1), hazards, self.losses(baseline[0]))

    def risk_curves(self, baseline: Floats) -> dict[str, Callable[[Floats], Floats]]:
        def risk(hazard: float, logits: Floats) -> Floats:
            return np.asarray(-np.expm1(-hazard * hazard_ratios(logits)))

        hazards = np.interp(self.horizons, self.edges[1:], self.hazards(baseline[0]).cumsum())
        named = zip(self.horizons, hazards, strict=True)
        return {f"risk by {time_text(time)}": partial(risk, hazard) for time, hazard in named}

    def followed(self) -> dict[float, Floats]:
        """Of the rows censored around a band's edge, half are taken to have reached it."""
        cells = np.eye(self.cells)
        later = np.pad(self.at_risk(cells), ((0, 0), (0, 1))).T
        reached = np.r_[1, np.full(self.bands - 1, 0.5), 1][:, None] * cells[self.bands :]
        return dict(zip(self.edges.tolist(), later + reached, strict=True))

    # The life table

    @property
    def cell_targets(self) -> Targets:
        """(cells, 2): the targets of a row whose counts are all in one cell."""
        return np.column_stack(
            [np.arange(self.cells) < self.bands, np.r_[self.edges[1:], self.edges]]
        )

    def placed(self, targets: Targets) -> tuple[Bools, Ints, Floats]:
        """Return each row's event, its band and how far along that it is. Later events are censored."""
        time = np.minimum(targets[:, 1], self.edges[-1])
        band = np.searchsorted(self.edges[1:-1], time)
        along = (time - self.edges[band]) / np.diff(self.edges)[band]
        return (targets[:, 0] > 0) & (targets[:, 1] <= self.edges[-1]), band, along

    def at_risk(self, counts: Floats) -> Floats:
        """Return (..., bands) rows at risk, from (..., cells) counts."""
        leaving = counts[..., : self.bands] + counts[..., self.bands + 1 :]
        return np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]

    def hazards(self, counts: Floats) -> Floats:
        """Return each band's cumulative hazard, from (cells,) counts."""
        share = counts[: self.bands] / self.at_risk(counts).clip(1e-12)
        return np.asarray(-np.log1p(-share.clip(0, 0.999)))

    def losses(self, counts: Floats) -> Floats:
        """Return (..., bands): of the rows that reach a band, the share censored at its start."""
        lost = counts[..., self.bands : -1]
        return np.asarray(lost / (lost + self.at_risk(counts)).clip(1e-12)).clip(0, 1)

    @staticmethod
    def chances(logits: Floats, hazards: Floats, losses: Floats) -> Floats:
        """Return (rows, cells): each row's chance of ending in each cell."""
        spared = np.exp(-np.outer(hazard_ratios(logits), hazards))
        reaching = np.cumprod(np.pad(spared * (1 - losses), ((0, 0), (1, 0)), constant_values=1), 1)
        return np.hstack([reaching[:, :-1] * (1 - losses) * (1 - spared), reaching * [*losses, 1]])


def hazard_ratios(logits: Floats) -> Floats:
    """Return hazard ratios. Unlike numpy's, SciPy's exponential treats every entry alike."""
    limited = logits.clip(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
    return np.asarray(special.exp2(limited * math.log2(math.e)))


def time_text(time: float) -> str:
    """Return a time with no exponent and no needless zeros."""
    return np.format_float_positional(time, trim="-")
