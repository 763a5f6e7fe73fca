"""What each fit of a linear student to graded votes knows, and how it rehearses on the pool."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from learners.linear.expansion import Expansion
from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind
from protocols.records.encode.table import TableEncoding
from protocols.study.methods.graded import GradedRequest, GradedVotes
from student.baselines import Baselines
from student.graded.posterior import Posterior
from student.graded.repair import Shift, shifted
from student.graded.sparse_posterior import SparsePosterior
from student.tuning import Tuning

LEAST_CURVATURE = 1e-5


class PoolFit(ABC):
    """`learn` relies only on the request and its release, so a journal of them can be replayed.

    Args:
        pool: (rows, features), as the hospitals encode theirs.
        shift: How far the hospitals' means lie from those.
        patients: Each pool row's patient, numbered from 0.
        baseline: (heads, cells), the released mean of the outcome's counts.
        rows: About how many rows the hospitals learn from.
    """

    heads: Sequence[Posterior | SparsePosterior]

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
        self._baseline, self._rows, self._rounds = baseline, rows, 0
        self._offsets: Floats | float = 0.0
        self._clip_stride = math.ceil(len(pool) / tuning.clip_rows)
        self._start()

    @abstractmethod
    def _start(self) -> None:
        """Set up the `heads`, which know only the baseline."""

    @property
    def expansion(self) -> Expansion:
        """The features that the student has added."""
        return Expansion()

    @property
    @abstractmethod
    def weights(self) -> Floats:
        """(heads, 1 + features): the student, on the encoding's features and those it has added."""

    @property
    @abstractmethod
    def logits(self) -> Floats:
        """(rows, heads), on records like the hospitals'."""

    @abstractmethod
    def request(self, step: GradedVotes, variances: Sequence[float]) -> GradedRequest:
        """Return the next round's request. `variances` is the noise in it and in all later rounds."""

    @abstractmethod
    def learn(
        self, asked: GradedRequest, sums: Floats, variance: float, coverage: float, sample: float
    ) -> None:
        """Take in (heads, queries) noisy `sums` over the share `coverage` of the rows.

        `sample` is the share that was asked, at the hospitals that were there.
        """

    def set_offsets(self, baselines: Baselines) -> None:
        """Give each of the pool's rows the offset of some hospital, as the hospitals' rows have."""
        places = np.random.default_rng(0).choice(
            len(baselines.sizes), len(self._pool), p=baselines.sizes
        )
        self._offsets = baselines.offsets[places]

    def _rehearsed_outcomes(self) -> tuple[Floats, Floats]:
        """Return the pool's (rows, heads) curvatures, and (draws, rows, heads) likely residuals."""
        logits, kind = self.logits + self._offsets, self._kind
        curvatures = kind.curvature(logits, self._baseline).clip(LEAST_CURVATURE)
        repeated = np.tile(logits, (math.ceil(self._tuning.simulated_votes / len(logits)), 1))
        targets = kind.sample(repeated, self._baseline, np.random.default_rng(self._rounds))
        residuals = kind.residuals(repeated, targets, self._baseline)
        return curvatures, residuals.reshape(-1, *logits.shape)

    def _one_in(self, every: int) -> tuple[Ints | slice, Ints]:
        """Return the rows of one in `every` of the pool's patients, and their numbers from 0."""
        rows = np.flatnonzero(self._patients % every == 0) if every > 1 else slice(None)
        return rows, self._patients[rows] // every
