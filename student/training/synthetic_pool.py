"""Made-up records that stand in for a pool, drawn from the hospitals' noisy moments."""

import math

import numpy as np

from learners.linear.fixed_point import snap_features
from protocols.arrays import Floats
from protocols.study.steps import moment_scales

SYNTHETIC_ROWS = 5_000
VAGUE_VARIANCE = 0.2


def synthetic_pool(
    sums: Floats, variance: float, bounds: Floats, generator: np.random.Generator
) -> Floats:
    """Return Gaussian features with the released mean, and the covariance less its noise.

    `sums` are the noisy sums of products of `moment_rows`, and `variance` is that noise's.
    """
    sums, noise = (sums + sums.T) / 2, math.sqrt(variance / 2)
    total = max(sums[0, 0], 3 * noise)
    mean, error = (sums[0, 1:] / total).clip(-1, 1), noise / total
    covariance = sums[1:, 1:] / total - np.outer(mean, mean)
    # Noise alone spreads eigenvalues over ±2·error·√d. Shrink those that it could explain.
    diagonal = np.diag(covariance).clip(2 * error, 1)
    off = covariance - np.diag(np.diag(covariance))
    off *= off**2 / (off**2 + 2 * error**2 + 1e-30)
    variances, axes = np.linalg.eigh(off + np.diag(diagonal))
    root = axes * np.sqrt(variances.clip(error * math.sqrt(len(mean)) / 2))
    draws = generator.standard_normal((SYNTHETIC_ROWS, len(mean))) @ root.T + mean
    centres, reach = moment_scales(bounds)
    return snap_features((centres + draws * reach).astype(np.float32))


def vague_pool(bounds: Floats) -> Floats:
    """Return features that are only spread within `bounds`, for a study whose moments were lost."""
    sums = np.diag(np.r_[1, np.full(len(bounds), VAGUE_VARIANCE)])
    return synthetic_pool(sums, 0, bounds, np.random.default_rng(0))
