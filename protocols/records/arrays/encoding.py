"""A model's view of arrays. Their shape and each channel's scale come from the pool."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from protocols.arrays import Floats
from protocols.batches import LazyRows, batches
from protocols.frozen import Frozen
from protocols.records.arrays.summaries import Summaries
from protocols.records.events.encoding import LARGEST_SCORE

if TYPE_CHECKING:
    from protocols.records.arrays.stored import Arrays

MAX_VALUES = 1 << 24  # in one record, such as 256 × 256 × 256
MAX_AXES = 5
MAX_CELLS = 2_048
LARGEST_VALUE = 2.0**24  # No model is given a larger one.
VALUES_AT_ONCE = 1 << 17  # They stay in a CPU's cache.
#: A waveform is folded until it has this many steps, or a step has this many values.
FOLDED_STEPS, FOLDED_VALUES = 64, 128

Scale = Annotated[float, Field(gt=1e-30, le=LARGEST_VALUE)]
Level = Annotated[float, Field(ge=-LARGEST_VALUE, le=LARGEST_VALUE)]


class ArrayEncoding(Frozen):
    """Turns arrays into summary columns, or into what a network reads.

    Attributes:
        names: The table's columns of lists that make up an array, if it came from those.
        channel_axis: The axis of leads or modalities, if there is one. The rest are time or space.
        centre, spread: Each channel's. A gap is filled with the centre.
        cells: Into how many parts each axis of time or space is cut, for their means.
        usual_size: The pool's median of `sizes`, for recognising arrays in other units.
    """

    names: tuple[str, ...] = ()
    shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=MAX_AXES)
    channel_axis: int | None = Field(default=None, ge=0)
    centre: tuple[Level, ...]
    spread: tuple[Scale, ...]
    cells: tuple[PositiveInt, ...] = Field(min_length=1)
    usual_size: float = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        fits = (
            math.prod(self.shape) <= MAX_VALUES
            and (self.channel_axis or 0) < len(self.shape)
            and len(self.centre) == len(self.spread) == self.channels
            and len(self.cells) == len(self.sides)
            and all(cells <= side for cells, side in zip(self.cells, self.sides, strict=True))
            and math.prod(self.cells) <= MAX_CELLS
        )
        if not fits:
            raise ValueError("The arrays' channels and cells do not fit their shape.")
        return self

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    @property
    def sides(self) -> tuple[int, ...]:
        """The lengths of the axes of time or space."""
        return tuple(side for axis, side in enumerate(self.shape) if axis != self.channel_axis)

    @property
    def columns(self) -> list[str]:
        return self._summaries.names

    @property
    def folded_shape(self) -> tuple[int, int]:
        """The (steps, values) of a waveform, where a step holds a few samples of every channel."""
        fold = min(math.ceil(self.sides[0] / FOLDED_STEPS), max(1, FOLDED_VALUES // self.channels))
        return math.ceil(self.sides[0] / fold), fold * self.channels

    def values(self, arrays: Arrays) -> Floats:
        """Return them as they are, but finite and bounded. One of another shape is all gaps."""
        values = np.full((len(arrays), *self.shape), np.nan, np.float32)
        for store, own in arrays.by_store():
            if isinstance(store, np.ndarray) and store.shape[1:] == self.shape:
                with np.errstate(over="ignore"):
                    values[own] = store[arrays.place[own]]
        if not (known := np.isfinite(values)).all():
            np.copyto(
                self._by_channel(values), self._each("centre"), where=~self._by_channel(known)
            )
        return values.clip(-LARGEST_VALUE, LARGEST_VALUE, out=values)

    def content(self, arrays: Arrays) -> bytes:
        """Return all that any model can read of them, with one spelling of 0."""
        return (self.values(arrays) + np.float32(0)).tobytes()

    def scores(self, arrays: Arrays) -> Floats:
        """Return (records, channels, *sides) standard scores, none larger than `LARGEST_SCORE`."""
        scores: Floats = np.subtract(
            self._by_channel(self.values(arrays)), self._each("centre"), order="C"
        )
        scores /= self._each("spread")
        return scores.clip(-LARGEST_SCORE, LARGEST_SCORE, out=scores)

    def sizes(self, arrays: Arrays) -> Floats:
        """Return the root mean square of each record's scores."""
        return np.sqrt(self._mapped(_mean_squares, 1, arrays)[:, 0])

    def unscaled(self, scores: Floats) -> Floats:
        """Return arrays with these standard scores, which have the arrays' own shape."""
        values = self._by_channel(scores := scores.copy())
        values *= self._each("spread")
        values += self._each("centre")
        return scores

    def folded(self, arrays: Arrays) -> Floats:
        """Return (records, *`folded_shape`) scores. No sample is lost, and the end is padded."""
        (steps, values), scores = self.folded_shape, self.scores(arrays)
        samples = np.zeros(
            (len(arrays), steps * values // self.channels, self.channels), np.float32
        )
        samples[:, : self.sides[0]] = scores.mT
        return samples.reshape(len(arrays), steps, values)

    def shifted(self, folded: Floats, generator: np.random.Generator) -> Floats:
        """Return `folded` waveforms, rotated in time by a random number of samples."""
        samples = folded.reshape(len(folded), -1, self.channels)
        return np.roll(samples, generator.integers(self.sides[0]), axis=1).reshape(folded.shape)

    def rows(self, arrays: Arrays, *, folded: bool) -> LazyRows:
        """Return the records' `folded` waveforms, or else their `values`."""
        convert, shape = (self.folded, self.folded_shape) if folded else (self.values, self.shape)
        return LazyRows(convert, (arrays,), shape)

    def summary(self, arrays: Arrays) -> pd.DataFrame:
        """Return a row a record. Each record's is computed once while it stays loaded."""
        width = len(self.columns)
        table = arrays.remembered(self, width, partial(self._mapped, self._summaries, width))
        return pd.DataFrame(np.asfortranarray(table), columns=self.columns, copy=False)

    def _mapped(self, function: Callable[[Floats], Floats], width: int, arrays: Arrays) -> Floats:
        """Return (records, `width`): a function of their scores, a few records at a time."""
        table = np.empty((len(arrays), width), np.float32)
        for rows in batches(len(arrays), max(1, VALUES_AT_ONCE // math.prod(self.shape))):
            table[rows] = function(self.scores(arrays[rows]))
        return table

    @cached_property
    def _summaries(self) -> Summaries:
        return Summaries(self.channels, self.sides, self.cells)

    def _by_channel(self, values: np.ndarray) -> np.ndarray:
        """Return a (records, channels, *sides) view."""
        if self.channel_axis is None:
            return values[:, None]
        return np.moveaxis(values, 1 + self.channel_axis, 1)

    def _each(self, name: str) -> Floats:
        return np.array(getattr(self, name), np.float32).reshape(-1, *[1] * len(self.sides))


def _mean_squares(scores: Floats) -> Floats:
    return np.asarray(np.square(scores).reshape(len(scores), -1).mean(axis=1, keepdims=True))
