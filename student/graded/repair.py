"""The pool as a stand-in for the hospitals' records, corrected by their noisy feature means."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, sparse

from learners.linear.expansion import Expansion
from protocols.arrays import Bools, Floats, Ints
from protocols.records.encode.table import CATEGORY_SCALE, Category, TableEncoding
from protocols.study.methods.graded import Queries

CONSTANT = 0.3  # the constant's part in a patient's vector of features
CLEAR_DEVIATIONS = 3.0
LEAST_DOUBT, SIZE_DOUBT, SHIFT_DOUBT = 0.02, 0.3, 0.4
OWN_VARIANCE = 0.5
TINY = 1e-9


def means_queries(pool: Floats) -> Queries:
    """Return queries for the centred features, scaled so that few records are clipped."""
    mean = pool.mean(axis=0, dtype=float)
    radius = max(1.1 * float(np.quantile(np.linalg.norm(pool - mean, axis=1), 0.9)), 1)
    matrix = [np.r_[CONSTANT, -mean / radius], np.r_[0, np.full(len(mean), 1 / radius)]]
    return Queries(np.array(matrix, np.float32), diagonal=True)


@dataclass(frozen=True)
class Shift:
    """How far the hospitals' feature means lie from the pool's, less what noise could explain.

    `distance` is the squared length of the true shift, and `clear` marks features that moved.
    """

    mean: Floats
    distance: float
    clear: Bools

    @classmethod
    def none(cls, features: int) -> Self:
        return cls(np.zeros(features), 0, np.zeros(features, bool))

    @classmethod
    def read(
        cls, queries: Queries, sums: Floats, variance: float, pool: Floats, patients: Ints
    ) -> Self:
        """Return it from the noisy `sums` along `means_queries`, and the pool's rows and patients."""
        rows = np.column_stack([np.ones(len(pool)), pool]) * queries.matrix[1] + queries.matrix[0]
        votes = sparse.csr_array((np.ones(len(rows)), (patients, np.arange(len(rows))))) @ rows
        own = (1 / np.linalg.norm(votes, axis=1).clip(1)) @ votes  # clipped as the hospitals' were
        deviation, size = math.sqrt(variance), len(sums) - 1
        count, scale = max(sums[0], 4 * deviation), CONSTANT / float(queries.matrix[1, 1])
        seen, noise = (
            scale * (sums[1:] / count - own[1:] / own[0]),
            (scale * deviation / count) ** 2,
        )
        real = max(0.0, float(seen @ seen) - (size + math.sqrt(8 * size)) * noise)
        alone = 1 - CLEAR_DEVIATIONS**2 * noise / (seen**2 + TINY)
        mean = seen * np.maximum(real / (seen @ seen + TINY), alone)
        return cls(mean, max(real, float(mean @ mean)), alone > 0)

    def applied(self, pool: Floats, encoding: TableEncoding) -> Floats:
        """Return the pool with the hospitals' means. Some rows change category to get there."""
        moved, generator = pool.copy(), np.random.default_rng(0)
        target = pool.mean(axis=0, dtype=float) + self.mean
        for column, own in zip(encoding.columns, encoding.blocks, strict=True):
            if isinstance(column, Category) and self.clear[own].any():
                moved[:, own] = _redrawn(pool[:, own], self.mean[own] * self.clear[own], generator)
        for at in np.flatnonzero(self.clear & (moved.var(axis=0) <= TINY)):  # such as a gap's flag
            moved[:, at] += 2 * self.mean[at] * (generator.random(len(pool)) < 0.5)
        varies = moved.var(axis=0) > TINY
        return np.asarray(moved + varies * (target - moved.mean(axis=0)), np.float32)


def _redrawn(flags: Floats, shift: Floats, generator: np.random.Generator) -> Floats:
    """Return one column's flags, with rows taken from categories that shrank to those that grew."""
    choices = CATEGORY_SCALE * np.eye(flags.shape[1] + 1)[:, :-1]  # The last is none of them.
    now = np.where(flags.any(axis=1), flags.argmax(axis=1), flags.shape[1])
    change = np.append(shift, -shift.sum()) / CATEGORY_SCALE
    shares = np.bincount(now, minlength=len(change)) / len(now)
    leaving = generator.random(len(now)) * shares[now] < -change[now]
    grown = change.clip(0) / change.clip(0).sum()
    now[leaving] = generator.choice(len(change), leaving.sum(), p=grown)
    return np.asarray(choices[now])


