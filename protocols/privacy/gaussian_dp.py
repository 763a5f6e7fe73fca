"""Gaussian differential privacy (Dong, Roth and Su 2022) of clipped sums under Laplace noise.

docs/privacy.md has the proof.
"""

import math
from functools import lru_cache

import numpy as np
from scipy import special

from protocols.privacy.releases import ClippedSum
from protocols.search import first_true

ROUNDING = 1e-13  # more than the floating-point error of a difference of two normal quantiles


def gaussian_mu(release: ClippedSum) -> float:
    """Return a μ for which the release is μ-GDP under discrete Laplace noise."""
    one_copy = release.l2_sensitivity / math.sqrt(release.copies)
    return one_copy * unit_shift_mu(release.scale, release.copies)


@lru_cache(maxsize=256)
def unit_shift_mu(scale: float, copies: int) -> float:
    """Return the least μ for which moving `copies` noised integers by 1 each is μ-GDP.

    Each is a randomised response, so the best test counts them, and its trade-off curve has a
    corner at each count. μ is the largest distance between a corner's two normal quantiles.
    """
    counts, flip = np.arange(1, copies + 1), special.expit(-1 / scale)
    at_least = special.betainc(counts, copies + 1 - counts, flip)
    fewer = special.betaincc(counts, copies + 1 - counts, flip)
    quantiles = np.where(at_least < 0.5, special.ndtri(at_least), -special.ndtri(fewer))
    return float(np.max(-quantiles - quantiles[::-1])) + ROUNDING


def gaussian_delta(mu: float, epsilon: float) -> float:
    """Return the δ at `epsilon` of a μ-GDP mechanism: Balle and Wang 2018, theorem 8."""
    second = math.exp(min(0, epsilon + special.log_ndtr(-mu / 2 - epsilon / mu)))
    return float(special.ndtr(mu / 2 - epsilon / mu) - second)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the ε at `delta` of a μ-GDP mechanism, rounded up."""
    if math.isinf(mu):
        return mu
    if gaussian_delta(mu, 0) <= delta:
        return 0.0
    found = first_true(lambda at: gaussian_delta(mu, at) <= delta, 0, mu * (mu / 2 + 40))
    return float(found * (1 + 1e-9) + 1e-11)
