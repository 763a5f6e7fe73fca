"""Keeping the MLP's hidden units on the few features that matter.

An interaction is among a few columns, and noise falls on every weight alike. So the units start on
the features that the linear student uses, votes are spent mostly on the features that the units
use, and weights that only the noise has moved are drawn back to zero.
"""

import math

import numpy as np

from learners.architecture import Architecture, Weights
from learners.model import Model
from protocols.arrays import Floats

EVEN_START, EVEN_ATTENTION = 0.8, 0.1  # the shares that all features get alike
PERMUTED_ROWS = 500
THINNING = 0.6  # the lasso's threshold, in root mean square weights, for a step of length 1


def first_weights(architecture: Architecture, base: Model, pool: Floats) -> Weights:
    """Return an MLP whose units each bend within one deviation of the middle of the `pool`."""
    generator, width = np.random.default_rng(0), architecture.width
    hidden = generator.standard_normal((width, pool.shape[1]))
    hidden *= _scales(_importance(base, pool[:PERMUTED_ROWS]), EVEN_START)
    hidden /= (pool @ hidden.T).std(axis=0).clip(0.1)[:, None]
    output = generator.choice([-1, 1], (architecture.outputs, width)) / math.sqrt(8 * width)
    if architecture.link.heads < architecture.outputs:  # Only two classes' difference counts.
        output[0] = -output[1]
    weights = {
        "hidden.weight": hidden,
        "hidden.bias": generator.uniform(-1, 1, width) - hidden @ pool.mean(axis=0),
        "output.weight": output,
        "output.bias": np.zeros(len(output)),
    }
    return {name: values.astype(np.float32) for name, values in weights.items()}


def attention(weights: Weights, pool: Floats) -> Floats:
    """Return how long each feature's queries should be, from how much the network uses it."""
    used = np.square(weights["output.weight"]).sum(axis=0) @ np.square(weights["hidden.weight"])
    return _scales(used * pool.var(axis=0), EVEN_ATTENTION)


def thinned(weights: Weights, step: float) -> Weights:
    """Return the weights with the hidden layer soft-thresholded, after a step of that length."""
    hidden = weights["hidden.weight"]
    threshold = THINNING * step * math.sqrt(np.square(hidden).mean())
    return weights | {"hidden.weight": hidden - hidden.clip(-threshold, threshold)}


def _importance(base: Model, pool: Floats) -> Floats:
    """Return the variance of the linear student's logits that is owed to each feature."""
    found = np.square(base.rows[:, 1 : 1 + pool.shape[1]]).sum(axis=0) * pool.var(axis=0)
    expansion, logits = base.expansion, base.logits(pool)
    for at in {*expansion.splines, *np.flatnonzero(expansion.scores[:, 1:].any(axis=0))}:
        permuted = pool.copy()
        permuted[:, at] = np.random.default_rng(0).permutation(pool[:, at])
        found[at] = (base.logits(permuted) - logits).var(axis=0).sum() / 2
    return np.asarray(found)


def _scales(importance: Floats, even: float) -> Floats:
    importance = importance + 1e-12
    return np.asarray(np.sqrt(even + (1 - even) * importance / importance.mean()))
