"""How each hospital differs from the others: in its level of the outcome, and in its case mix.

A hospital centres its features at its own means, and adds its own offset to the logits. The student's
gradient is then a sum of products within hospitals, which an error in either biases only through its
product with the other's. docs/method.md has the equations.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from protocols.outcomes import OutcomeKind

OFFSETS = np.linspace(-4, 4, 41)
CURVE_ROWS = 500
DECLARED_ERROR = 0.25  # of a hospital's share of the patients, as its card gives it
MOST_TAU2 = 1  # Features and residuals are scaled so that rows themselves vary about this much.
FALSE_DISCOVERIES = 0.02  # the expected share of the columns found to differ that do not
SCALINGS, SCALING_STEP, RIDGE = 20, 0.7, 0.05
TINY = 1e-12


class Estimates(NamedTuple):
    """(hospitals, k) values, with the variance of each. It is infinite for one that was not seen."""

    values: Floats
    variances: Floats


@dataclass(frozen=True)
class Baselines:
    """Every hospital on the roster has a row.

    Attributes:
        sizes: Its share of the patients. One that is left out has none.
        offsets: (hospitals, heads), what it adds to the logits of its centred features.
        means: (hospitals, features), how far its features' means lie from everyone's.
        confounding: (features,), the mean square of Σ size × the errors of the mean residual and
            of the feature's mean. It is what is left of the confounding.
    """

    sizes: Floats
    offsets: Floats
    means: Floats
    confounding: Floats

    def intercept(self, weights: Floats) -> Floats:
        """Return what a new hospital adds to the logits of (heads, features) weights: the mean."""
        return np.asarray(self.sizes @ (self.offsets - self.means @ weights.T))

    def dealt(self, features: Floats, generator: np.random.Generator) -> Ints:
        """Return a hospital for each of some made-up rows, so that each gets about its own means.

        It is drawn from the multinomial logistic model that has those means, fitted by scaling.
        """
        own = self.means.any(axis=0)
        x = features[:, own] - features[:, own].mean(axis=0)
        wanted = (self.means - self.sizes @ self.means)[:, own]
        precision = np.linalg.inv(x.T @ x / len(x) + RIDGE * np.eye(x.shape[1]))
        slopes, levels = np.zeros_like(wanted), np.log(self.sizes + TINY)
        for _ in range(SCALINGS if own.any() else 0):
            chances = special.softmax(x @ slopes.T + levels, axis=1)
            shares = chances.mean(axis=0) + TINY
            slopes += SCALING_STEP * (wanted - chances.T @ x / len(x) / shares[:, None]) @ precision
            levels += np.log((self.sizes + TINY) / shares)
        logits = x @ slopes.T + levels
        return np.asarray((logits + generator.gumbel(size=logits.shape)).argmax(axis=1))


def counted_sizes(counts: Floats, variance: float, declared: Floats) -> Estimates:
    """Return the hospitals' sizes, from noisy `counts` and the shares that their cards give."""
    expected = declared / declared.sum() * max(counts.sum(), math.sqrt(variance))
    left = 1 / (1 / variance + 1 / (DECLARED_ERROR * expected) ** 2)
    sizes = expected + left / variance * (counts - expected)
    return Estimates(np.maximum(sizes, np.sqrt(left))[:, None], left[:, None])


def differences(sums: Floats, variance: float, sizes: Estimates, spread: Floats) -> Estimates:
    """Return how far each hospital's mean lies from everyone's, from (hospitals, k) noisy `sums`.

    `spread` is the variance of a row's value.
    """
    n, overall = sizes.values, sums.sum(axis=0) / sizes.values.sum()
    errors = (variance + overall**2 * sizes.variances) / n**2 + spread / n
    return Estimates(sums / n - overall, errors)


def shrunk(seen: Estimates) -> tuple[Estimates, Floats]:
    """Return the posterior of each value, where those of a column are N(0, τ²), and each τ².

    τ² is DerSimonian and Laird's (1986), up to `MOST_TAU2`. It is 0 unless the likelihood ratio shows
    that the hospitals differ, since centring a feature at mere noise costs the student dearly.
    """
    precisions = 1 / seen.variances
    total, others = precisions.sum(axis=0) + TINY, np.isfinite(seen.variances[:, 0]).sum() - 1
    squares = precisions * (seen.values - (precisions * seen.values).sum(axis=0) / total) ** 2
    tau2 = (squares.sum(axis=0) - others) / (total - (precisions**2).sum(axis=0) / total + TINY)
    tau2 = tau2.clip(0, MOST_TAU2)
    ratios = tau2 * precisions
    deviance = (squares * ratios / (1 + ratios) - np.log1p(ratios)).sum(axis=0)
    tau2 *= _discoveries(special.ndtr(-np.sqrt(deviance.clip(0))))
    kept = tau2 / (tau2 + seen.variances)
    return Estimates(kept * seen.values, (1 - kept) * tau2), tau2


def _discoveries(p_values: Floats) -> Bools:
    """Return which null hypotheses Benjamini and Hochberg's (1995) procedure rejects."""
    ordered = np.sort(p_values)
    bars = FALSE_DISCOVERIES * np.arange(1, len(ordered) + 1) / len(ordered)
    return np.asarray(p_values <= ordered[ordered <= bars].max(initial=-1))


def confounding(
    sizes: Floats, offsets: tuple[Floats, Floats], means: tuple[Floats, Floats]
) -> Floats:
    """Return `Baselines.confounding`, from the first head's and the means' variances and their τ².

    The errors that noise makes are independent. Those that shrinkage makes go together as the true
    values do, which may be perfectly.
    """
    (a, tau2_a), (b, tau2_b) = offsets, means
    products = a[:, :1] * b
    return np.asarray(sizes**2 @ products + (sizes @ products) ** 2 / (tau2_a[0] * tau2_b + TINY))


def residual_curve(kind: OutcomeKind, logits: Floats, baseline: Floats) -> Floats:
    """Return (offsets, heads): the mean residual at `logits`, if the truth is each of `OFFSETS` higher.

    It is the integral of the curvature, which is exact for a logistic model.
    """
    logits = logits[:: math.ceil(len(logits) / CURVE_ROWS)]
    moved = (logits + (OFFSETS[1:, None, None] + OFFSETS[:-1, None, None]) / 2).reshape(
        -1, logits.shape[1]
    )
    slopes = kind.curvature(moved, baseline).reshape(-1, *logits.shape).mean(axis=1).clip(TINY)
    curve = np.pad(np.cumsum(slopes * np.diff(OFFSETS)[:, None], axis=0), ((1, 0), (0, 0)))
    return np.asarray(curve - curve[len(OFFSETS) // 2])


def offsets_for(residuals: Floats, curve: Floats) -> Floats:
    """Return the (hospitals, heads) offsets under which the `curve` gives these mean residuals."""
    pairs = zip(residuals.T, curve.T, strict=True)
    return np.column_stack([np.interp(own, along, OFFSETS) for own, along in pairs])
