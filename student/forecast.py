"""What a budget will buy, from the noise that graded votes would carry.

The outcome's signal is taken to be spread over independent directions, of which the j-th holds a
share in proportion to j^−decay. Votes are aimed by water-filling, and each direction is shrunk by
its privacy noise and its sampling error. What survives sets the outcome's headline measure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from protocols.privacy.accounting import gaussian_budget
from protocols.search import first_true
from student.graded.aiming import water_filling
from student.quality.signals import Signal

USEFUL = 0.93
MOST_KEPT = 1.05
ASSUMED_PREVALENCE = 0.1
DIRECTIONS_A_COLUMN = 2.5
DECAYS = (0.3, 1.0, 2.0)  # a signal spread over every column, a usual one, and one in a few


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """`kept` is the student's headline measure above chance, as a share of a non-private model's.

    A `quality` is that measure for a model that knew the truth.

    Attributes:
        columns: The table's feature columns.
        heads: The questions asked of a record.
        precision: One over the variance of the noise on all the rounds together, for votes of
            length 1.
    """

    signal: Signal
    patients: float
    columns: int
    epsilon: float
    delta: float
    precision: float
    prevalence: float = ASSUMED_PREVALENCE
    heads: int = 1

    def kept(self, quality: float | None = None, decay: float = DECAYS[1]) -> float:
        quality, curvature = quality or self.signal.typical, self.signal.curvature(self.prevalence)
        signal = np.arange(1, round(DIRECTIONS_A_COLUMN * self.columns) + 1) ** -decay
        signal *= self.signal.information(quality, self.prevalence) / signal.sum()
        information = self.patients**2 * curvature * self.precision / math.sqrt(self.heads)
        noise = 1 / (information * water_filling(1 / signal, information))
        private, plain = (
            self.signal.gain(quality, (signal**2 / (signal + errors)).sum() / signal.sum())
            for errors in (noise + 1 / self.patients, 1 / self.patients)
        )
        return private / plain

    def kept_range(self, quality: float | None = None) -> tuple[float, float]:
        """Return it from a weak signal spread over every column to a strong one in a few."""
        sampling_error = 0.5 / math.sqrt(self.patients * self.signal.curvature(self.prevalence))
        low = self.kept(quality or self.signal.weak, DECAYS[0])
        high = self.kept(quality or self.signal.strong, DECAYS[2])
        return max(0.0, low - sampling_error), min(MOST_KEPT, high + sampling_error)

    def patients_for(self, kept: float, quality: float | None = None) -> int | None:
        found = _least(lambda n: replace(self, patients=n).kept(quality) - kept, 100, 1e9)
        return math.ceil(found) if found else None

    def epsilon_for(self, kept: float, quality: float | None = None) -> float | None:
        def mu(epsilon: float) -> float:
            return gaussian_budget(epsilon, self.delta) if self.delta else epsilon

        def surplus(epsilon: float) -> float:
            precision = self.precision * (mu(epsilon) / mu(self.epsilon)) ** 2
            return replace(self, precision=precision).kept(quality) - kept

        return _least(surplus, 0.01, 100)

    def warning(self) -> str | None:
        """Return what would help, if the student is likely to fall well short."""
        if self.kept() >= USEFUL:
            return None
        patients, epsilon = self.patients_for(USEFUL), self.epsilon_for(USEFUL)
        helps = [f"about {float(f'{patients:.2g}'):,.0f} patients"] if patients else []
        helps += [f"an ε of about {epsilon:.2g}"] if epsilon else []
        return (
            f"The data is too small for this budget. With about {self.patients:,.0f} patients and "
            f"{self.columns} columns at ε = {self.epsilon:g}, the student may keep only about "
            f"{self.kept():.0%} of a non-private model's gain over chance, if the outcome is as rare "
            f"as {self.prevalence:.0%}. What would help: "
            f"{', or '.join([*helps, 'fewer, well-chosen columns (--features)'])}. "
            "`fedpate plan` explores these."
        )


def _least(surplus: Callable[[float], float], low: float, high: float) -> float | None:
    """Return the value from `low` to `high` at which a rising `surplus` reaches 0, if it does."""
    if surplus(high) < 0:
        return None
    if surplus(low) >= 0:
        return low
    return math.exp(first_true(lambda at: surplus(math.exp(at)) >= 0, *np.log([low, high])))
