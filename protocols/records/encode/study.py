"""A study's whole encoding: of its table, and of its events, images or arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from pydantic import SerializeAsAny, ValidationInfo, field_validator, model_validator

from protocols.arrays import Floats
from protocols.catalogue import Catalogue
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.records.encode.table import Number, TableEncoding
from protocols.records.records import Records

if TYPE_CHECKING:
    from protocols.records.arrays.encoding import ArrayEncoding
    from protocols.records.arrays.stored import Arrays
    from protocols.records.encode.tokens import TokenEncoding
    from protocols.records.events.encoding import EventEncoding
    from protocols.records.hourly import Hourly
    from protocols.records.images.encoding import ImageEncoding
    from protocols.records.images.pictures import Pictures
else:  # Each is validated as its class in `PARTS`.
    ArrayEncoding = EventEncoding = ImageEncoding = TokenEncoding = SerializeAsAny[Frozen]

PARTS = Catalogue[type[Frozen]](
    {
        "events": "protocols.records.events.encoding:EventEncoding",
        "images": "protocols.records.images.encoding:ImageEncoding",
        "arrays": "protocols.records.arrays.encoding:ArrayEncoding",
        "tokens": "protocols.records.encode.tokens:TokenEncoding",
    }
)
MAX_KNOTS = 64
ATTACHED = ("events", "images", "arrays")


class Encoding(TableEncoding):
    """With `events` or `arrays`, some of the columns are their summaries.

    With `tokens`, the last columns are their scores. Those are blank until an `Encoder` fills them.
    """

    events: EventEncoding | None = None
    images: ImageEncoding | None = None
    arrays: ArrayEncoding | None = None
    tokens: TokenEncoding | None = None

    @field_validator(*PARTS, mode="before")
    @classmethod
    def _as_its_class(cls, given: object, field: ValidationInfo) -> Frozen | None:
        return None if given is None else PARTS[str(field.field_name)].model_validate(given)

    @model_validator(mode="after")
    def _ends_with_scores(self) -> Self:
        last = [each for each in self.columns[::-1][: len(self.scores)] if isinstance(each, Number)]
        if tuple(each.name for each in last if not each.buckets)[::-1] != self.scores:
            raise ValueError("the tokens' scores must be the last columns, and numbers")
        return self

    @property
    def scores(self) -> tuple[str, ...]:
        """The names of the columns that are made from the tokens."""
        return self.tokens.scores if self.tokens else ()

    @property
    def given(self) -> list[str]:
        """The names of the columns that a record must have."""
        read = self.tokens.columns if self.tokens else []
        return list(dict.fromkeys([*(column.name for column in self.static.columns), *read]))

    @property
    def kind(self) -> str:
        """One of table, events, images and arrays."""
        return next((name for name in ATTACHED if getattr(self, name)), "table")

    @property
    def summaries(self) -> list[str]:
        """The names of the columns that can be made from the events or the arrays."""
        return summarised.columns if (summarised := self.events or self.arrays) else []

    @property
    def static(self) -> TableEncoding:
        """The columns that are not `summaries` or `scores`."""
        if not (made := {*self.summaries, *self.scores}):
            return self
        return TableEncoding(columns=tuple(c for c in self.columns if c.name not in made))

    def with_knots(self, knots: Mapping[str, Floats]) -> Self:
        """Return it with other (2, knots) arrays of knots and levels for some number columns.

        The keys are the columns' places. Raises ValueError if an array or a place does not fit.
        """
        columns = {str(at): column for at, column in enumerate(self.columns)}
        for place, given in knots.items():
            own = columns.get(place)
            if not isinstance(own, Number) or given.ndim != 2 or given.size > 2 * MAX_KNOTS:
                raise ValueError("These knots fit no number column.")
            fitted = dict(zip(("knots", "levels"), given.tolist(), strict=True))
            columns[place] = Number(**dict(own) | fitted | {"open": False, "measured": None})
        return self.model_copy(update={"columns": tuple(columns.values())}) if knots else self

    def table(self, records: Records) -> pd.DataFrame:
        """The records' own columns, and the summaries of their events or arrays."""
        index = records.table.index
        records = records.with_columns({name: pd.Series(np.nan, index) for name in self.scores})
        if self.events:
            summary = self.events.summary(hourly_of(records))
        elif self.arrays:
            summary = self.arrays.summary(arrays_of(records))
        else:
            return records.table
        summary = summary.set_axis(index)
        return pd.concat([records.without(*summary.columns).table, summary], axis="columns")


def hourly_of(records: Records) -> "Hourly":
    if records.hourly is None:
        raise InputError(f"This study reads events. Give those of {records.source} with --events.")
    return records.hourly


def arrays_of(records: Records) -> "Arrays":
    if records.arrays is None:
        raise InputError(
            f"This study reads arrays, but {records.source} has none. Give a .npz with an array "
            "named arrays, a Parquet file with a column of lists, or fedpate.array_records."
        )
    return records.arrays


def pictures_of(records: Records) -> "Pictures":
    if records.pictures is None:
        raise InputError(
            f"This study reads images, but {records.source} has none. Give a .npz, or a table "
            "with a column of paths to PNG or JPEG files."
        )
    return records.pictures
