"""How each hospital differs from the others: in its level of the outcome, and in its case mix.

A hospital centres its features at its own means, and adds its own offset to the logits. The student's
gradient is then a sum of products within hospitals, which an error in either biases only through its
product with the other's. docs/method.md has the equations.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind

OFFSETS = np.linspace(-4, 4, 41)
CURVE_ROWS = 500
DECLARED_ERROR = 0.25  # of a hospital's share of the patients, as its card gives it
CLEAR_DEVIATIONS = 2  # of Cochran's Q, before hospitals are believed to differ
LEAST_WITHIN = 0.05  # of a feature's variance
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
        offset_errors, mean_errors: The variances that are left on those, averaged over the patients.
    """

    sizes: Floats
    offsets: Floats
    means: Floats
    offset_errors: Floats
    mean_errors: Floats

    def intercept(self, weights: Floats) -> Floats:
        """Return what a new hospital adds to the logits of (heads, features) weights: the mean."""
        return np.asarray(self.sizes @ (self.offsets - self.means @ weights.T))

    def dealt(self, features: Floats, generator: np.random.Generator) -> Ints:
        """Return a hospital for each of some made-up rows, so that each gets about its own means.

        It is drawn by linear discriminant analysis, from the covariance within hospitals.
        """
        own = self.means.any(axis=0)
        means, centred = self.means[:, own], features[:, own] - features[:, own].mean(axis=0)
        total = centred.T @ centred / len(centred)
        variances, axes = np.linalg.eigh(total - means.T * self.sizes @ means)
        least = LEAST_WITHIN * total.diagonal() @ axes**2 + TINY
        slopes = means @ axes / np.maximum(variances, least) @ axes.T
        logits = centred @ slopes.T - (slopes * means).sum(axis=1) / 2 + np.log(self.sizes + TINY)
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


def shrunk(seen: Estimates) -> Estimates:
    """Return the posterior of each value, where those of a column are normal about their mean.

    Their variance τ² is DerSimonian and Laird's (1986), less a few deviations of Cochran's Q. So it is
    0 unless the hospitals clearly differ.
    """
    precisions = 1 / seen.variances
    total, others = precisions.sum(axis=0) + TINY, np.isfinite(seen.variances[:, 0]).sum() - 1
    q = (precisions * (seen.values - (precisions * seen.values).sum(axis=0) / total) ** 2).sum(
        axis=0
    )
    excess = q - others - CLEAR_DEVIATIONS * math.sqrt(2 * max(others, 0))
    tau2 = excess.clip(0) / (total - (precisions**2).sum(axis=0) / total + TINY) * (others > 0)
    kept = tau2 / (tau2 + seen.variances)
    return Estimates(kept * seen.values, (1 - kept) * tau2)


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
