"""Which stays a study is about, and columns derived for them. Each patient is judged alone."""

import re
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from protocols.errors import InputError
from protocols.records.events.settings import ENTRY_TIME, STARTS, Span
from protocols.records.read.headers import folded, matching
from protocols.sections import ColumnName, Flag, Section, Several, Text

# Columns of a record that was made from events
OUTCOME_TIME, DAYS_AT_RISK = "outcome_time", "days_at_risk"
DEATHS = ("death", "meds_death")  # OMOP's code, and MEDS's
#: The label of a patient who died before any outcome, in a time to an event.
DIED_FIRST = 2
Codes = Annotated[Several[Text], Flag("CODE")]


class CohortRules(Section):
    """Rules for the labelled records. First stays are picked before any other rule applies.

    Example:
        >>> rules = CohortRules(require=["age > 15"], derive={"long_stay": "days > 3"})
        >>> rules.sources("long_stay")
        ['days']
    """

    outcome_codes: Codes = ()
    """Make one record a patient from events, such as OMOP or MEDS. These codes are the outcome."""
    entry_codes: Codes = ()
    """Such a record's hour 0 is its first event of these codes. Patients with none are left out."""
    follow_up: Annotated[PositiveInt | None, Span, Flag("HOURS", as_text=True)] = None
    """How long after the window an outcome code counts: hours, or a span such as '90 days'."""
    first_stay: ColumnName = None
    """Keep only each patient's earliest stay, by this column."""
    require: Annotated[Several[str], Flag("FORMULA")] = ()
    """Formulas that a stay must satisfy, such as "age > 15"."""
    outcome_time: ColumnName = None
    """The column that says when the outcome came. Stays where it came too early are left out."""
    gap: Annotated[NonNegativeFloat, Flag("HOURS")] = 0.0
    """Too early is before the end of the window plus this many hours."""
    derive: Annotated[dict[str, str], Flag("NAME=FORMULA")] = Field(default_factory=dict)
    """New columns, each from a formula, such as long_stay = "days > 3"."""

    @field_validator("derive", mode="before")
    @classmethod
    def _from_options(cls, derive: object) -> object:
        """The command line gives NAME=FORMULA."""
        if not isinstance(derive, str | list | tuple):
            return derive
        given = [derive] if isinstance(derive, str) else derive
        pairs = [re.fullmatch(r"\s*([^=<>!]+?)\s*=(?!=)(.+)", str(text)) for text in given]
        if not all(pairs):
            raise InputError("Write it as NAME=FORMULA, such as 'long_stay=days > 3'")
        return {pair[1]: pair[2].strip() for pair in pairs if pair}

    @model_validator(mode="after")
    def _parses(self) -> Self:
        _columns(*self.derive.values(), *self.require)
        if (self.entry_codes or self.follow_up) and not self.from_events:
            raise InputError("entry_codes and follow_up go with outcome_codes, which is not set")
        return self

    @property
    def from_events(self) -> bool:
        """Whether the records are made from events, and not read from a table."""
        return bool(self.outcome_codes)

    @property
    def formula_columns(self) -> list[str]:
        return _columns(*self.derive.values(), *self.require)

    @property
    def outcome_columns(self) -> list[str]:
        """The columns that tell of the outcome, whatever the label is."""
        made = [ENTRY_TIME, OUTCOME_TIME, DAYS_AT_RISK] if self.from_events else []
        return [*filter(None, [self.outcome_time]), *made]

    @property
    def select(self) -> bool:
        """Whether any rule can leave a record out."""
        return bool(self.require or self.first_stay or self.outcome_time or self.from_events)

    def problems(self, *, ids: Sequence[str | None], start: str | None) -> list[str]:
        """A formula may not single a patient out, nor say who or when a record is."""
        named = {folded(name) for name in ids if name}
        times = [start, self.first_stay, *self.outcome_columns, *STARTS]
        reserved = named | {folded(name) for name in times if name}
        return [
            f"{name!r} identifies or dates a record, so it cannot be derived. Choose another name."
            for name in self.derive
            if folded(name) in reserved
        ] + [
            f"The formula {text!r} reads an id. Formulas may read any other column."
            for text in (*self.derive.values(), *self.require)
            if matching(_columns(text), named)
        ]

    def sources(self, name: str) -> list[str]:
        """Every column that `name` is derived from, directly or not."""
        found = [name]
        for derived, text in reversed(self.derive.items()):
            if folded(derived) in map(folded, found):
                found += _columns(text)
        return list(dict.fromkeys(found[1:]))


def _columns(*formulas: str) -> list[str]:
    """Return the columns that formulas read. Raises `InputError` if one is malformed."""
    if not formulas:
        return []
    from protocols.records.select.formulas import Formula

    return [name for text in formulas for name in Formula(text).columns]
