"""The fixed map from a table's cells to a model's features. `features.py` has its arithmetic."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from protocols.arrays import Floats, Ints
from protocols.batches import LEAST_ROWS_AT_ONCE, batches
from protocols.frozen import Frozen
from protocols.records import cells
from protocols.records.encode.features import (
    BEND_CENTRE,
    BEND_SCALE,
    GAP_SCALE,
    FeatureMap,
    Parsed,
    Stored,
)
from protocols.records.encode.features import CATEGORY_SCALE as CATEGORY_SCALE
from protocols.records.read.headers import names_of, select
from protocols.threads import threaded_map

FEW_ROWS = 256  # Below this, fetching a column from a DataFrame costs more than copying it.
CELLS_AT_ONCE, CELLS_FOR_THREADS = 2**16, 2**20
MAX_BUCKETS = 64


def letter_sum(key: str) -> int:
    """Return the sum of a key's ASCII letters and digits, each read as a digit in base 36.

    SQL and ONNX can both compute this hash, and it tells apart a series such as A, B, C.
    """
    return sum(int(each, 36) for each in key if each.isascii() and each.isalnum())


def bucket_of(key: str, buckets: int) -> int:
    """Return the bucket of a category that the pool lacks."""
    return letter_sum(key) % buckets


def _bucket_bounds(name: str, buckets: int) -> dict[str, tuple[float, float]]:
    return {f"{name} is unlisted, kind {at + 1}": (0, CATEGORY_SCALE) for at in range(buckets)}


def _features(column: "Number | Category", own: pd.Series) -> list[Floats]:
    return list(FeatureMap([column])(Parsed(len(own), [column.parsed(own)]), np.arange(len(own))).T)


def numeric_columns(table: pd.DataFrame) -> tuple[list[str], Floats]:
    """Return the names and the (columns, rows) of those that are stored as numbers.

    In a short table, it costs less to fetch them all at once. A long one gives none.
    """
    if len(table) >= FEW_ROWS:
        return [], np.zeros((0, len(table)))
    places = [at for at, kind in enumerate(table.dtypes.tolist()) if kind.kind in "fiu"]
    if len(places) < table.shape[1]:
        table = table.take(places, axis=1)
    return names_of(table), table.to_numpy(float, na_value=np.nan).T


class Number(Frozen):
    """A column of numbers, mapped piecewise linearly from `knots` to `levels`, flat beyond them.

    `bend` adds the distance from the middle, so that both extremes can mean risk. `gap` adds a
    flag for a missing value. `measured` is the share of the pool that has a value.

    An `open` column is empty or constant in the pool, so its knots are a guess until the hospitals'
    histograms replace them. It may even hold text, which sets one of `buckets` flags.
    """

    type: Literal["number"] = "number"
    name: str
    knots: tuple[float, ...] = Field(min_length=2)
    levels: tuple[Annotated[float, Field(ge=-8, le=8)], ...]
    bend: bool = False
    gap: bool = False
    open: bool = False
    buckets: int = Field(default=0, ge=0, le=MAX_BUCKETS)
    measured: float | None = None
    missing: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if len(self.knots) != len(self.levels) or (np.diff(self.knots) <= 0).any():
            raise ValueError(f"{self.name!r} needs rising knots, and a level for each")
        return self

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Each feature's name, with the least and the most that it can be."""
        far = BEND_SCALE * (max(map(abs, self.levels)) - BEND_CENTRE)
        bounds = {self.name: (min(*self.levels, 0), max(*self.levels, 0))}
        if self.bend:
            bounds[f"{self.name} is extreme"] = (-BEND_SCALE * BEND_CENTRE, far)
        if self.gap:
            bounds[f"{self.name} is missing"] = (0, GAP_SCALE)
        return bounds | _bucket_bounds(self.name, self.buckets)

    @property
    def kinds(self) -> list[str]:
        """What each feature stands for."""
        optional = [kind for kind, used in (("bend", self.bend), ("gap", self.gap)) if used]
        return ["level", *optional] + ["flag"] * self.buckets

    @property
    def flags(self) -> int:
        return self.buckets

    def parsed(self, column: pd.Series) -> list[Floats | Ints]:
        """Return the numbers, and with `buckets`, each row's bucket or −1."""
        return [part[:] for part in self.stored(column)]

    def stored(self, column: pd.Series) -> list[Stored]:
        """As `parsed`, in the column's own memory where that will do."""
        values = cells.stored_numbers(column, self.missing)
        if not self.buckets:
            return [values]
        keyed = cells.keyed(column, self.missing)
        own = [bucket_of(key, self.buckets) if key else -1 for key in keyed.spellings]
        return [values, np.where(np.isnan(values[:]), np.array(own, np.int16)[keyed.places], -1)]

    def encode(self, column: pd.Series) -> list[Floats]:
        return _features(self, column)

    def made_up(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        places = generator.uniform(0, len(self.knots) - 1, rows)
        return np.asarray(np.interp(places, np.arange(len(self.knots)), self.knots))


class Category(Frozen):
    """A column of categories, with a flag for each one listed. The empty one is a missing value.

    `listed` is the share of the pool that is in one of them. Any other category sets one of
    `buckets` further flags, so that those which the pool lacks can still be told apart.
    """

    type: Literal["category"] = "category"
    name: str
    categories: tuple[str, ...] = Field(min_length=1)
    measured: float | None = None
    listed: float | None = None
    buckets: int = Field(default=0, ge=0, le=MAX_BUCKETS)
    missing: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({cells.code_key(each) for each in self.categories}) < len(self.categories):
            raise ValueError(f"{self.name!r} lists one category twice")
        return self

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        spelt = {"": "missing", "missing": "'missing'"} if "" in self.categories else {}
        names = (f"{self.name} is {spelt.get(each, each)}" for each in self.categories)
        listed = dict.fromkeys(names, (0.0, CATEGORY_SCALE))
        return listed | _bucket_bounds(self.name, self.buckets)

    @property
    def kinds(self) -> list[str]:
        """What each feature stands for."""
        return ["flag"] * self.flags

    @property
    def flags(self) -> int:
        return len(self.categories) + self.buckets

    def places(self, column: pd.Series) -> Ints:
        """Each row's place among the categories. One past the last stands for any other."""
        return np.minimum(self.parsed(column)[0], len(self.categories), dtype=int)

    def parsed(self, column: pd.Series) -> list[Ints]:
        """Return each row's flag: its category's, its bucket's, or one past the last for none.

        A cell takes the category with its own trailing zeros, or else the first that has others.
        """
        exact = {cells.code_key(each): place for place, each in enumerate(self.categories)}
        loose = {cells.key(each): place for each, place in reversed(exact.items())}
        keyed, kind = cells.code_keys(column, self.missing), np.min_scalar_type(-self.flags - 1)

        def flag(code: str) -> int:
            if (place := exact.get(code, loose.get(key := cells.key(code)))) is not None:
                return place
            bucket = bucket_of(key, self.buckets) if key and self.buckets else self.buckets
            return len(exact) + bucket

        return [np.array(list(map(flag, keyed.spellings)), kind)[keyed.places]]

    def stored(self, column: pd.Series) -> Sequence[Stored]:
        return self.parsed(column)

    def encode(self, column: pd.Series) -> list[Floats]:
        return _features(self, column)

    def made_up(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        return generator.choice(np.array(self.categories, object), rows)


class TableEncoding(Frozen):
    """Fixed before any private record is read. A row's features depend on that row alone."""

    columns: tuple[Annotated[Number | Category, Field(discriminator="type")], ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.bounds]

    @property
    def size(self) -> int:
        """How many features there are."""
        return sum(len(column.kinds) for column in self.columns)

    @property
    def blocks(self) -> list[slice]:
        """The places of each column's features."""
        ends = np.cumsum([0, *(len(column.kinds) for column in self.columns)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def bounds(self) -> Floats:
        """(features, 2): the least and the most that each can be."""
        return np.array([pair for column in self.columns for pair in column.bounds.values()])

    def select(self, table: pd.DataFrame, source: str) -> pd.DataFrame:
        return select(table, (column.name for column in self.columns), source)

    def parse(self, table: pd.DataFrame, source: str = "The table") -> Parsed:
        names, block = numeric_columns(table)
        floats = dict(zip(names, cells.measured(block), strict=True))
        rest = {c.name for c in self.columns if c.name not in floats or c.missing or c.flags}
        if not all(name in table.columns for name in rest):
            return self.parse(self.select(table, source), source)
        given = {name: table[name] for name in rest}

        def stored(column: Number | Category) -> Sequence[Stored]:
            name = column.name
            return column.stored(given[name]) if name in given else [floats[name]]

        each = threaded_map if len(table) * len(rest) > CELLS_FOR_THREADS else map
        return Parsed(len(table), list(each(stored, self.columns)))

    def encode(self, table: pd.DataFrame, source: str = "The table") -> Floats:
        return self.features(self.parse(table, source))

    def features(self, parsed: Parsed) -> Floats:
        features_of = FeatureMap(self.columns)
        features = np.empty((parsed.length, features_of.size), np.float32)
        height = max(LEAST_ROWS_AT_ONCE, CELLS_AT_ONCE // max(len(self.columns), 16))
        for rows in batches(parsed.length, height):
            features[rows[0] : rows[-1] + 1] = features_of(parsed, rows)
        return features
