"""A number between public bounds, under Huber's loss.

The overall counts are a histogram of the number, which gives its centre and scale. Scores are in
those units. Counts by band of the score are histograms of what the score leaves unexplained.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, Targets
from protocols.outcomes.options import NumberOptions
from protocols.outcomes.quantities import NumericKind, quantities
from protocols.records import cells
from protocols.records.outcome import Outcome
from protocols.records.records import Records

CELLS = 32
FINEST, CROWDING = 0.0005, 0.12  # how closely, and how much, the histogram's knots gather near 0
HUBER = 2.0  # the largest residual that a vote carries
LEAST_UNEXPLAINED = 0.05  # of the variance, in a made-up label
_ERROR_GRID = 0.25 * np.sinh(np.linspace(-4.7, 4.7, 2 * CELLS + 1))
ERROR_EDGES, ERROR_MIDDLES = _ERROR_GRID[::2], _ERROR_GRID[1::2]


class Number(NumericKind):
    """The score is the prediction, in standard deviations of the number about its mean."""

    name = "number"
    Options = NumberOptions
    switch = "bounds"
    meaning = "the label is a number"
    cells = CELLS

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        bounds = outcome.parameters.get("bounds", ())
        if len(outcome.classes) != 1 or len(bounds) != 2 or not bounds[0] < bounds[1]:
            raise InputError("A numeric outcome needs one name, and two rising bounds.")
        self.low, self.high = bounds

    @classmethod
    def declare(cls, label: str, options: NumberOptions) -> Outcome:
        return Outcome(classes=(label,), task=cls.name, parameters={"bounds": options.bounds})

    def options(self) -> dict[str, Any]:
        return {"bounds": (self.low, self.high)}

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        values = self._values(records, label)
        return ~np.isnan(values), np.nan_to_num(values).clip(self.low, self.high)[:, None]

    def doubts(self, records: Records, label: str) -> list[str]:
        values, found = self._values(records, label), super().doubts(records, label)
        if (outside := values[(values < self.low) | (values > self.high)]).size:
            found.append(
                f"{label!r} is outside its bounds in {outside.size:,} rows, such as {outside[0]:g}. "
                f"They count as the nearest bound. If that value means unknown, use --missing "
                f"'{label}={outside[0]:g}'."
            )
        known = values[~np.isnan(values)]
        if known.size < ENOUGH_TO_JUDGE:
            return found
        if 2 * known.std() < self._spacing(known.mean()):
            found.append(f"the bounds are far wider than {label!r} varies. Tighter ones help.")
        if len(different := np.unique(known)) == 2:
            found.append(
                f"{label!r} has only two values. Leave out --bounds, or its effects may be far off."
            )
        elif (
            different[0] == 0
            and len(different) > ENOUGH_TO_JUDGE
            and different[1] > np.ptp(different[1:]) / 4
        ):
            found.append(
                f"{label!r} holds 0, far below its other values. If that means unknown, use "
                f"--missing '{label}=0'."
            )
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets > np.median(targets))

    def summary(self, targets: Targets) -> str:
        low, median, high = np.quantile(targets, [0.25, 0.5, 0.75]) if len(targets) else (0, 0, 0)
        return f"The label has a median of {median:g}, and quartiles of {low:g} and {high:g}."

    def extreme(self, targets: Targets) -> Floats:
        return np.asarray(self.counts(targets)[:, 0, [0, -1]].sum(axis=1))

    def counts(self, targets: Targets) -> Floats:
        """A row is shared between the two knots around it, so that the histogram keeps its mean."""
        knots, values, rows = self.knots, targets[:, 0], np.arange(len(targets))
        below = np.searchsorted(knots[1:-1], values)
        along = (values - knots[below]) / np.diff(knots)[below]
        counts = np.zeros((len(targets), 1, CELLS))
        counts[rows, 0, below], counts[rows, 0, below + 1] = 1 - along, along
        return counts

    def banded_counts(self, targets: Targets, scores: Floats, baseline: Floats) -> Floats:
        centre, scale = self.units(baseline)
        return error_counts((targets - centre) / scale - scores)

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        """Huber's, which a long tail cannot swamp. Calibration restores the mean that they miss."""
        centre, scale = self.units(baseline)
        return np.asarray(((targets - centre) / scale - logits).clip(-HUBER, HUBER))

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        return np.ones_like(logits)

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        (centre, scale), chances = self.units(baseline), baseline[0] / baseline.sum()
        errors = generator.choice(self.knots, logits.shape, p=chances) - centre
        unexplained = max(1 - float(logits.var()), LEAST_UNEXPLAINED)
        return np.asarray(centre + scale * logits + errors * math.sqrt(unexplained))

    @property
    def cell_targets(self) -> Targets:
        return self.knots[:, None]

    @cached_property
    def knots(self) -> Floats:
        """The histogram's. They gather near 0, or the bound nearest to it, as skewed numbers do."""
        span, anchor = self.high - self.low, np.clip(0, self.low, self.high)
        offsets = np.sinh(np.linspace(-1, 1, 2_001) * np.arcsinh(1 / FINEST)) * FINEST
        values = np.unique((anchor + span * offsets).clip(self.low, self.high))
        warped = (values - anchor) / span + CROWDING * np.arcsinh((values - anchor) / span / FINEST)
        return np.asarray(np.interp(np.linspace(warped[0], warped[-1], CELLS), warped, values))

    def units(self, baseline: Floats) -> tuple[float, float]:
        """Return the mean and the standard deviation of the histogram, or a knot's share of it."""
        shares = baseline[0] / baseline.sum()
        centre = shares @ self.knots
        deviation = np.sqrt(shares @ (self.knots - centre) ** 2)
        return float(centre), float(np.fmax(deviation, self._spacing(centre) / 4))

    def _values(self, records: Records, label: str) -> Floats:
        """Outside the bounds, a usual code for "unknown" is taken for one."""
        values = quantities(records.column(label))
        coded = np.isin(values, cells.SENTINELS) & ((values < self.low) | (values > self.high))
        return np.where(coded, np.nan, values)

    def _spacing(self, value: float) -> float:
        """Return the distance between the knots around a value."""
        return float(np.interp(value, self.knots[:-1], np.diff(self.knots)))


def error_counts(errors: Floats) -> Floats:
    """Return (…, cells): a 1 in the bin of each error, which is in standard deviations."""
    return np.eye(CELLS)[np.searchsorted(ERROR_EDGES[1:-1], errors)]
