"""Asking how the hospitals' patients are spread over some columns, and reading the answer."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from aggregator.pool import Pool
from learners.model import Model
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.records.encode.table import Category, Number
from protocols.records.read.headers import matching
from protocols.records.select.formulas import Formula
from protocols.study.cohort_counts import CohortCounts, CohortRequest, cells_of
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal
from student.marginals import Marginal
from student.quality.estimate import Estimate

ALWAYS_DESCRIBED = ("age", "sex", "gender", "race", "ethnicity")
MAX_ROWS = 3_000
RAKINGS = 3
RAREST = 0.001
CLEAR = 2.5  # deviations of the noise
CLEAR_AMONG_MANY = 4.3  # the same for what the pool lacks, of which a table has about 100 kinds


def cohort_request(
    study: Study,
    pool: Pool,
    step: CohortCounts,
    student: Model,
    scores: Floats,
    pool_rows: Ints,
    *,
    reach: float,
) -> CohortRequest:
    """Ask for every column, or else for the named, the usual and the student's strongest ones.

    `scores` are the student's, on those rows of the pool. `Marginal.cuts` says what `reach` is.
    """
    encoding = pool.encoder.encoding
    names = [column.name for column in encoding.columns]
    ruled = [name for rule in study.cohort.require for name in Formula(rule).columns]
    named = [*study.method.groups, *filter(None, [study.method.exposure]), *ruled]
    strengths = np.isin(names, matching(names, [*named, *ALWAYS_DESCRIBED])) * 1.0
    if len(names) > step.columns:
        rows = np.arange(0, len(scores), math.ceil(len(scores) / MAX_ROWS))
        features, scores = (
            each - each.mean(axis=0)
            for each in (pool.inputs(LINEAR)[pool_rows[rows]], scores[rows])
        )
        norms = np.outer(np.linalg.norm(features, axis=0), np.linalg.norm(scores, axis=0))
        correlations = np.abs(features.T @ scores) / (norms + 1e-6)
        strengths += [correlations[own].max() for own in encoding.blocks]
    strengths[np.isin(names, encoding.scores)] = -1
    chosen = np.sort(np.argsort(-strengths, kind="stable")[: step.columns])
    linear, blocks = student if student.is_linear else student.base, encoding.blocks
    weights = np.abs(linear.rows[:, 1:]).max(axis=0) if linear else np.zeros(encoding.size)
    cuts = [pool.shared_marginal(at).cuts(weights[blocks[at]], reach) for at in chosen]
    return CohortRequest(chosen, np.array(cuts))


@dataclass(frozen=True)
class CohortShares:
    """The release, as shares of the patients.

    Attributes:
        columns: Places in the encoding.
        cuts: (columns, cells − 1), as they were asked.
        shares: (columns, cells). Each row adds up to 1, though noise can put a share below 0.
        possible: (columns, cells), 1 for a cell that is taken to hold any value, or else 0.
        last: (columns,), the share in each last cell as it was counted, possible or not.
        variance: Of the noise that was on each share.
        patients: How many the hospitals that took part have.
        deviation: Of the noise on `patients`.
        absent: The places in the roster of those that did not take part.
    """

    columns: Ints
    cuts: Floats
    shares: Floats
    possible: Floats
    last: Floats
    variance: float
    patients: float
    deviation: float
    absent: tuple[int, ...]

    @classmethod
    def read(cls, total: NoisyTotal[CohortCounts], pool: Pool) -> Self:
        step, encoding = total.step, pool.encoder.encoding
        asked = CohortRequest.read(total.request, step, encoding)
        possible = np.ones(step.shape)
        sizes = total.values / math.sqrt(total.variance)
        for own, at, cuts, size in zip(possible, asked.columns, asked.cuts, sizes, strict=True):
            # A gap or an unlisted value that the pool lacks is believed only if it stands clear.
            column, shares = encoding.columns[at], pool.marginal(at).shares(cuts)
            believed = (shares > RAREST) | (size > CLEAR_AMONG_MANY)
            own[-1] = believed[-1]
            if isinstance(column, Number):
                own[:-1] = np.r_[True, np.diff(cuts[:-1]) > 0, True]
            else:
                listed = (cuts < len(column.categories)) & (shares[:-1] > 0)  # and not ruled out
                own[:-1] = (cuts >= 0) & (listed | believed[:-1])
        counts = total.values * math.sqrt(step.columns) * possible
        noise, cells = total.variance * step.columns, possible.sum(axis=1)
        deviation = math.sqrt(noise / (1 / cells).sum())
        patients = max(float(np.average(counts.sum(axis=1), weights=1 / cells)), deviation)
        counts -= possible * ((counts.sum(axis=1) - patients) / cells)[:, None]
        return cls(
            asked.columns,
            asked.cuts,
            counts / patients,
            possible,
            total.values[:, -1] * math.sqrt(step.columns) / patients,
            noise / patients**2,
            patients,
            deviation,
            total.request.absent,
        )

    @property
    def size(self) -> Estimate:
        """How many patients there are, with the interval of the noise."""
        return Estimate.normal(self.patients, self.deviation**2, (0, math.inf))

    def matched(self, place: int, marginal: Marginal) -> Marginal:
        """Return the distribution of the column at `place`, moved towards any counts of it."""
        for at in np.flatnonzero(self.columns == place):
            marginal = marginal.matched(self.cuts[at], self.shares[at], self.variance)
        return marginal

    def unlisted(
        self, place: int, column: Category, pool: Marginal
    ) -> tuple[dict[int, float], bool]:
        """Return the clear shares of a column's unlisted values, as `category_moves` takes them.

        Listed categories that had no cell of their own are taken to be as common as in the `pool`.
        """
        for at in np.flatnonzero(self.columns == place):
            cuts, shares, listed = self.cuts[at], self.shares[at].copy(), len(column.categories)
            uncounted = np.setdiff1d(np.arange(column.flags), cuts)
            rare = pool.weights[uncounted[uncounted < listed]].sum()
            shares[-1] -= rare + CLEAR * math.sqrt(rare / max(pool.rows, 1))
            places = np.r_[cuts, column.flags].astype(int)
            clear = (places >= listed) & (shares > CLEAR_AMONG_MANY * math.sqrt(self.variance))
            found = dict(zip(places[clear].tolist(), shares[clear].tolist(), strict=True))
            return found, not len(uncounted)
        return {}, False

    def typical_rows(self, pool: Pool) -> Ints:
        """Return rows of the pool, repeated so that each column is spread as it was counted."""
        weights, margins = np.ones(len(pool.values)), []
        for place, cuts in zip(self.columns, self.cuts, strict=True):
            marginal = self.matched(place, pool.marginal(place))
            cells = cells_of(marginal.column, pool.values[:, place], cuts)
            margins.append((cells, marginal.shares(cuts)))
        for cells, shares in margins * RAKINGS:  # Iterative proportional fitting
            weights *= shares[cells] / np.bincount(cells, weights)[cells] + 1e-12
        levels = (np.arange(MAX_ROWS) + 0.5) / MAX_ROWS
        return np.searchsorted(np.cumsum(weights) / weights.sum(), levels)

    def redrawn(self, at: int, draws: int, generator: np.random.Generator) -> Floats:
        """Return (draws, cells): one column's shares, with their noise drawn again."""
        possible = self.possible[at]
        noise = generator.normal(0, math.sqrt(self.variance), (draws, len(possible))) * possible
        noise -= possible * noise.sum(axis=1, keepdims=True) / possible.sum()
        size = generator.normal(0, self.deviation / self.patients, (draws, 1))
        return np.asarray(
            self.shares[at] + noise + size * (possible / possible.sum() - self.shares[at])
        )
