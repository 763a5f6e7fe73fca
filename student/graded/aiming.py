"""Choosing a round's queries, and the length at which votes on them are clipped."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from learners.linear.fixed_point import LARGEST
from protocols.arrays import Floats, Ints
from student.graded.posterior import Posterior
from student.tuning import Tuning


def aimed_queries(
    heads: Sequence[Posterior], information: float, most: int, tuning: Tuning
) -> Floats:
    """Return (weights, queries): whitened axes, longer where less is known.

    With the Hessian H = L Lᵀ, they are L⁻ᵀ U √f, where U holds the eigenvectors of Lᵀ V L for the
    posterior covariance V, and f their shares of the precision.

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
    shares = water_filling(1 / variances[-most:].clip(1e-14), information, tuning.even_share)
    axes = linalg.solve_triangular(root, axes[:, -most:], lower=True, trans="T")
    return np.asarray(axes * np.sqrt(shares))[:, ::-1]


def triangular(queries: Floats) -> Floats:
    """Return the (weights, queries) turned so that the j-th leaves out j of the weights that they read.

    That spares hospitals work. It changes no vote's length, and nothing that the sums tell.
    """
    read, turned = queries.any(axis=1), np.zeros_like(queries)
    turned[read] = linalg.qr(queries[read].T, mode="r")[0].T
    return turned if np.abs(turned).max() < LARGEST else queries


def diagonal_queries(heads: Sequence[Posterior]) -> Floats:
    """Return a query for each coordinate, of equal weight."""
    curvatures = np.mean([np.diag(head.hessian) for head in heads], axis=0)
    return np.diag(1 / np.sqrt(curvatures * len(curvatures)))


def water_filling(
    precisions: Floats, information: float, even: float = Tuning.even_share
) -> Floats:
    """Return shares f that add up to 1, of which the part `even` is spread evenly.

    The rest minimises the variance that is left, Σ 1 / (precision + f × information).
    """
    heights = (precisions - precisions.min()) / information
    # The water stands at the lowest of the levels that it would reach over the k lowest axes alone.
    level = np.min((1 + np.sort(heights).cumsum()) / np.arange(1, len(heights) + 1))
    return np.asarray((1 - even) * (level - heights).clip(0) + even / len(heights))


class Rehearsal:
    """Votes that the pool's patients might cast, which show what clipping does to them.

    Args:
        residuals: (draws, rows, heads), from outcomes drawn as the student expects them.
        products: (rows, queries), each row's product with each query.
        patients: Each row's patient, numbered from 0.
    """

    def __init__(self, residuals: Floats, products: Floats, patients: Ints) -> None:
        self._residuals, self._products, self._patients = residuals, products, patients
        squares = np.einsum("ij,ij->i", products, products)
        by_row = np.square(residuals).sum(axis=2) * squares + 1e-12
        self._squares = np.stack([np.bincount(patients, own) for own in by_row])

    def clip(self, noise: float, tuning: Tuning) -> float:
        """Return the norm to clip at. A tighter clip gains on the noise, and costs bias.

        `noise` is the variance that a clip of 1 would put on the whole gradient, for each row at
        the hospitals. Where that is negligible, the clip is widened, which removes its bias.
        """
        squares = self._squares.ravel()
        sampling = squares.sum() / self._residuals[..., 0].size

        def quantile(share: float) -> float:
            return float(np.quantile(squares, share, weights=squares, method="inverted_cdf"))

        ratio = math.log(noise * quantile(0.5) / sampling)
        share = np.interp(ratio, np.log(tuning.clip_noise_ratios), tuning.unclipped_shares)
        wide = min(tuning.harmless_noise * sampling / noise, squares.max())
        return math.sqrt(max(quantile(float(share)), wide))

    @property
    def gain(self) -> float:
        """The share of a change in the gradient that survives a clip at norm 1."""
        norms = np.sqrt(self._squares)
        return float((norms * np.minimum(norms, 1)).sum() / self._squares.sum())

    @property
    def bias(self) -> Floats:
        """(heads, queries): a row's mean vote under that clip, were the student exactly right."""
        lost = 1 / np.sqrt(self._squares).clip(1)[:, self._patients] - 1
        mean = (lost[..., None] * self._residuals).mean(axis=0)
        return np.asarray(mean.T @ self._products / len(mean))
