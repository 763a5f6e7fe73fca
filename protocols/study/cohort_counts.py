"""The step behind the cohort table: how many patients have which values in some columns."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.records.encode.table import Category, Number, TableEncoding
from protocols.study.request import Asked, Refusal, RefusedError, Request
from protocols.study.steps import ClippedStep

CELLS = 10
MAX_DESCRIBED = 24


class CohortCounts(ClippedStep):
    """A patient adds 1 / √`columns` to each column, shared equally among their rows."""

    kind: Literal["cohort"] = "cohort"
    numpy_only: ClassVar[bool] = True
    columns: PositiveInt = Field(le=MAX_DESCRIBED)
    norm: Literal[2] = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns, CELLS

    @property
    def description(self) -> str:
        return self._described(f"counts of patients by the values of {self.columns} columns")


@dataclass(frozen=True)
class CohortRequest(Asked):
    """Which of the encoding's `columns` to count, each with `CELLS` − 1 `cuts`: see `cells_of`."""

    columns: Ints
    cuts: Floats

    @classmethod
    def read(cls, request: Request, step: CohortCounts, encoding: TableEncoding) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        columns = request.floats("columns", step.columns)
        if not np.isin(columns, np.arange(len(encoding.columns))).all():
            raise RefusedError(Refusal.MALFORMED)
        return cls(columns.astype(int), request.floats("cuts", step.columns, CELLS - 1))


def parsed(column: Number | Category, cells: pd.Series) -> Floats:
    """Return each row's number, or the place of its category."""
    return np.asarray(column.parsed(cells)[0], float)


def cells_of(column: Number | Category, values: Floats, cuts: Floats) -> Ints:
    """Return the cell of each `parsed` value.

    For a number, all the cuts but the last are the upper ends of bins, and the last cell is for a
    missing value. For a category, the cuts are places, and the last cell is for any other.
    """
    if isinstance(column, Category):
        listed = values[:, None] == cuts
        return np.where(listed.any(axis=1), listed.argmax(axis=1), CELLS - 1)
    with np.errstate(over="ignore"):
        above = values.astype(np.float32) > cuts[:-1, None].astype(np.float32)
    bins = above.view(np.uint8).sum(axis=0, dtype=np.uint8).astype(int)
    return np.where(np.isnan(values), CELLS - 1, bins)
