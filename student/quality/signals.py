"""How an outcome's headline measure follows from its signal, for forecasts.

A `quality` is that measure for a model that knew the truth. Each class gives a weak, a typical and
a strong one.
"""

import math

from scipy import special

from protocols.outcomes.number import HUBER


class RankSignal:
    """For an AUROC, as of two normal classes."""

    weak, typical, strong = 0.68, 0.8, 0.88

    def curvature(self, prevalence: float) -> float:
        """Return the variance of a residual, as a share of the square of the largest."""
        return prevalence * (1 - prevalence)

    def information(self, quality: float, prevalence: float) -> float:
        """Return what one patient tells of the true score, in all its directions."""
        return 2 * self.curvature(prevalence) * float(special.ndtri(quality)) ** 2

    def gain(self, quality: float, explained: float) -> float:
        """Return the measure above chance, for a score that explains this share of the true one."""
        return float(special.ndtr(math.sqrt(explained) * special.ndtri(quality))) - 0.5


class ConcordanceSignal(RankSignal):
    """For Harrell's C, as for a yes-or-no outcome with as many events, which errs low."""

    def curvature(self, prevalence: float) -> float:
        return super().curvature(min(prevalence, 0.5))


class VarianceSignal:
    """For an R², or any share of the outcome's variation that is explained."""

    weak, typical, strong = 0.1, 0.3, 0.6

    def curvature(self, prevalence: float) -> float:
        return 1 / HUBER**2

    def information(self, quality: float, prevalence: float) -> float:
        return quality / (1 - quality)

    def gain(self, quality: float, explained: float) -> float:
        return quality * explained


Signal = RankSignal | VarianceSignal
