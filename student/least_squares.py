"""Non-linear least squares in a few unknowns, at a fraction of SciPy's overhead."""

from collections.abc import Callable

import numpy as np

from protocols.arrays import Floats

MAX_STEPS = 100
NUDGE = 1e-6
LONGEST_STEP = 1.0
SETTLED = 1e-5  # a fall in the sum of squares, as a share of it


def least_squares(
    misfit: Callable[[Floats], Floats], start: Floats, *, limit: float = 20
) -> Floats:
    """Return the unknowns, within ±`limit`, that minimise the sum of squares of `misfit`.

    It is Levenberg and Marquardt's method, for unknowns whose scale is about 1.

    Example:
        >>> least_squares(lambda x: np.exp(x) - [1, 3], np.zeros(2)).round(3).tolist()
        [0.0, 1.099]
    """
    best, unit, damping = np.array(start, float), np.eye(len(start)), 1e-3
    misses = misfit(best)
    for _ in range(MAX_STEPS):
        slopes = np.array([misfit(best + NUDGE * each) - misses for each in unit]) / NUDGE
        curvature, cost = slopes @ slopes.T, misses @ misses
        while True:
            step = np.linalg.solve(curvature + damping * unit, slopes @ misses)
            tried = (best - step / max(1, np.abs(step).max() / LONGEST_STEP)).clip(-limit, limit)
            if np.square(left := misfit(tried)).sum() < cost:
                break
            if not np.abs(step).max() > NUDGE:
                return best
            damping = max(10 * damping, 1e-4 * curvature.trace())
        best, misses, damping = tried, left, damping / 5
        if cost - misses @ misses < SETTLED * cost:
            break
    return best
