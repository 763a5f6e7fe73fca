"""Graded votes: the steps of their plan, and what each request holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.limits import MAX_CLASSES, MAX_FEATURES
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.records.outcome import Outcome
from protocols.study.request import Asked, Content, Refusal, RefusedError, Request, nested
from protocols.study.settings import Settings
from protocols.study.steps import SampledStep, Step

MAX_ADDED_FEATURES = 1_024
MAX_VOTE_SIZE = 2**18


class Histograms(SampledStep):
    """Counts of values in `bins` of some number columns, for ranges that the pool may lack.

    A coarse step looks for values outside the pool's range, and a `fine` one follows up on those.
    """

    kind: Literal["histograms"] = "histograms"
    columns: PositiveInt = Field(le=MAX_FEATURES)
    bins: PositiveInt = Field(le=100)
    fine: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns, self.bins

    @property
    def description(self) -> str:
        return self._described(f"histograms of up to {self.columns:,} number columns")


class Means(SampledStep):
    """The sums of a constant and of each feature, which show how the pool differs, or each hospital."""

    kind: Literal["means"] = "means"
    features: PositiveInt = Field(le=2 * MAX_FEATURES)
    by_hospital: bool = False

    @property
    def title(self) -> str:
        return "means by hospital" if self.by_hospital else self.kind

    @property
    def stands_alone(self) -> bool:
        return self.by_hospital

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.features + 1

    @property
    def description(self) -> str:
        what = f"the sums of {self.features:,} features"
        if self.by_hospital:
            what += " at this hospital. The coordinator and the other hospitals learn its case mix"
        return self._described(what)


class ColumnProducts(SampledStep):
    """Sums of the products of a few scores, one for each column, which give their correlations."""

    kind: Literal["column products"] = "column products"
    columns: PositiveInt = Field(le=100)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns, self.columns

    @property
    def description(self) -> str:
        return self._described(f"sums of products of {self.columns} columns")


class GradedVotes(SampledStep):
    """One round. Each patient votes their gradient along each query, for each head.

    The student may have up to `added` features beyond the encoding's. With `diagonal`, each query
    is one centred feature, which spares a large study a matrix product.
    """

    kind: Literal["graded votes"] = "graded votes"
    is_round: ClassVar[bool] = True
    heads: PositiveInt = Field(le=MAX_CLASSES)
    queries: PositiveInt
    added: NonNegativeInt = Field(default=0, le=MAX_ADDED_FEATURES)
    diagonal: bool = False

    @property
    def title(self) -> str:
        return "votes"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.queries

    @property
    def description(self) -> str:
        return self._described(f"each patient's graded votes on {self.queries:,} queries")

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        fits = self.heads == len(outcome.heads) and self.heads * self.queries <= MAX_VOTE_SIZE
        return [] if fits else ["The plan's graded votes do not fit the outcome, or are too many."]


@dataclass(frozen=True)
class HistogramRequest(Asked):
    """A value of `columns[i]` adds `weights[i, j]` to bin j, if j of `edges[i]` are at most it."""

    columns: Ints
    edges: Floats
    weights: Floats

    @classmethod
    def empty(cls, step: Histograms) -> Self:
        return cls(np.zeros(0, int), np.zeros((0, step.bins - 1)), np.zeros((0, step.bins)))

    def counted(self, values: Floats) -> tuple[Ints, Ints, Ints]:
        """Return the column, row and bin of each of (columns, rows) `values` that may have weight."""
        # Most values lie in the first run of bins without weight, and need no search.
        idle = self.weights == 0
        first = idle.argmax(axis=1)[:, None]
        last = (np.cumsum(~idle, axis=1) <= first).sum(axis=1)[:, None]
        bounds = np.pad(self.edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        low, high = (np.take_along_axis(bounds, each, axis=1) for each in (first, last))
        high = np.where(idle.any(axis=1)[:, None], high, low)
        column, row = np.nonzero((values < low) | (values >= high))
        found, ends = values[column, row], np.searchsorted(column, np.arange(len(values) + 1))
        bins = np.empty(len(found), int)
        for edges, (start, end) in zip(self.edges, pairwise(ends), strict=True):
            bins[start:end] = edges.searchsorted(found[start:end], "right")
        return column, row, bins

    @classmethod
    def read(cls, request: Request, step: Histograms, encoding: Encoding) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        columns = request.floats("columns", range(step.columns + 1))
        numbers = [at for at, each in enumerate(encoding.columns) if isinstance(each, Number)]
        if not np.isin(columns, numbers).all():
            raise RefusedError(Refusal.MALFORMED)
        edges = np.sort(request.floats("edges", len(columns), step.bins - 1), axis=1)
        return cls(columns.astype(int), edges, request.floats("weights", len(columns), step.bins))


@dataclass(frozen=True)
class Queries:
    """Directions in the space of the student's weights, each with the intercept first.

    `matrix` has a column for each query. If `diagonal`, it has just two rows: the first row of
    that square matrix, and the rest of its diagonal.
    """

    matrix: Floats
    diagonal: bool

    @classmethod
    def of(cls, full: Floats, *, diagonal: bool) -> Self:
        matrix = np.stack([full[0], np.r_[0, np.diag(full)[1:]]]) if diagonal else full
        return cls(matrix.astype(np.float32), diagonal)

    @classmethod
    def read(cls, request: Request, size: int, most: int, *, diagonal: bool) -> Self:
        """Return up to `most` queries on `size` weights, or refuse the request."""
        if diagonal and size > most:
            raise RefusedError(Refusal.MALFORMED)
        shape = (2, size) if diagonal else (size, range(1, most + 1))
        return cls(request.floats("queries", *shape), diagonal)

    @property
    def used(self) -> Ints:
        """The places of the queries that are not all zero."""
        return np.flatnonzero(self.matrix.any(axis=0))

    @property
    def full(self) -> Floats:
        """(weights, queries), whichever form is held."""
        if not self.diagonal:
            return self.matrix
        full = np.diag(self.matrix[1])
        full[0] += self.matrix[0]
        return full


@dataclass(frozen=True)
class GradedRequest:
    """What a round sends.

    Attributes:
        student: (heads, weights), with the intercept first.
        expansion: The arrays of the features that the student has added, if any.
        baseline: (heads, cells), the released mean of the task's counts.
        offsets: (hospitals, heads), what each adds to its logits, if they differ.
        means: (hospitals, features), what each takes from its features, if they differ.
    """

    student: Floats
    expansion: Content
    baseline: Floats
    queries: Queries
    offsets: Floats | None = None
    means: Floats | None = None

    def content(self) -> Content:
        arrays = {
            "student": self.student,
            "baseline": self.baseline,
            "queries": self.queries.matrix,
        }
        for name, values in {"offsets": self.offsets, "means": self.means}.items():
            if values is not None and values.any():
                arrays[name] = values
        arrays |= nested("expansion", self.expansion)
        return {name: values.astype(np.float32) for name, values in arrays.items()}

    @classmethod
    def read(
        cls, request: Request, step: GradedVotes, *, features: int, cells: int, hospitals: int
    ) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        sizes = range(features + 1, features + step.added + 2)
        student = request.floats("student", step.heads, sizes)
        return cls(
            student,
            request.section("expansion"),
            request.floats("baseline", step.heads, cells),
            Queries.read(request, student.shape[1], step.queries, diagonal=step.diagonal),
            request.optional_floats("offsets", hospitals, step.heads),
            request.optional_floats("means", hospitals, features),
        )
