"""The label of a time to an event, which says whether a row ended in the event, another or none."""

import re

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Ints
from protocols.errors import InputError
from protocols.outcomes.classes import (
    EVENT_WORDS,
    NO_EVENT_WORDS,
    Classes,
    ClassOptions,
    class_key,
    class_names,
    refuse_reversed_flag,
)
from protocols.outcomes.kind import ENOUGH_TO_JUDGE
from protocols.outcomes.options import StatusOptions
from protocols.records import cells
from protocols.records.outcome import Outcome

UNKNOWN, CENSORED, EVENT, COMPETING = range(-1, 3)
OTHER_EVENTS = "competing event"
FEW_BLANKS = 0.02  # of the rows: too few to move a risk, whatever they mean
_FREE_OF_IT = re.compile(
    r"alive|living|survived|survivor|^survival$|free|(^|[^a-z])no[^a-z]|lost|ltfu", re.I
)
_AN_EVENT = re.compile(r"\b(other|dead|deaths?|died|deceased|transplant\w*|relapsed?|competing)\b")
_NO_EVENT = re.compile(
    r"alive|censor|lost|ltfu|withdr|event.?free|no.event|end.of.(study|follow)"
    r"|^(unknown|missing|-\d+|9+)$"
)


def declare_status(label: str, options: StatusOptions) -> Outcome:
    """Return the outcome's classes, or raise an `InputError` that asks what its values mean."""
    names, positive = class_names(options.classes), options.positive
    if options.censored:
        return _with_censored(label, names, positive, options.censored)
    if len(names) > 2:
        raise _in_doubt(label, names, positive)
    refuse_reversed_flag(label, names, positive, also=_FREE_OF_IT)
    keys = list(map(class_key, names))
    if len(keys) == 1 and keys[0] in ({class_key(positive)} if positive else {"1", *EVENT_WORDS}):
        return Outcome(classes=({"0": "1", "1": "0"}.get(keys[0], "censored"), names[0]))
    outcome = Classes.declare(label, ClassOptions(classes=options.classes, positive=positive))
    other = class_key(outcome.classes[0]).replace("_", " ")
    if _AN_EVENT.search(other) and not re.match(r"not? |alive|censored", other):
        raise _in_doubt(label, names, positive)
    return outcome


def read_status(outcome: Outcome, column: pd.Series) -> Ints:
    """Return each cell's status. A blank is unknown, unless it is listed as censored."""
    labels = cells.distinct(column)
    known = {"": UNKNOWN, class_key(outcome.heads[0]): EVENT}
    known |= dict.fromkeys(map(class_key, outcome.censored or outcome.classes[:1]), CENSORED)
    rest = COMPETING if outcome.competing else CENSORED if outcome.rest else UNKNOWN
    return np.array([known.get(class_key(each), rest) for each in labels.spellings])[labels.places]


def censoring_as_competing(outcome: Outcome, label: str, column: pd.Series) -> dict[str, str]:
    """Return a message for the label if a value that reads like no event counts as one."""
    for value in cells.distinct(column[read_status(outcome, column) == COMPETING]).spellings:
        if _NO_EVENT.search(class_key(value)):
            return {
                label: f"{value!r} in {label!r} would count as a competing event. If it means no "
                f"event by then, add --censored {value!r}, or if unknown, list it with --missing. "
                f"If it is an event, use --confirm {label!r}."
            }
    return {}


def blank_as_censored(label: str, status: Ints, timed: Bools) -> dict[str, str]:
    """Return a message for the label if nobody is censored, and many rows have only a time."""
    blank = (status == UNKNOWN) & timed
    if (status == CENSORED).any() or blank.sum() < max(ENOUGH_TO_JUDGE, FEW_BLANKS * len(status)):
        return {}
    return {
        label: f"Nobody is censored in {label!r}, but {blank.sum():,} rows with a duration have no "
        "label, and would be left out. If a blank means no event by then, add --censored ''. If "
        f"it is unknown, use --confirm {label!r}."
    }


def _with_censored(
    label: str, names: list[str], positive: str | None, censored: tuple[str, ...]
) -> Outcome:
    """With no values listed, the label is taken to have competing ones."""
    keys = {class_key(name): name for name in names}
    for value in censored:
        if names and class_key(value) not in {"", *keys, *NO_EVENT_WORDS}:
            raise InputError(
                f"--censored {value!r} is not a value of {label!r}: {names[:12]}. If nobody is "
                "censored, give --censored ''."
            )
    ends = {key: name for key, name in keys.items() if key not in map(class_key, censored)}
    if positive is None and len(ends) != 1:
        raise InputError(
            f"Apart from --censored, the label {label!r} holds {list(ends.values())[:12]}. Name "
            "the event with --positive."
        )
    key = class_key(positive) if positive is not None else next(iter(ends))
    if key in map(class_key, censored) or (names and key not in ends):
        raise InputError(
            f"--positive {positive!r} is none of the events in {label!r}: {list(ends.values())[:12]}."
        )
    event = ends.pop(key, positive or "")
    if names and not ends:
        return Outcome(classes=(censored[0] or "censored", event), censored=censored)
    other = ends.popitem()[1] if len(ends) == 1 else OTHER_EVENTS
    return Outcome(classes=(event, other), censored=censored, competing=True)


def _in_doubt(label: str, names: list[str], positive: str | None) -> InputError:
    first = "" if positive else "Name the event with --positive. "
    return InputError(
        f"The label {label!r} holds {names[:12]}, which leaves censoring in doubt. {first}Name each "
        "value that means no event by then with --censored, or give --censored '' if that is a "
        "blank or nobody is censored. Any other value is then a competing event."
    )