@dataclass(frozen=True)
class Design:
    """The coordinates in which the student is fitted: a constant, then centred features.

    Attributes:
        pool: (rows, size), the pool's records, moved to the hospitals' mean.
        extra: (size, size), covariance to add to the pool's, for what it may lack.
        doubt: From 0 to 1, how little the pool is trusted.
        lift: (1 + features, size). It turns weights here into weights on the student's features.
        features: The feature behind each coordinate after the first, or None for principal axes.
    """

    pool: Floats
    extra: Floats
    doubt: float
    lift: Floats
    features: Ints | None
    expansion: Expansion

    @classmethod
    def of(cls, pool: Floats, moved: Shift, *, most: int) -> Self:
        """Keep the features that vary in a `pool` that has `moved`, or `most` leading axes."""
        mean, variances = pool.mean(axis=0, dtype=float), pool.var(axis=0, dtype=float)
        shift, kept = moved.mean, np.flatnonzero(variances > TINY)
        kept = kept if len(kept) else np.zeros(1, int)
        usual, size = max(float(variances[kept].mean()), 0.05), min(len(kept), most)
        doubt = min(
            1,
            LEAST_DOUBT + max(SIZE_DOUBT * size / len(pool), SHIFT_DOUBT * moved.distance / usual),
        )
        centred = pool[:, kept] - mean[kept].astype(np.float32)
        extra = np.diag(_ridge(variances[kept], usual, doubt)) + np.outer(shift[kept], shift[kept])
        basis, features = np.zeros((len(mean), size)), kept if size == len(kept) else None
        if features is None:
            leading = (len(kept) - size, len(kept) - 1)
            covariance = centred.T @ centred / len(pool) + extra.astype(np.float32)
            axes = np.linalg.qr(linalg.eigh(covariance, subset_by_index=leading)[1].astype(float))[
                0
            ]
            basis[kept], centred, extra = axes, centred @ axes, axes.T @ extra @ axes
        else:
            basis[kept, np.arange(size)] = 1
        lift = linalg.block_diag(1, basis)
        lift[0, 1:] = -mean @ basis
        rows = np.column_stack([np.ones(len(pool)), centred]).astype(np.float32)
        return cls(rows, linalg.block_diag(0, extra), doubt, lift, features, Expansion())

    def expanded(self, expansion: Expansion, pool: Floats) -> Self:
        """Return it with a coordinate for each feature that `expansion` adds to the `pool`'s."""
        added = expansion.design(pool)[:, 1 + pool.shape[1] :]
        mean, variances = added.mean(axis=0), added.var(axis=0)
        size = len(self.extra) + expansion.size
        doubt = min(1, max(self.doubt, LEAST_DOUBT + size / len(pool) / 2))
        lift = linalg.block_diag(self.lift, np.eye(len(mean)))
        lift[0, len(self.extra) :] = -mean
        ridge = _ridge(variances, float(np.median(variances)) + 0.01, doubt)
        return replace(
            self,
            pool=np.column_stack([self.pool, added - mean]).astype(np.float32),
            extra=linalg.block_diag(self.extra, np.diag(ridge)),
            lift=lift,
            expansion=expansion,
        )

    def lowered(self, weights: Floats) -> Floats:
        """Undo `lift`, for a column of weights on the student's features, or several."""
        own = self.lift[1:, 1:].T @ weights[1:]
        return np.vstack([weights[0] - self.lift[0, 1:] @ own, own])

    def products(self, queries: Floats, rows: Ints | slice) -> tuple[Floats, float]:
        """Return some rows' products with the queries, and what `extra` adds to their squared length."""
        if not np.array_equal(queries[1:], np.diag(scales := queries.diagonal())[1:]):
            lacking = (self.extra @ queries * queries).sum()
            return self.pool[rows] @ queries.astype(np.float32), float(lacking)
        products = self.pool[rows] * np.r_[0, scales[1:]].astype(np.float32)
        products += queries[0].astype(np.float32)
        return products, float(self.extra.diagonal() @ scales**2)

    def hessian(self, curvature: Floats) -> Floats:
        """Return the mean Hessian of the loss, from its second derivative at each pool record."""
        scaled = self.pool * np.sqrt(curvature / len(curvature), dtype=np.float32)[:, None]
        return np.asarray(scaled.T @ scaled + curvature.mean() * self.extra)


def _ridge(variances: Floats, usual: float, doubt: float) -> Floats:
    return doubt * (OWN_VARIANCE * variances + (1 - OWN_VARIANCE) * usual)
