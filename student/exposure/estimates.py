"""From the exposure's releases to its effects, each a change in the logit with a 95% interval."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # which loads `optimize` only when it is used, so not in other studies
from scipy import special

from protocols.arrays import Floats
from protocols.outcomes import OutcomeKind
from protocols.outcomes.survival import Survival
from protocols.study.methods.exposure import LOGITS, SCORE, SLOPE, SQUARE
from student.quality.estimate import Estimate
from student.tasks.life_table import balanced

CLEAR = 3  # deviations of its noise that the information must reach
DISPERSION_ERROR = 0.25  # of the score's variance, as the model expects it
INFORMATION_ERROR = 0.3  # of a hospital's information, as its size and its level suggest it
LONGEST_STEP = 1.5  # in the logit, beyond which the score is not linear in the effect
LARGEST_DEVIATION = 5.0
REDRAWS = 100
LEAST_BAND = 0.01  # of the events
UNBOUNDED = (-math.inf, math.inf)


class Score(NamedTuple):
    """The score Σ e r at the effect `at`, its sampling `variance`, and its `slope` in the effect."""

    at: float
    value: float
    variance: float
    slope: float
    noise: float
    slope_noise: float

    @classmethod
    def of(cls, at: float, sums: Floats, noise: Floats, dispersion: float) -> "Score":
        """Return it from a release. A noisy variance is moved towards the one that the model expects."""
        expected = dispersion * max(sums[SLOPE], 0)
        trust = 1 - noise[SQUARE] / (noise[SQUARE] + (DISPERSION_ERROR * expected) ** 2)
        variance = max(expected + trust * (sums[SQUARE] - expected), 0)
        return cls(at, sums[SCORE], variance, sums[SLOPE], noise[SCORE], noise[SLOPE])

    def effect(self, error_variance: float) -> Estimate | None:
        """Return the root of the score by one Newton step, unless the noise hides its slope."""
        if self.slope < CLEAR * math.sqrt(self.slope_noise):
            return None
        if abs(step := self.value / self.slope) > LONGEST_STEP:
            return None
        variance = self.variance + self.noise + error_variance + step**2 * self.slope_noise
        return Estimate.normal(self.at + step, variance / self.slope**2, UNBOUNDED)


def hospital_effects(
    overall: Score, sums: Floats, noise: Floats, shares: Floats, errors: Floats
) -> tuple[Floats, Floats]:
    """Return each hospital's effect and its variance, from its own (hospitals, 3) `sums`.

    `shares` is a guess at its part of the information, and `errors` the variance from its intercepts.
    """
    guess = overall.slope * shares
    trust = 1 - noise[SLOPE] / (noise[SLOPE] + (INFORMATION_ERROR * guess) ** 2)
    slopes = np.maximum(guess + trust * (sums[:, SLOPE] - guess), guess / 4)
    variances = slopes * overall.variance / overall.slope + noise[SCORE] + errors
    return overall.at + sums[:, SCORE] / slopes, variances / slopes**2


def between_deviation(effects: Floats, variances: Floats) -> Estimate:
    """Return τ, the deviation of the true effects: Paule and Mandel's, with the Q-profile interval."""

    def q(deviation: float) -> float:
        weights = 1 / (variances + deviation**2)
        return float(weights @ (effects - np.average(effects, weights=weights)) ** 2)

    def root(target: float) -> float:
        if q(0) <= target:
            return 0
        if q(LARGEST_DEVIATION) >= target:
            return LARGEST_DEVIATION
        return float(scipy.optimize.brentq(lambda each: q(each) - target, 0, LARGEST_DEVIATION))

    freedom = len(effects) - 1
    low, high = (root(special.chdtri(freedom, tail)) for tail in (0.025, 0.975))
    return Estimate(value=root(freedom), low=low, high=high)


def crude_effect(
    kind: OutcomeKind, counts: Floats, noise: float, baseline: Floats
) -> Estimate | None:
    """Return the difference between the logits that fit each arm's (2, cells) noisy `counts`."""
    if isinstance(kind, Survival) and kind.entry:
        return _rate_ratio(kind, counts, noise, baseline[0, : kind.bands])
    if (targets := kind.cell_targets) is None:
        return None
    possible = np.abs(baseline[0]) > 1e-6
    counts, targets, own = counts[:, possible], targets[possible], baseline
    grid, repeated = LOGITS.repeat(len(targets))[:, None], np.tile(targets, (len(LOGITS), 1))
    for _ in range(2):  # The second time, against a row's own baseline.
        residuals = kind.residuals(grid, repeated, own).reshape(len(LOGITS), -1)
        scores = counts @ residuals.T
        before = (scores > 0).sum(axis=1) - 1
        if not all(0 <= at < len(LOGITS) - 1 for at in before):
            return None
        here, after = scores[[0, 1], before], scores[[0, 1], before + 1]
        if (here <= 0).any() or (after > 0).any():
            return None
        slopes = (here - after) / (LOGITS[1] - LOGITS[0])
        logits = LOGITS[before] + here / slopes
        own = kind.own_baseline(baseline, logits[:, None], counts.sum(axis=1).clip(1))
    variances = (residuals[before] ** 2 * (counts.clip(0) + noise)).sum(axis=1) / slopes**2
    return Estimate.normal(logits[1] - logits[0], variances.sum(), UNBOUNDED)


def _rate_ratio(kind: Survival, counts: Floats, noise: float, usual: Floats) -> Estimate | None:
    """Return Mantel and Haenszel's, over the bands that have a part of the cohort's `usual` events.

    Its sampling variance is Greenland and Robins's. That of its noise is found by adding more.
    """
    draws = np.random.default_rng(0).normal(0, math.sqrt(noise), (REDRAWS, *counts.shape))
    tables = balanced(kind, np.stack([counts, *(counts + draws)]), np.ones(kind.cells))
    used = usual > LEAST_BAND * usual.sum()
    events = tables[..., : kind.bands][..., used]
    times = (kind.at_risk(tables)[..., used] - events / 2).clip(1)
    shares = times / times.sum(axis=1, keepdims=True)
    sums = (events * shares[:, ::-1]).sum(axis=2)
    if (sums <= 0).any():
        return None
    logs = np.log(sums[:, 1] / sums[:, 0])
    sampling = abs(events[0].sum(axis=0) @ shares[0].prod(axis=0)) / sums[0].prod()
    return Estimate.normal(logs[0], sampling + logs.var(), UNBOUNDED)


def risk_difference(
    risk: Callable[[Floats], Floats], logits: Floats, counts: Floats, effect: Estimate
) -> Estimate:
    """Return the mean risk if everyone were exposed, less that if nobody were.

    `counts` patients have each of the (2, bins) `logits` in each arm. The interval is the effect's,
    with the cohort's mean logit kept where it is.
    """
    exposed, counts = counts[1].sum() / counts.sum(), counts.sum(axis=0)

    def difference(change: float) -> float:
        unexposed = logits[0] + exposed * (logits[1] - logits[0] - change)
        return float(np.average(risk(unexposed + change) - risk(unexposed), weights=counts))

    return Estimate(**{name: difference(change) for name, change in effect})
