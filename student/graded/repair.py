"""The pool as a stand-in for the hospitals' records, corrected by their noisy feature means."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from learners.linear.expansion import Expansion
from protocols.arrays import Bools, Floats, Ints
from protocols.records.encode.table import CATEGORY_SCALE, Category, TableEncoding
from protocols.study.methods.graded import Queries
from student.tuning import Tuning

CONSTANT = 0.3  # the constant's part in a patient's vector of features
UNCLIPPED_SHARE, RADIUS_MARGIN = 0.9, 1.1  # of the pool's records, whose norm sets the clip
LEAST_VARIANCE, LEAST_ADDED_VARIANCE = 0.05, 0.01  # for the usual variance of a feature
TINY = 1e-9


def means_queries(pool: Floats) -> Queries:
    """Return queries for the centred features, scaled so that few records are clipped."""
    mean = pool.mean(axis=0, dtype=float)
    norms = np.linalg.norm(pool - mean, axis=1)
    radius = max(RADIUS_MARGIN * float(np.quantile(norms, UNCLIPPED_SHARE)), 1)
    matrix = [np.r_[CONSTANT, -mean / radius], np.r_[0, np.full(len(mean), 1 / radius)]]
    return Queries(np.array(matrix, np.float32), diagonal=True)


class Shift(NamedTuple):
    """How far the hospitals' feature means lie from the pool's.

    `distance` is the true shift's squared norm, and `clear` marks features that surely moved.
    """

    mean: Floats
    distance: float
    clear: Bools


def mean_shift(
    sums: Floats, variance: float, queries: Queries, pool: Floats, patients: Ints, tuning: Tuning
) -> Shift:
    """Return the shift, from the noisy `sums` along `means_queries`.

    Each difference is shrunk by the share of its square that noise could explain: on its own, or
    together with all the others as James and Stein would, whichever leaves more.
    """
    rows = np.column_stack([np.ones(len(pool)), pool]) * queries.matrix[1] + queries.matrix[0]
    votes = sparse.csr_array((np.ones(len(rows)), (patients, np.arange(len(rows))))) @ rows
    own = (1 / np.linalg.norm(votes, axis=1).clip(1)) @ votes  # clipped as the hospitals' were
    k, size = tuning.clear_deviations, len(sums) - 1
    count, scale = max(sums[0], k * math.sqrt(variance)), CONSTANT / float(queries.matrix[1, 1])
    seen, noise = scale * (sums[1:] / count - own[1:] / own[0]), variance * (scale / count) ** 2
    # The noise's squared norm is a χ², of which two deviations are allowed for.
    distance = max(0.0, float(seen @ seen) - (size + 2 * math.sqrt(2 * size)) * noise)
    alone = 1 - k**2 * noise / (seen**2 + TINY)
    mean = seen * np.maximum(distance / (seen @ seen + TINY), alone)
    return Shift(mean, max(distance, float(mean @ mean)), alone > 0)


def shifted(pool: Floats, shift: Shift, encoding: TableEncoding) -> Floats:
    """Return the pool with its means moved by `shift`. Some rows change category to get there."""
    moved, generator = pool.copy(), np.random.default_rng(0)
    target = pool.mean(axis=0, dtype=float) + shift.mean
    for column, own in zip(encoding.columns, encoding.blocks, strict=True):
        if isinstance(column, Category) and shift.clear[own].any():
            moved[:, own] = _redrawn(pool[:, own], shift.mean[own] * shift.clear[own], generator)
    for at in np.flatnonzero(shift.clear & (moved.var(axis=0) <= TINY)):  # such as a gap's flag
        moved[:, at] += 2 * shift.mean[at] * (generator.random(len(pool)) < 0.5)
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
        ridge: (size,), variance to add to the pool's, for what it may lack.
        inflation: That variance, as a share of a usual feature's.
        lift: (1 + features, size). It turns weights here into weights on the student's features.
        features: The feature behind each coordinate after the first, or None for principal axes.
    """

    pool: Floats
    ridge: Floats
    inflation: float
    lift: Floats
    features: Ints | None
    expansion: Expansion

    @classmethod
    def of(cls, pool: Floats, shift: Shift, most: int, tuning: Tuning) -> Self:
        """Keep the features that vary in a `pool` that has had its `shift`, or `most` leading axes."""
        mean, variances = pool.mean(axis=0, dtype=float), pool.var(axis=0, dtype=float)
        kept = np.flatnonzero(variances > TINY) if variances.max() > TINY else np.zeros(1, int)
        usual, size = max(float(variances[kept].mean()), LEAST_VARIANCE), min(len(kept), most)
        for_size = tuning.size_inflation * size / len(pool)
        for_shift = tuning.shift_inflation * shift.distance / usual
        inflation = min(1, tuning.least_inflation + max(for_size, for_shift))
        centred = pool[:, kept] - mean[kept].astype(np.float32)
        basis, features = np.zeros((len(mean), size)), kept if size == len(kept) else None
        if features is None:
            leading = (len(kept) - size, len(kept) - 1)
            axes = linalg.eigh(centred.T @ centred, subset_by_index=leading)[1]
            centred, axes = centred @ axes, axes.astype(float)
            # A Newton–Schulz step makes them orthonormal beyond float32's precision.
            basis[kept] = axes @ (1.5 * np.eye(size) - 0.5 * (axes.T @ axes))
        else:
            basis[kept, np.arange(size)] = 1
        lift = linalg.block_diag(1, basis)
        lift[0, 1:] = -mean @ basis
        rows = np.column_stack([np.ones(len(pool)), centred]).astype(np.float32)
        ridge = np.r_[0, np.full(size, inflation * usual)]
        return cls(rows, ridge, inflation, lift, features, Expansion())

    def expanded(self, expansion: Expansion, pool: Floats) -> Self:
        """Return it with a coordinate for each feature that `expansion` adds to the `pool`'s."""
        added = expansion.design(pool)[:, 1 + pool.shape[1] :]
        mean, usual = added.mean(axis=0), np.median(added.var(axis=0)) + LEAST_ADDED_VARIANCE
        lift = linalg.block_diag(self.lift, np.eye(len(mean)))
        lift[0, len(self.ridge) :] = -mean
        return replace(
            self,
            pool=np.column_stack([self.pool, added - mean]).astype(np.float32),
            ridge=np.r_[self.ridge, np.full(len(mean), self.inflation * usual)],
            lift=lift,
            expansion=expansion,
        )

    def lowered(self, weights: Floats) -> Floats:
        """Undo `lift`, for a column of weights on the student's features, or several."""
        own = self.lift[1:, 1:].T @ weights[1:]
        return np.vstack([weights[0] - self.lift[0, 1:] @ own, own])

    def products(self, queries: Floats, rows: Ints | slice) -> Floats:
        """Return some rows' products with the queries. Diagonal ones need no matrix product."""
        if not np.array_equal(queries[1:], np.diag(scales := queries.diagonal())[1:]):
            return np.asarray(self.pool[rows] @ queries.astype(np.float32))
        products = self.pool[rows] * np.r_[0, scales[1:]].astype(np.float32)
        products += queries[0].astype(np.float32)
        return np.asarray(products)

    def hessian(self, curvature: Floats) -> Floats:
        """Return the mean Hessian of the loss, from its second derivative at each pool record."""
        scaled = self.pool * np.sqrt(curvature / len(curvature), dtype=np.float32)[:, None]
        return np.asarray(scaled.T @ scaled + np.diag(curvature.mean() * self.ridge))
