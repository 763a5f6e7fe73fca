"""Bisection on a line, which spares every study the import of `scipy.optimize`."""

from bisect import bisect_left
from collections.abc import Callable

STEPS = 2**52


def first_true(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return the least value from `low` to `high` at which a condition holds, and goes on holding.

    The result is never short of that value. It is `high` if the condition holds nowhere before.

    Example:
        >>> round(first_true(lambda x: x * x >= 2, 0, 10), 9)
        1.414213562
    """
    step = (high - low) / STEPS
    return low + step * bisect_left(range(STEPS), True, key=lambda at: holds(low + step * at))
