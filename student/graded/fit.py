"""The linear student, from one round of graded votes to the next."""

import math
from collections.abc import Sequence

import numpy as np

from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind
from protocols.records.encode.table import TableEncoding
from protocols.study.methods.graded import GradedRequest, GradedVotes, Queries
from student.baselines import Baselines
from student.graded.aiming import Rehearsal, aimed_queries, diagonal_queries, triangular
from student.graded.growth import choose_expansion
from student.graded.posterior import Observation, Posterior
from student.graded.prior import Prior
from student.graded.repair import Design, Shift, shifted
from student.tuning import Tuning

LEAST_CURVATURE = 1e-5


def most_coordinates(heads: int, tuning: Tuning) -> int:
    """Return how many features a student may have before it is fitted on principal axes."""
    return min(tuning.most_coordinates, round((tuning.most_algebra / heads) ** (1 / 3)))


class GradedFit:
    """`learn` relies only on the request and its release, so a journal of them can be replayed.

    Args:
        pool: (rows, features), as the hospitals encode theirs.
        shift: How far the hospitals' means lie from those.
        patients: Each pool row's patient, numbered from 0.
        baseline: (heads, cells), the released mean of the outcome's counts.
        rows: About how many rows the hospitals learn from.
    """

    def __init__(
        self,
        kind: OutcomeKind,
        encoding: TableEncoding,
        tuning: Tuning,
        *,
        pool: Floats,
        shift: Shift,
        patients: Ints,
        baseline: Floats,
        rows: float,
    ) -> None:
        self._kind, self._encoding, self._tuning = kind, encoding, tuning
        self._pool, self._shift, self._patients = shifted(pool, shift, encoding), shift, patients
        self._baseline, self._rows, self._rounds, self._current = baseline, rows, 0, False
        self._offsets: Floats | float = 0.0
        most = most_coordinates(len(baseline), tuning)
        self.design = Design.of(self._pool, shift, most, tuning)
        self.heads = [
            Posterior(start, Prior.of(self.design, encoding, tuning), self.design.inflation, tuning)
            for start in kind.first_logits(baseline)
        ]

    @property
    def weights(self) -> Floats:
        """(heads, 1 + features): the student, on the encoding's features and those it has added."""
        return np.stack([self.design.lift @ head.weights for head in self.heads])

    @property
    def logits(self) -> Floats:
        """(rows, heads), on records like the hospitals'."""
        return np.asarray(self.design.pool @ np.stack([head.weights for head in self.heads], 1))

    def set_offsets(self, baselines: Baselines) -> None:
        """Give each of the pool's rows the offset of some hospital, as the hospitals' rows have."""
        places = np.random.default_rng(0).choice(
            len(baselines.sizes), len(self._pool), p=baselines.sizes
        )
        self._offsets, self._current = baselines.offsets[places], False

    def request(self, step: GradedVotes, variances: Sequence[float]) -> GradedRequest:
        """Return the next round's request. `variances` is the noise in it and in all later rounds."""
        pool, tuning = self._pool, self._tuning
        if step.added and not self.design.expansion.size and self.design.features is not None:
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
        rehearsal = self._rehearsal(queries, every=math.ceil(len(pool) / tuning.clip_rows))
        queries = self.design.lift @ queries / rehearsal.clip(noise, tuning)
        if step.diagonal:  # Each feature's query goes in that feature's place.
            square = np.zeros((len(queries), len(queries)))
            square[:, np.r_[0, 1 + np.abs(queries[1:, 1:]).argmax(axis=0)]] = queries
            queries = square
        elif step.norm == 2 and queries.shape[1] >= tuning.least_triangular:
            queries = triangular(queries)
        return GradedRequest(
            self.weights,
            self.design.expansion.arrays(),
            self._baseline,
            Queries.of(snapped_weights(queries), diagonal=step.diagonal),
        )

    def learn(
        self, asked: GradedRequest, sums: Floats, variance: float, coverage: float, sample: float
    ) -> None:
        """Take in (heads, queries) noisy `sums` over the share `coverage` of the rows.

        `sample` is the share that was asked, at the hospitals that were there.
        """
        if asked.expansion and not self.design.expansion.size:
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
        logits, kind = self.logits + self._offsets, self._kind
        generator = np.random.default_rng(self._rounds)
        curvatures = kind.curvature(logits, self._baseline).clip(LEAST_CURVATURE)
        for head, curvature in zip(self.heads, curvatures.T, strict=True):
            head.set_hessian(self.design.hessian(curvature))
        repeated = np.tile(logits, (math.ceil(self._tuning.simulated_votes / len(logits)), 1))
        targets = kind.sample(repeated, self._baseline, generator)
        residuals = kind.residuals(repeated, targets, self._baseline)
        self._residuals = residuals.reshape(-1, *logits.shape)
        self._current = True

    def _rehearsal(self, queries: Floats, every: int = 1) -> Rehearsal:
        """Return the votes that one in `every` of the pool's patients might cast."""
        rows = np.flatnonzero(self._patients % every == 0) if every > 1 else slice(None)
        products = self.design.products(queries, rows)
        return Rehearsal(self._residuals[:, rows], products, self._patients[rows] // every)
