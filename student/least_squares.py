"""Non-linear least squares in a few bounded unknowns."""

from collections.abc import Callable

import numpy as np
import scipy  # which loads `optimize` only when it is used, so not to predict

from protocols.arrays import Floats

SETTLED = 1e-5  # a fall in the sum of squares, as a share of it


def least_squares(
    misfit: Callable[[Floats], Floats], start: Floats, *, limit: float = 20
) -> Floats:
    """Return the unknowns, within ±`limit`, that minimise the sum of squares of `misfit`.

    If the misfit at the `start` is not finite, there is nothing to go by, and that is returned.

    Example:
        >>> least_squares(lambda x: np.exp(x) - [2, 3], np.zeros(2)).round(3).tolist()
        [0.693, 1.099]
    """
    start = np.clip(start, -limit, limit, dtype=float)
    if not np.isfinite(misfit(start)).all():
        return np.asarray(start)
    fit = scipy.optimize.least_squares(misfit, start, bounds=(-limit, limit), ftol=SETTLED)
    return np.asarray(fit.x)
