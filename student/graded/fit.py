"""The linear student, from one round of graded votes to the next."""

import math
from collections.abc import Sequence

import numpy as np

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from protocols.arrays import Floats
from protocols.study.methods.graded import GradedRequest, GradedVotes, Queries
from student.baselines import Baselines
from student.graded.aiming import Rehearsal, aimed_queries, diagonal_queries, triangular
from student.graded.growth import choose_expansion
from student.graded.pool_fit import PoolFit
from student.graded.posterior import Observation, Posterior
from student.graded.prior import Prior
from student.graded.repair import Design
from student.tuning import Tuning


def most_coordinates(heads: int, tuning: Tuning) -> int:
    """Return how many features a student may have before it is fitted on principal axes."""
    return min(tuning.most_coordinates, round((tuning.most_algebra / heads) ** (1 / 3)))


class GradedFit(PoolFit):
    """Each head has a Kalman filter and a Gaussian posterior, in the coordinates of one `Design`."""

    heads: list[Posterior]

    def _start(self) -> None:
        tuning, self._current = self._tuning, False
        most = most_coordinates(len(self._baseline), tuning)
        self.design = design = Design.of(self._pool, self._shift, most, tuning)
        self.heads = [
            Posterior(start, Prior.of(design, self._encoding, tuning), design.inflation, tuning)
            for start in self._kind.first_logits(self._baseline)
        ]

    @property
    def expansion(self) -> Expansion:
        return self.design.expansion

    @property
    def weights(self) -> Floats:
        return np.stack([self.design.lift @ head.weights for head in self.heads])

    @property
    def logits(self) -> Floats:
        return np.asarray(self.design.pool @ np.stack([head.weights for head in self.heads], 1))

    def set_offsets(self, baselines: Baselines) -> None:
        super().set_offsets(baselines)
        self._current = False

    def request(self, step: GradedVotes, variances: Sequence[float]) -> GradedRequest:
        pool, tuning = self._pool, self._tuning
        if step.added and not self.expansion.size and self.design.features is not None:
            weights, shift = self.weights[:, 1:], self._shift.mean
            self._grow(choose_expansion(self._encoding, pool, weights, step.added, shift, tuning))
        self._refresh()
        precision, rows = sum(1 / variance for variance in variances), step.sample * self._rows
        if step.diagonal:
            queries = diagonal_queries(self.heads)
        else:
            curvature = np.mean([head.hessian[0, 0] for head in self.heads])
            information = rows**2 * curvature * precision
            queries = aimed_queries(self.heads, information, step.queries, tuning)
        noise = queries.shape[1] * len(self.heads) * variances[0] / rows
        rehearsal = self._rehearsal(queries, self._clip_stride)
        queries = self.design.lift @ queries / rehearsal.clip(noise, tuning)
        if step.diagonal:  # Each feature's query goes in that feature's place.
            square = np.zeros((len(queries), len(queries)))
            square[:, np.r_[0, 1 + np.abs(queries[1:, 1:]).argmax(axis=0)]] = queries
            queries = square
        elif step.norm == 2 and queries.shape[1] >= tuning.least_triangular:
            queries = triangular(queries)
        return GradedRequest(
            self.weights,
            self.expansion.arrays(),
            self._baseline,
            Queries.of(snapped_weights(queries), diagonal=step.diagonal),
        )

    def learn(
        self, asked: GradedRequest, sums: Floats, variance: float, coverage: float, sample: float
    ) -> None:
        if asked.expansion and not self.expansion.size:
            self._grow(Expansion.from_arrays(asked.expansion))
        self._refresh()
        queries = self.design.lowered(asked.queries.full.astype(float))
        used = np.flatnonzero(queries.any(axis=0))
        queries, deviation = queries[:, used], math.sqrt(variance)
        rehearsal, rows = self._rehearsal(queries), coverage * self._rows
        trust = self._tuning.bias_removed * (1 - self.design.inflation)
        sums = sums[:, used] - rows * trust * rehearsal.bias
        D = queries.T * (rows * rehearsal.gain / deviation)
        for head, y in zip(self.heads, sums / deviation, strict=True):
            head.observe(Observation(D, y, sample * self._rows))
        self._rounds, self._current = self._rounds + 1, False

    def _grow(self, expansion: Expansion) -> None:
        if expansion.size:
            self.design, self._current = self.design.expanded(expansion, self._pool), False
            for head in self.heads:
                head.grow(Prior.of(self.design, self._encoding, self._tuning))

    def _refresh(self) -> None:
        """Work out the Hessians, and residuals that the pool might have, at the current weights."""
        if self._current:
            return
        curvatures, self._residuals = self._rehearsed_outcomes()
        for head, curvature in zip(self.heads, curvatures.T, strict=True):
            head.set_hessian(self.design.hessian(curvature))
        self._current = True

    def _rehearsal(self, queries: Floats, every: int = 1) -> Rehearsal:
        """Return the votes that one in `every` of the pool's patients might cast."""
        rows, patients = self._one_in(every)
        products = self.design.products(queries, rows)
        return Rehearsal(self._residuals[:, rows], products, patients)
