"""How much of a network's correction to keep, by the votes of patients who never taught it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WINDOW = 5  # rounds whose networks and verdicts are averaged
CLEAR_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Verdict:
    """One round's sums of `judge_votes`, with the variance of the noise on each.

    `dispersion` is the variance that the judges' own sampling error puts on the slope, for a fall of 1.
    """

    slope: float
    fall: float
    slope_noise: float
    fall_noise: float
    dispersion: float


def best_rounds(verdicts: Sequence[Verdict]) -> tuple[slice, float]:
    """Return the consecutive rounds whose mean network gains most, and the share of it to keep.

    The share is 0 unless the gain stands clear of both the noise and the judges' own sampling error.
    """
    width = max(1, min(WINDOW, len(verdicts) // 4))
    windows = [slice(first, first + width) for first in range(max(1, len(verdicts) - width + 1))]
    gains, shares = zip(*(_gain(verdicts[window]) for window in windows), strict=True)
    best = int(np.argmax(gains))
    return windows[best], shares[best]


def _gain(verdicts: Sequence[Verdict]) -> tuple[float, float]:
    """Return the gain in log likelihood, were it quadratic in the share, and that share."""
    if not verdicts:
        return 0, 0
    mean = Verdict(*np.mean([list(vars(each).values()) for each in verdicts], axis=0))
    fall = max(mean.fall, 0) + math.sqrt(mean.fall_noise / len(verdicts))
    # The same judges sit in every round, so only the noise averages out.
    threshold = CLEAR_DEVIATIONS**2 * (mean.slope_noise / len(verdicts) + mean.dispersion * fall)
    if mean.slope <= math.sqrt(threshold):
        return 0, 0
    slope = mean.slope - threshold / mean.slope
    share = min(slope / fall, 1)
    return share * (slope - share * fall / 2), share
