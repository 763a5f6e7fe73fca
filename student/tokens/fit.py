"""Rounds of votes on tokens: what to ask, and how the sums become each head's gradient.

The table's features are fitted beside the tokens, so that a code gets no credit for a patient's
age, and are then dropped. They and the notes' vectors enter by their principal axes in the pool.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from learners.tokens import TokenModel, limited, query_products
from protocols.arrays import Bools, Floats, Ints
from protocols.outcomes import OutcomeKind
from protocols.study.methods.tokens import TokenRequest, TokenStudent, TokenVotes
from protocols.study.totals import NoisyTotal
from student.graded.sparse_posterior import SparsePosterior, aimed_shares
from student.tokens.counts import CONSTANT_QUERY, USUAL_LENGTH, Frequencies, TokenPool
from student.tokens.covariance import Covariance

TABLE_AXES, NOTE_AXES = 24, 64
#: The variance in the logits that the table, the vectors and all the tokens are first taken to explain
TABLE_PRIOR, NOTE_PRIOR, TOKEN_PRIOR = 1.0, 2.0, 2.0
LONGEST_QUERY = 2.0  # A row is shortened to 1, so a longer query would only crowd out the others.
EVEN_SHARE = 0.2  # of a round's precision, which is not aimed
#: The shares of the rehearsed squares that stay under the limit on residuals, and under the clip
UNLIMITED_SHARE, UNCLIPPED_SHARE = 0.7, 0.5
LEAST_DEVIATION = 0.25  # of the logits, by which a score is divided
LEAST_EVIDENCE = 3.0  # the log Bayes factor that tokens need, to have a score at all
LEAST_OWN_EVIDENCE = 1.5  # and that one needs, to be listed
NEGLIGIBLE = 1e-3  # the share of a score's variance that is dropped with its smallest weights
SHIFTS = np.linspace(-4, 4, 17)
QUERY_STEPS = 20


class Rehearsed(NamedTuple):
    """What a request does to the pool's votes, on outcomes that are drawn as the student expects.

    Attributes:
        residuals: (rows, heads), as they were drawn.
        left: Those within their limit.
        lengths: Of each row's products with the queries, before they are shortened.
        norms: Of each patient's vote, before it is scaled and clipped.
    """

    residuals: Floats
    left: Floats
    lengths: Floats
    norms: Floats


class TokenFit:
    """A sparse linear model for each head.

    Args:
        features: (rows, features), the table's in the pool.
        levels: The level of each of the `frequencies`' buckets.
        parts: As `token_parts` gives them.
        rows: About how many rows the hospitals have.
    """

    def __init__(
        self,
        kind: OutcomeKind,
        pool: TokenPool,
        frequencies: Frequencies,
        *,
        features: Floats,
        levels: Ints,
        parts: sparse.csr_array,
        baseline: Floats,
        rows: float,
    ) -> None:
        self._kind, self._pool, self._baseline, self._rows = kind, pool, baseline, rows
        self.buckets, self._bag = frequencies.buckets, pool.bag(frequencies.buckets)
        blocks = features.astype(float), pool.inputs.vectors[pool.rows].astype(float)
        axes = _principal_axes(blocks[0], TABLE_AXES), _principal_axes(blocks[1], NOTE_AXES)
        self._table, self._dropped = axes[0].shape
        self._axes, self._centre = linalg.block_diag(*axes), np.hstack(blocks).mean(axis=0)
        self._dense = (np.hstack(blocks) - self._centre) @ self._axes
        self._count = self._axes.shape[1]
        used, levels = np.unique(levels, return_inverse=True)
        self.covariance = Covariance(
            self._dense,
            self._bag,
            means=frequencies.means,
            holders=pool.holders(self._bag),
            levels=levels,
            parts=sparse.csr_array(parts[self.buckets][:, self.buckets]),
        )
        groups = np.r_[np.repeat([0, 1], [each.shape[1] for each in axes]), 2 + levels]
        explained = np.r_[TABLE_PRIOR, NOTE_PRIOR, np.full(len(used), TOKEN_PRIOR) / len(used)]
        self._intercepts = np.array(kind.first_logits(baseline), float)
        self._heads = [SparsePosterior(self.covariance, groups, explained) for _ in baseline]

    def request(self, step: TokenVotes, precision: float) -> tuple[TokenRequest, TokenStudent]:
        """Aim a round. `precision` is the sum of 1 / σ² over the rounds to come."""
        logits, weights = self._logits(), self._weights
        limit = _quantile_of_squares(np.linalg.norm(self._drawn(logits), axis=1), UNLIMITED_SHARE)
        curvature = self._rows * self._kind.curvature(logits, self._baseline).mean()
        rows_each = len(logits) / (self._pool.patients.max() + 1)
        shares = self._shares(precision * (curvature / limit) ** 2 / rows_each, 1 / curvature)
        queries = USUAL_LENGTH * np.sqrt(shares / self.covariance.squares)
        queries[self._count :] = queries[self._count :].clip(max=LONGEST_QUERY)
        norms = self._rehearsed(queries, limit, step.norm).norms
        scale = 1 / max(_quantile_of_squares(norms, UNCLIPPED_SHARE), 1)
        own = self._axes * queries[: self._count]
        axes = linalg.block_diag(CONSTANT_QUERY, own)
        axes[0, 1:] = -self._centre @ own
        student = np.hstack([self._on_features(weights), weights[:, self._count :]])
        student[:, 0] += self._intercepts
        return (
            TokenRequest(self.buckets, queries[self._count :], axes, np.array([scale])),
            TokenStudent(student, self._baseline, np.array([limit])),
        )

    def learn(self, total: NoisyTotal[TokenVotes]) -> None:
        """Take a step from a round's sums."""
        sent, sums, variance = total.request.content, total.values, total.variance
        dense = np.linalg.norm(sent["axes"][1:, 1:], axis=0) / np.linalg.norm(self._axes, axis=0)
        queries, scale = np.r_[dense, sent["queries"]], sent["scale"].item()
        rehearsed = self._rehearsed(queries, sent["limit"].item(), total.step.norm)
        # By the score identity, the mean of a vote moves as its covariance with the residual.
        clipped = rehearsed.left / (scale * rehearsed.norms).clip(1)[self._pool.patients, None]
        kept = (clipped * rehearsed.residuals).sum() / np.square(rehearsed.residuals).sum()
        shortening, curvatures = self._shortening(queries, rehearsed.lengths), self._curvatures()
        gains = total.coverage * self._rows * scale * kept * shortening * curvatures
        constants = sums[:, 0] / CONSTANT_QUERY
        centred = sums[:, 1:][:, : len(queries)] / queries
        centred -= np.outer(constants, self.covariance.means)
        for head, own, gain, curvature in zip(self._heads, centred, gains, curvatures, strict=True):
            noise = variance / (queries * gain[1:]) ** 2
            head.learn(own / gain[1:], noise, 1 / (self._rows * curvature[0]))
        # The intercept's step is shrunk by its noise, as if it were off by about 1.
        moves = constants * gains[:, 0] / (gains[:, 0] ** 2 + variance / CONSTANT_QUERY**2)
        self._intercepts += moves.clip(-1, 1)

    def model(self) -> TokenModel:
        """Return each head's score without the table, with a mean of 0 and a deviation of about 1."""
        weights = self._weights * self.shown[:, None]
        weights[:, : self._dropped] = 0
        deviations = np.sqrt([own @ (self.covariance @ own) for own in weights])
        parts = np.square(weights) * self.covariance.variances
        for own, part in zip(weights, parts, strict=True):  # so that an export stays short
            order = np.argsort(part)
            own[order[np.cumsum(part[order]) < NEGLIGIBLE * part.sum()]] = 0
        weights /= deviations.clip(LEAST_DEVIATION)[:, None]
        dense = np.delete(self._on_features(weights), np.s_[1 : 1 + self._table], axis=1)
        used = weights[:, self._count :].any(axis=0)
        return TokenModel(self.buckets[used], weights[:, self._count :][:, used], dense)

    @property
    def shown(self) -> Bools:
        """Whether the votes show that tokens matter, for each head."""
        evidence = np.array([head.log_bayes_factor(self._dropped) for head in self._heads])
        return evidence > LEAST_EVIDENCE

    @property
    def clear(self) -> Bools:
        """Whether the votes show that each bucket matters by itself, for any head."""
        evidence = np.max([head.evidence[self._count :] for head in self._heads], axis=0)
        return np.asarray(evidence > LEAST_OWN_EVIDENCE)

    @property
    def degrees_of_freedom(self) -> Floats:
        """Each head's effective number of weights in its score."""
        return np.asarray(self.shown * [e.shrinkage[self._dropped :].sum() for e in self._heads])

    @property
    def token_weights(self) -> Floats:
        """(heads, buckets), in the logits."""
        return np.asarray(self._weights[:, self._count :] * self.shown[:, None])

    @property
    def _weights(self) -> Floats:
        return np.array([head.weights for head in self._heads])

    def _on_features(self, weights: Floats) -> Floats:
        """Return the weights on a constant and the uncentred dense features."""
        dense = weights[:, : self._count] @ self._axes.T
        return np.column_stack([-dense @ self._centre - weights @ self.covariance.means, dense])

    def _logits(self) -> Floats:
        weights = self._weights.T
        own = self._dense @ weights[: self._count] + self._bag @ weights[self._count :]
        return np.asarray(own + self._intercepts - self.covariance.means @ weights)

    def _drawn(self, logits: Floats) -> Floats:
        """Return the residuals of outcomes that are drawn as the student expects them."""
        drawn = self._kind.sample(logits, self._baseline, np.random.default_rng(0))
        return self._kind.residuals(logits, drawn, self._baseline)

    def _rehearsed(self, queries: Floats, limit: float, norm: int) -> Rehearsed:
        residuals, own = self._drawn(self._logits()), self._dense * queries[: self._count]
        dense = np.column_stack([np.full(len(own), CONSTANT_QUERY), own])
        products, lengths = query_products(dense, self._bag, queries[self._count :])
        left = limited(residuals, limit)
        return Rehearsed(residuals, left, lengths, self._pool.norms(left, products, norm))

    def _shares(self, information: float, sampling: float) -> Floats:
        """Return each feature's share of a row's squared length."""
        squares = self.covariance.squares
        # The mean of a common token takes length, and tells nothing.
        useful = self.covariance.variances / squares
        aimed = aimed_shares(
            self._heads, slice(None), useful=useful, information=information, sampling=sampling
        )
        return np.asarray((1 - EVEN_SHARE) * aimed + EVEN_SHARE * squares / squares.sum())

    def _shortening(self, queries: Floats, lengths: Floats) -> Floats:
        """Return the mean factor by which a row is shortened: any row, and one with each feature."""
        added = np.r_[0, queries * (1 - self.covariance.means).clip(0)]
        added[: 1 + self._count] = 0
        grid = np.geomspace(1, 1 + added.max() + 1e-9, QUERY_STEPS) - 1
        factors = (1 / np.hypot(lengths[:, None], grid).clip(1)).mean(axis=0)
        return np.asarray(np.interp(added, grid, factors))

    def _curvatures(self) -> Floats:
        """Return each head's mean curvature: in any row, and in one with each feature."""
        logits, added = self._logits(), self._weights * (1 - self.covariance.means).clip(0)
        added[:, : self._count] = 0
        curves = np.array(
            [self._kind.curvature(logits + e, self._baseline).mean(0) for e in SHIFTS]
        )
        found = [np.interp(np.r_[0, a], SHIFTS, c) for a, c in zip(added, curves.T, strict=True)]
        return np.array([np.maximum(own, own[0] / 2) + 1e-9 for own in found])


def _principal_axes(features: Floats, most: int) -> Floats:
    """Return (features, axes), scaled so that the first axis varies as much as a token can."""
    centred = features - features.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    largest = variances.max(initial=1e-2)
    kept = np.flatnonzero(variances > 1e-4 * largest)[::-1][:most]
    return np.asarray(axes[:, kept] / (2 * np.sqrt(largest)))


def _quantile_of_squares(values: Floats, share: float) -> float:
    """Return the value below which lies that share of the sum of their squares."""
    return float(np.quantile(values, share, weights=values**2 + 1e-12, method="inverted_cdf"))
