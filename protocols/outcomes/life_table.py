"""How a cohort passes through bands of time: who enters, who is censored, and who has which event."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from protocols.arrays import Floats

LARGEST_LOG_RATIO = 12.0
MATCHING_STEPS, MATCHED = 30, 1e-4
TINY = 1e-12


@dataclass(frozen=True)
class LifeTable:
    """Rows enter and are censored at the bands' starts, and have constant hazards within a band.

    Attributes:
        hazards: (heads, bands), each cause's cumulative hazard over each band, at a logit of 0.
        entries: (bands,), the share of the patients who enter at each band. It may have an axis
            for the rows first.
        losses: (bands,), of the rows that reach a band, the share censored at its start.
    """

    hazards: Floats
    entries: Floats
    losses: Floats

    def at_risk(self, spared: Floats) -> Floats:
        """Return (rows, bands) chances of being at risk, from those of getting through each band."""
        at_risk, arriving = np.empty_like(spared), np.zeros(len(spared))
        for band, loss in enumerate(self.losses):
            at_risk[:, band] = (arriving + self.entries[..., band]) * (1 - loss)
            arriving = at_risk[:, band] * spared[:, band]
        return at_risk

    def chances(self, logits: Floats) -> tuple[Floats, Floats]:
        """Return the chances of each event, (rows, heads, bands), and of censoring at each edge."""
        within = hazard_ratios(logits)[..., None] * self.hazards
        total = within.sum(axis=1)
        at_risk = self.at_risk(spared := np.exp(-total))
        censored = np.pad(at_risk * spared, ((0, 0), (1, 0)))
        censored[:, :-1] = (censored[:, :-1] + self.entries) * self.losses
        return within * (at_risk * special.exprel(-total))[:, None], censored

    def own(self, logits: Floats, weights: Floats) -> Self:
        """Return it with the hazards under which rows with these logits, together, have its own.

        Those at most risk leave first, so a row's hazard rises faster than the cohort's.
        """
        ratios, hazards, at_risk = hazard_ratios(logits), self.hazards.copy(), 0 * weights
        for band, wanted in enumerate(self.hazards.T):
            at_risk = (at_risk + self.entries[band] * weights) * (1 - self.losses[band])
            for _ in range(MATCHING_STEPS if at_risk.sum() > TINY else 0):
                within = ratios * hazards[:, band]
                # On average, another cause takes a row half-way through the band.
                exposed = at_risk[:, None] * np.exp((within - within.sum(axis=1)[:, None]) / 2)
                ended = (exposed * -np.expm1(-within)).sum(axis=0) / (exposed.sum(axis=0) + TINY)
                factors = (wanted + TINY) / (band_hazards(ended) + TINY)
                hazards[:, band] *= factors
                if np.abs(factors - 1).max() < MATCHED:
                    break
            at_risk *= np.exp(-ratios @ hazards[:, band])
        return replace(self, hazards=hazards)


def band_hazards(shares: Floats) -> Floats:
    """Return the cumulative hazards under which these shares of the rows at risk have an event."""
    return np.asarray(-np.log1p(-shares.clip(0, 0.999)))


def incidence(
    ratios: Sequence[Floats], hazards: Floats, exp: Callable[[Floats], Floats] = np.exp
) -> list[Floats]:
    """Return the first cause's cumulative incidence at each of some times. It can be exported.

    Args:
        ratios: Each cause's hazard ratios.
        hazards: (causes, times), cumulative. Between two times, the causes keep their proportions.
    """
    if len(ratios) == 1:
        return [1 - exp(-each * ratios[0]) for each in hazards[0]]
    risks: list[Floats] = []
    before: Floats | float = 1.0
    steps = np.diff(hazards, axis=1, prepend=0)
    for total, step in zip(hazards.swapaxes(0, 1), steps.swapaxes(0, 1), strict=True):
        own, after = step[0] * ratios[0], exp(-total[0] * ratios[0] - total[1] * ratios[1])
        added = (before - after) * own / (own + step[1] * ratios[1] + TINY)
        risks.append(risks[-1] + added if risks else added)
        before = after
    return risks


def hazard_ratios(logits: Floats) -> Floats:
    return exact_exp(logits.clip(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO))


def exact_exp(values: Floats) -> Floats:
    """Return the exponential. Unlike numpy's, SciPy's treats every entry alike."""
    return np.asarray(special.exp2(values * math.log2(math.e)))
