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
from student.graded.aiming import Rehearsal, aimed_queries, diagonal_queries, triangular
from student.graded.growth import choose_expansion
from student.graded.posterior import Posterior, Reading
from student.graded.prior import Prior
from student.graded.repair import Design

SIMULATED_VOTES = 20_000
ROWS_FOR_THE_CLIP = 1_500
LEAST_CURVATURE = 1e-5


class GradedFit:
    """`learn` relies only on the request and its release, so a journal of them can be replayed.

    Args:
        pool: (rows, features), on which `design` was made.
        shift: (features,), how far it was moved to reach the hospitals' means.
        patients: Each pool row's patient, numbered from 0.
        baseline: (heads, cells), the released mean of the task's counts.
        rows: About how many rows the hospitals learn from.
    """

    def __init__(
        self,
        kind: OutcomeKind,
        encoding: TableEncoding,
        design: Design,
        *,
        pool: Floats,
        shift: Floats,
        patients: Ints,
        baseline: Floats,
        rows: float,
    ) -> None:
        self._kind, self._encoding, self._pool, self._patients = kind, encoding, pool, patients
        self.design, self._baseline, self._rows = design, baseline, rows
        self.heads = [
            Posterior(start, Prior.of(design, encoding), doubt=design.doubt)
            for start in kind.first_logits(baseline)
        ]
        self.rounds, self._current, self._shift = 0, False, shift

    @property
    def weights(self) -> Floats:
        """(heads, 1 + features): the student, on the encoding's features and those it has added."""
        return np.stack([self.design.lift @ head.weights for head in self.heads])

    @property
    def logits(self) -> Floats:
        """(rows, heads), on records like the hospitals'."""
        return np.asarray(self.design.pool @ np.stack([head.weights for head in self.heads], 1))

    def request(self, step: GradedVotes, variances: Sequence[float]) -> GradedRequest:
        """Return the next round's request. `variances` is the noise in it and in all later rounds."""
        plain = self._pool.shape[1]
        if step.added and not self.design.expansion.size and self.design.features is not None:
            pool, weights, shift = self._pool, self.weights[:, 1:], self._shift
            self._grow(choose_expansion(self._encoding, pool, weights, step.added, shift=shift))
        self._refresh()
        precision, rows = sum(1 / variance for variance in variances), step.sample * self._rows
        if step.diagonal:
            queries = diagonal_queries(self.heads)
        else:
            curvature = np.mean([head.hessian[0, 0] for head in self.heads])
            queries = aimed_queries(self.heads, rows**2 * curvature * precision, step.queries)
        noise = queries.shape[1] * len(self.heads) * variances[0] / rows
        rehearsal = self._rehearsal(queries, every=math.ceil(len(self._pool) / ROWS_FOR_THE_CLIP))
        queries = self.design.lift @ queries / rehearsal.clip(noise)
        if step.diagonal:  # Each feature's query goes in that feature's place.
            square = np.zeros((1 + plain + self.design.expansion.size,) * 2)
            square[:, np.r_[0, 1 + np.abs(queries[1:, 1:]).argmax(axis=0)]] = queries
            queries = square
        elif step.norm == 2:
            queries = triangular(queries)
        return GradedRequest(
            self.weights,
            self.design.expansion.arrays(),
            self._baseline,
            Queries.of(snapped_weights(queries), diagonal=step.diagonal),
        )

    def learn(
        self,
        asked: GradedRequest,
        sums: Floats,
        variance: float,
        coverage: float,
        sample: float = 1,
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
        sums = sums[:, used] - rows * (1 - self.design.doubt) * rehearsal.bias
        design = queries.T * (rows * rehearsal.gain / deviation)
        for head, own in zip(self.heads, sums, strict=True):
            head.observe(Reading(design, own / deviation, sample * self._rows))
        self.rounds, self._current = self.rounds + 1, False

    def _grow(self, expansion: Expansion) -> None:
        if expansion.size:
            self.design, self._current = self.design.expanded(expansion, self._pool), False
            for head in self.heads:
                head.grow(Prior.of(self.design, self._encoding))

    def _refresh(self) -> None:
        """Work out the Hessians, and residuals that the pool might have, at the current weights."""
        if self._current:
            return
        logits, kind, generator = self.logits, self._kind, np.random.default_rng(self.rounds)
        curvatures = kind.curvature(logits, self._baseline).clip(LEAST_CURVATURE)
        for head, curvature in zip(self.heads, curvatures.T, strict=True):
            head.set_hessian(self.design.hessian(curvature))
        repeated = np.tile(logits, (math.ceil(SIMULATED_VOTES / len(logits)), 1))
        targets = kind.sample(repeated, self._baseline, generator)
        residuals = kind.residuals(repeated, targets, self._baseline)
        self._residuals = residuals.reshape(-1, *logits.shape)
        self._current = True

    def _rehearsal(self, queries: Floats, every: int = 1) -> Rehearsal:
        """Return the votes that one in `every` of the pool's patients might cast."""
        rows = np.flatnonzero(self._patients % every == 0) if every > 1 else slice(None)
        products, lacking = self.design.products(queries, rows)
        return Rehearsal(self._residuals[:, rows], products, lacking, self._patients[rows] // every)
