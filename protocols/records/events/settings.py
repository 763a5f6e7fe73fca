"""What a study says about its events."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from protocols.errors import raise_problems
from protocols.frozen import Frozen
from protocols.records.read.clock import Clock, in_hours
from protocols.records.read.headers import folded
from protocols.sections import ColumnName, Flag, Globs, Several, Text

ENTRY_TIME = "entry_time"  # the start of a record that was made from events
AGE = "age"  # of a record of MEDS or OMOP, in years
END = "prediction_time"  # a MEDS label's, at which the window closes
STARTS = (
    *(END, "intime", "admittime", "admitted"),
    *("admission_time", "admit_time", "start_time", "start"),
)
LONGEST_WINDOW, LONGEST_LOOKBACK = 2_000, 10**6  # hours
Span = BeforeValidator(in_hours)


class Conversion(Frozen):
    """Brings one code's values to its variable's unit: times `multiply`, plus `add`."""

    multiply: float = 1.0
    add: float = 0.0


class EventSpelling(Clock):
    """What may differ from one hospital's export to another's."""

    event_time: ColumnName = None
    """The events' column of times, if its name is unusual."""
    event_variable: ColumnName = None
    """The events' column that says what was measured, if its name is unusual."""
    event_value: ColumnName = None
    """The events' column of values, if its name is unusual."""
    not_measured: Several[Text] = ()
    """Values of events that mean there is none."""
    codes: dict[str, Several[Text]] = Field(default_factory=dict)
    """The source codes of each variable. Any other code is a variable of its own."""
    convert: dict[str, Conversion] = Field(default_factory=dict)
    """For a code in another unit, what to multiply its values by and then add."""

    @property
    def variable_of(self) -> dict[str, str]:
        return {folded(code): folded(name) for name, codes in self.codes.items() for code in codes}

    @model_validator(mode="after")
    def _gives_each_code_one_variable(self) -> Self:
        last = self.variable_of
        raise_problems(
            [
                f"Code {code!r} is listed under both {name!r} and {last[folded(code)]!r}. Keep one."
                for name, codes in self.codes.items()
                for code in codes
                if last[folded(code)] != folded(name)
            ]
        )
        return self


class EventSettings(EventSpelling):
    """Which events count, and what they are called.

    Example:
        >>> EventSettings(window=48, codes={"heart rate": (211, 220045)}).variable_of["211"]
        'heart rate'
    """

    record: ColumnName = None
    """The column that joins events to records. By default, the patient column."""
    start: ColumnName = None
    """The records' column of admission times, from which timestamps count."""
    window: Annotated[int, Flag("HOURS")] = Field(default=24, ge=1, le=LONGEST_WINDOW)
    """How many hours of events a model reads."""
    opens: Annotated[float, Flag("HOUR")] = 0.0
    """The hour of the stay at which the window opens. It may be negative."""
    lookback: Annotated[int, Span, Flag("HOURS", as_text=True)] = Field(
        default=24, ge=0, le=LONGEST_LOOKBACK
    )
    """Events this long before the window count too: hours, or a span such as '2 years'."""
    variables: Globs = ()
    """Names or globs of the variables to learn from. By default, all."""
    ignore_variables: Globs = ()
    """Names or globs of variables or codes to leave out."""
    most_variables: int = Field(default=100, ge=1, le=500)
    """At most this many variables have columns of their own. Any others are read as codes."""

    @property
    def closes(self) -> float:
        return self.opens + self.window

    def as_spelt(self, local: EventSpelling | None) -> Self:
        """With a hospital's own spellings in place of the study's, and its codes added."""
        if local is None:
            return self
        own = {name: getattr(local, name) for name in local.model_fields_set}
        own["not_measured"] = (*self.not_measured, *local.not_measured)
        taken = local.variable_of
        codes = {k: tuple(c for c in v if folded(c) not in taken) for k, v in self.codes.items()}
        codes |= {name: (*codes.get(name, ()), *more) for name, more in local.codes.items()}
        return self.model_copy(
            update=own | {"codes": codes, "convert": self.convert | local.convert}
        )
