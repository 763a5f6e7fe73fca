"""What is predicted, and how a label cell maps to it."""

import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from protocols.arrays import Bools
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.limits import MAX_CLASSES
from protocols.records import cells

NO_FINDING = frozenset({"no finding", "no findings", "none", "normal"})
CLASSES = "classes"
OTHER = "other"
_UNKNOWN = re.compile(r"\.[a-z_]|-+|unk(nown)?|missing|not (known|recorded|available)|pending")
_NO_EVENT = frozenset(
    {"0", "-1", "absent", "alive", "benign", "censored", "healthy", "neg", "negative", "normal"}
)
_EVENT = frozenset(
    {"dead", "death", "deceased", "died", "expired", "malignant", "pos", "positive", "present"}
)


class Outcome(Frozen):
    """A label's classes. Of two, the second is the positive one.

    With `rest`, every value but the positive one is in the first class. With a `separator`, a cell
    lists any number of the classes, which are then called findings.

    A model gives one score for each head: the positive class of two, or else every class.

    A time to an event has two classes, the censored and the event, and a number has one, its name.
    `columns` lists any further columns that hold the outcome, and `parameters` the public numbers
    that the `task` fixed.
    """

    classes: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    rest: bool = False
    separator: str | None = None
    task: str = CLASSES
    columns: tuple[str, ...] = ()
    parameters: dict[str, tuple[float, ...]] = Field(default_factory=dict)

    @classmethod
    def declare(
        cls, values: Sequence[str], *, label: str, positive: str | None, separator: str | None
    ) -> Self:
        """From the spellings that a label takes. Of several for one class, the first names it."""
        if separator:
            parts = (part.strip() for value in values for part in value.split(separator))
            values = [part for part in parts if _key(part) not in NO_FINDING]
        spelt = {_key(value): value for value in reversed(values) if _key(value)}
        names = [spelt[key] for key in sorted(spelt, key=_natural)]
        if len(names) < (1 if separator else 2):
            found = f"only one class, {names[0]!r}" if names else "no values"
            raise InputError(f"The label {label!r} has {found}. A model needs two or more.")
        if positive is not None:
            if _key(positive) not in spelt:
                raise InputError(
                    f"--positive {positive!r} is not a class of {label!r}: {names[:12]}."
                )
            chosen = spelt[_key(positive)]
            if separator:
                return cls(classes=(chosen,), separator=separator)
            others = [name for name in names if name != chosen]
            lumped = f"not {chosen}" if _key(chosen) == OTHER else OTHER
            return cls(classes=(lumped if others[1:] else others[0], chosen), rest=bool(others[1:]))
        if len(names) > MAX_CLASSES:
            raise InputError(
                f"The label {label!r} has {len(names):,} different values; the limit is "
                f"{MAX_CLASSES} classes. If it is a number, give its public limits with --bounds "
                "LOW,HIGH. If it is a time to an event, name it with --duration, name the event "
                "with --label, and give a --horizon."
            )
        if len(names) == 2 and not separator and not _second_is_the_event(*map(_key, names)):
            raise InputError(
                f"The label {label!r} is {names[0]!r} or {names[1]!r}. Say which is the event "
                f"whose risk you want: --positive {names[0]!r} or --positive {names[1]!r}."
            )
        return cls(classes=tuple(names), separator=separator)

    @property
    def multi_label(self) -> bool:
        return self.separator is not None

    @property
    def separate_outputs(self) -> bool:
        """Whether a model's outputs stand alone, rather than share one softmax."""
        return self.multi_label or len(self.classes) == 1

    @property
    def binary(self) -> bool:
        return self.task == CLASSES and len(self.classes) == 2 and not self.multi_label

    @property
    def heads(self) -> tuple[str, ...]:
        return self.classes[1:] if len(self.classes) == 2 and not self.multi_label else self.classes

    def read(self, column: pd.Series, source: str) -> tuple[Bools, Bools]:
        """Which rows have a label, and a (rows, heads) matrix of which heads each row has."""
        labels, keys = cells.distinct(column), [_key(name) for name in self.classes]
        heads = keys[-len(self.heads) :]
        labelled, truth = [], []
        for spelling in labels.spellings:
            own = {_key(part) for part in self._parts(spelling)}
            if own - {"", *keys} and not (self.rest or self.multi_label):
                raise InputError(
                    f"{source}: the label {column.name!r} holds {spelling!r}, which is none of the "
                    f"study's classes {list(self.classes)}."
                )
            labelled.append(own != {""})
            truth.append([head in own for head in heads])
        return np.array(labelled)[labels.places], np.array(truth)[labels.places]

    def _parts(self, spelling: str) -> list[str]:
        return spelling.split(self.separator) if self.separator else [spelling]


def _key(spelling: str) -> str:
    key = cells.key(spelling)
    return {"y": "1", "n": "0"}.get(key, key)


def stray_classes(values: Sequence[str]) -> list[str]:
    """The values of a label that look like codes for "unknown", beside two or more real classes."""
    by_key = {_key(value): value for value in values if _key(value)}
    if len(by_key) > MAX_CLASSES:  # These are no classes at all.
        return []
    if {"0", "1"} <= by_key.keys() and "2" not in by_key:
        return [value for key, value in by_key.items() if key not in ("0", "1")]
    codes = {str(each) for each in (9, *cells.SENTINELS) if str(each - 1) not in by_key}
    strays = [v for key, v in by_key.items() if key in codes or _UNKNOWN.fullmatch(key)]
    return strays if len(by_key) - len(strays) >= 2 else []


def _second_is_the_event(first: str, second: str) -> bool:
    """Whether two classes' names leave no doubt that the second is the event."""
    if first in _EVENT or second in _NO_EVENT:
        return False
    return first in _NO_EVENT or second in _EVENT or first in (f"no {second}", f"not {second}")


def _natural(key: str) -> tuple[int, str]:
    return (int(key) if key.isdecimal() else -1, key)
