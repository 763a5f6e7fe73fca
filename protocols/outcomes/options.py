"""The options of a time to an event and of a number. Every study's `[data]` section has them."""

from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from protocols.outcomes.classes import LabelValues
from protocols.sections import ColumnName, Flag, Section, Several, Text

MAX_HORIZONS = 12
LARGEST_BOUND = 1e15


class StatusOptions(LabelValues):
    censored: Annotated[Several[Text], Flag("VALUE")] = ()
    """For a time to an event: the label's values that mean no event by then. Any other, but for
    `positive`, is a competing event."""


class SurvivalOptions(StatusOptions):
    duration: ColumnName = None
    """For a time to an event: the column that says when the event, or the censoring, happened."""
    entry: ColumnName = None
    """For a time to an event: the column that says when a row's time at risk begins, for delayed
    entry or rows of start and stop times."""
    horizons: Annotated[
        Several[Annotated[float, Field(ge=1e-6, le=1e12)]], Flag("H", "horizon")
    ] = Field(default=(), max_length=MAX_HORIZONS)
    """A time, in the unit of `duration`, by which to predict the event's risk."""

    @model_validator(mode="after")
    def _has_a_horizon(self) -> Self:
        if self.duration and not self.horizons:
            raise ValueError("--duration needs a --horizon: a time by which to predict the risk")
        if self.entry and self.entry.casefold() == (self.duration or "").casefold():
            raise ValueError("--entry and --duration must be two columns: the start and the stop")
        return self


def _bounds(given: object) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else cast(Any, given))
    except (TypeError, ValueError):
        raise ValueError("it takes two numbers, such as 70,280") from None
    if not -LARGEST_BOUND < low < high < LARGEST_BOUND:
        raise ValueError("it takes a finite lower limit, and then a higher one")
    return low, high


Bounds = Annotated[tuple[float, float], BeforeValidator(_bounds)]


class NumberOptions(Section):
    bounds: Annotated[Bounds | None, Flag("LOW,HIGH", as_text=True)] = None
    """The label is a number, and these are its public limits."""
