"""Grids on which a linear model's sums are exact in float64.

Rounding error depends on a row's place in a matrix product, and so on other patients' rows. A
crafted model could magnify it. Exact sums are the same in any order, on any device.
"""

import numpy as np

from protocols.arrays import Floats

LARGEST = 64
FEATURE_STEPS = 2**8
WEIGHT_STEPS = 2**18  # 14 + 24 bits a product leaves 15 for the sum over features


def snap_features(features: Floats) -> Floats:
    """Round float32 features onto their grid, in place."""
    np.copyto(features.clip(-LARGEST, LARGEST, out=features), 0, where=np.isnan(features))
    return on_grid(features)


def on_grid(features: Floats) -> Floats:
    """Round features that are known to be in range, in place."""
    features *= FEATURE_STEPS
    np.rint(features, out=features)
    features *= 1 / FEATURE_STEPS
    return features


def snapped_weights(weights: Floats) -> Floats:
    steps = np.array(weights, np.float64)  # the only copy, of what may be millions of weights
    steps.clip(-LARGEST, LARGEST, out=steps)
    steps *= WEIGHT_STEPS
    np.rint(steps, out=steps)
    steps *= 1 / WEIGHT_STEPS
    return steps
