"""Choosing a round's queries, and the length at which votes on them are clipped."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from learners.linear.fixed_point import LARGEST
from protocols.arrays import Floats, Ints
from student.graded.posterior import Posterior

EXPLORING = 0.1
LEAST_TO_TURN = 200
# The share of the votes' total squared length that stays under the clip, where a round's noise is
# so many times the sampling variance. A tighter clip gains on the noise, and costs bias.
NOISE_RATIOS, UNCLIPPED_SHARES = (1.0, 12.0, 45.0), (0.7, 0.5, 0.2)
HARMLESS_NOISE = 0.1  # of the sampling variance


def aimed_queries(heads: Sequence[Posterior], information: float, most: int) -> Floats:
    """Return (weights, queries): whitened axes, longer where less is known.

    Args:
        information: The precision that the rounds to come can buy, summed over the axes.
        most: The most queries to return.
    """
    root = linalg.cholesky(np.mean([head.hessian for head in heads], axis=0), lower=True)
    unknown = np.zeros_like(root)
    for head in heads:
        whitened = linalg.solve_triangular(root, head.hessian, lower=True) if heads[1:] else root.T
        unknown += whitened @ head.covariance @ whitened.T / len(heads)
    variances, axes = linalg.eigh(unknown, driver="evd")
    fractions = water_filling(1 / variances[-most:].clip(1e-14), information)
    axes = linalg.solve_triangular(root, axes[:, -most:], lower=True, trans="T")
    return np.asarray(axes * np.sqrt(fractions))[:, ::-1]


def triangular(queries: Floats) -> Floats:
    """Return the (weights, queries) turned so that the j-th leaves out j of the weights that they read.

    That spares hospitals work. It changes no vote's length, and nothing that the sums tell.
    """
    if queries.shape[1] < LEAST_TO_TURN:
        return queries
    read, turned = queries.any(axis=1), np.zeros_like(queries)
    turned[read] = linalg.qr(queries[read].T, mode="r")[0].T
    return turned if np.abs(turned).max() < LARGEST else queries


def diagonal_queries(heads: Sequence[Posterior]) -> Floats:
    """Return a query for each coordinate, of equal weight."""
    curvatures = np.mean([np.diag(head.hessian) for head in heads], axis=0)
    return np.diag(1 / np.sqrt(curvatures * len(curvatures)))


def water_filling(known: Floats, information: float) -> Floats:
    """Return each axis's fraction of the `information`, so that the least variance is left."""
    floor = known.min()
    heights = (known - floor) / information
    # The water stands at the lowest of the levels that it would reach over the k lowest axes alone.
    depth = np.min((1 + np.sort(heights).cumsum()) / np.arange(1, len(known) + 1))
    filled, level = (depth - heights).clip(0), floor + depth * information
    smooth = (level / (level + known)) ** 2
    return np.asarray((1 - EXPLORING) * filled / filled.sum() + EXPLORING * smooth / smooth.sum())


class Rehearsal:
    """Votes that the pool's patients might cast, which show what clipping does to them.

    Args:
        residuals: (draws, rows, heads), from outcomes drawn as the student expects them.
        products: (rows, queries), each row's product with each query.
        lacking: What the hospitals' rows are taken to add to the squared length of those.
        patients: Each row's patient, numbered from 0.
    """

    def __init__(self, residuals: Floats, products: Floats, lacking: float, patients: Ints) -> None:
        self._residuals, self._products, self._patients = residuals, products, patients
        lengths = np.einsum("ij,ij->i", products, products) + lacking
        by_row = np.square(residuals).sum(axis=2) * lengths + 1e-12
        self._squares = np.stack([np.bincount(patients, own) for own in by_row])

    def clip(self, noise: float) -> float:
        """Return the length to clip at.

        `noise` is the variance that a clip of 1 would put on the whole gradient, for each row at
        the hospitals. Where that is negligible, the clip is widened, which removes its bias.
        """
        squares = self._squares.ravel()
        sampling = squares.sum() / self._residuals[..., 0].size

        def quantile(share: float) -> float:
            return float(np.quantile(squares, share, weights=squares, method="inverted_cdf"))

        ratio = math.log(noise * quantile(0.5) / sampling)
        tight = quantile(float(np.interp(ratio, np.log(NOISE_RATIOS), UNCLIPPED_SHARES)))
        return math.sqrt(max(tight, min(HARMLESS_NOISE * sampling / noise, squares.max())))

    @property
    def gain(self) -> float:
        """The share of a change in the gradient that survives a clip at length 1."""
        lengths = np.sqrt(self._squares)
        return float((lengths * np.minimum(lengths, 1)).sum() / self._squares.sum())

    @property
    def bias(self) -> Floats:
        """(heads, queries): a row's mean vote under that clip, were the student exactly right."""
        lost = 1 / np.sqrt(self._squares).clip(1)[:, self._patients] - 1
        mean = (lost[..., None] * self._residuals).mean(axis=0)
        return np.asarray(mean.T @ self._products / len(mean))
