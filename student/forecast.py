"""What a budget will buy, from the noise that graded votes would carry.

The outcome's signal is taken to be spread over independent directions, of which the j-th holds a
share in proportion to j^−decay. Votes are aimed by water-filling, and each direction is shrunk by
its privacy noise and its sampling error. What survives sets the AUROC, as for two normal classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from protocols.privacy.accounting import gaussian_budget
from protocols.search import first_true
from student.graded.aiming import water_filling

USEFUL = 0.93
TYPICAL_AUROC = 0.8
ASSUMED_PREVALENCE = 0.1
DIRECTIONS_A_COLUMN = 2.5
DECAYS = (0.3, 1.0, 2.0)  # a signal spread over every column, a usual one, and one in a few


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """`kept` is the student's AUROC above chance, as a share of a non-private model's.

    Attributes:
        columns: The table's feature columns.
        heads: The questions asked of a record.
        precision: One over the variance of the noise on all the rounds together, for votes of
            length 1.
    """

    patients: float
    columns: int
    epsilon: float
    delta: float
    precision: float
    prevalence: float = ASSUMED_PREVALENCE
    heads: int = 1

    def kept(self, auroc: float = TYPICAL_AUROC, decay: float = DECAYS[1]) -> float:
        """Return it for a task on which a model that knew the truth would have this AUROC."""
        separation = math.sqrt(2) * float(special.ndtri(auroc))
        curvature = self.prevalence * (1 - self.prevalence)
        signal = np.arange(1, round(DIRECTIONS_A_COLUMN * self.columns) + 1) ** -decay
        signal *= curvature * separation**2 / signal.sum()
        information = self.patients**2 * curvature * self.precision / math.sqrt(self.heads)
        noise = 1 / (information * water_filling(1 / signal, information))

        def lift(errors: float | np.ndarray) -> float:
            correlation = math.sqrt((signal**2 / (signal + errors)).sum() / signal.sum())
            return float(special.ndtr(correlation * separation / math.sqrt(2))) - 0.5

        return lift(noise + 1 / self.patients) / lift(1 / self.patients)

    def kept_range(self, auroc: float | None = None) -> tuple[float, float]:
        """Return it from a weak signal spread over every column to a strong one in a few."""
        luck = 0.5 / math.sqrt(self.patients * self.prevalence * (1 - self.prevalence))
        low, high = self.kept(auroc or 0.68, DECAYS[0]), self.kept(auroc or 0.88, DECAYS[2])
        return max(0.0, low - luck), min(1.05, high + luck)

    def patients_for(self, kept: float, auroc: float = TYPICAL_AUROC) -> int | None:
        found = _least(lambda n: replace(self, patients=n).kept(auroc) - kept, 100, 1e9)
        return math.ceil(found) if found else None

    def epsilon_for(self, kept: float, auroc: float = TYPICAL_AUROC) -> float | None:
        def mu(epsilon: float) -> float:
            return gaussian_budget(epsilon, self.delta) if self.delta else epsilon

        def surplus(epsilon: float) -> float:
            precision = self.precision * (mu(epsilon) / mu(self.epsilon)) ** 2
            return replace(self, precision=precision).kept(auroc) - kept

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
