"""What an event is of: its code, and the result or the unit that qualifies it.

A result in words or as a concept is named `333=9191`, and a number with a unit `3004501@8840`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats, Ints
from protocols.records import cells
from protocols.records.cells import Distinct
from protocols.records.events.layout import Layout
from protocols.records.events.settings import Conversion, EventSpelling
from protocols.records.read.headers import folded, matching

RESULT, UNIT = "=", "@"
LONGEST_RESULT = 40  # Longer text is a note.
#: Results that say that a test found nothing, or has no answer. The numbers are OMOP's concepts
#: from SNOMED and LOINC for negative, not detected, absent, non-reactive, no, normal, inconclusive,
#: invalid and equivocal.
NOT_FOUND = re.compile(
    r"(9189|9190|3661867|45878583|45880296|45878003|4132135|45884086|1261264|4188540|45878245"
    r"|4069590|4124457|45884153|45877990|46237613|45884199|4172976|n|-|-ve)$"
    r"|(neg|negative?|no|not|none|nil|non-? ?reactive|undetect\w+|absent|normal|inconclusive"
    r"|indeterminate|invalid|equivocal|pending|cancell?ed)\b|.*(?<!gram.)\b(negative|not detected)$"
)
#: The same for positive, detected, present and yes.
FOUND = re.compile(
    r"(9191|45884084|4126681|45877985|4181412|45879438|4188539|45877994|y|\+|\+ve)$"
    r"|(pos|positive?|detected|present|reactive|abnormal)\b"
)


def plain_code(name: str) -> str:
    """Return a name without its result or unit."""
    return re.split(f"[{RESULT}{UNIT}]", name, maxsplit=1)[0]


def values_of(events: pd.DataFrame, layout: Layout, missing: Collection[str]) -> Floats:
    """Return each row's number, from its column of values or else from its text."""
    values = np.full(len(events), np.nan)
    for name in filter(None, (layout.value, *layout.texts)):
        if (blank := np.isnan(values)).any():
            own = events[name] if blank.all() else events[name][blank]
            values[blank] = cells.numbers_or_truths(own, missing)
    return values


def results_of(
    events: pd.DataFrame, layout: Layout, values: Floats, missing: Collection[str]
) -> Distinct:
    """Return each row's result: its concept, or else its words, or else ""."""
    found = _first_filled(events, filter(None, [layout.concept]), missing)
    for name in filter(None, (*layout.texts, layout.value)):
        rows = (found.places == 0) & (np.isnan(values) | (name != layout.value))
        own = cells.keyed(events[name][rows], missing)
        numeric = ~np.isnan(cells.numbers(pd.Series(own.spellings, dtype="str")))
        worded = (
            "" if skip else _short(text) for text, skip in zip(own.spellings, numeric, strict=True)
        )
        found = _filled(found, rows, own.respelt(worded))
    return found


def units_of(events: pd.DataFrame, layout: Layout) -> Distinct:
    """Return each row's unit, or ""."""
    return _first_filled(events, layout.units, ("unk",))


def paired(
    codes: Distinct, qualifiers: Distinct, rows: Ints | slice = slice(None)
) -> tuple[list[tuple[str, str]], Ints]:
    """Return the distinct pairs of a code and a qualifier, and each row's place among them."""
    width = len(qualifiers.spellings)
    places, pairs = pd.factorize(codes.places[rows] * width + qualifiers.places[rows])
    return [
        (codes.spellings[at // width], qualifiers.spellings[at % width]) for at in pairs
    ], places


class Naming:
    """The variables under which a study files codes, and the conversions that it makes."""

    def __init__(self, settings: EventSpelling) -> None:
        self._variables = settings.variable_of
        self._conversions = {folded(code): each for code, each in settings.convert.items()}
        # Whoever converts a code in all its units has said that its variable has one unit.
        self._one_unit = {self.variable(code) for code in self._conversions if UNIT not in code}

    def variable(self, code: str, qualifier: str = "") -> str:
        """Return the variable of a folded code. A `qualifier` begins with `RESULT` or `UNIT`."""
        if not qualifier or code + qualifier in self._variables:
            return self._variables.get(code + qualifier, code)
        if qualifier.startswith(UNIT) and self.variable(code) in self._one_unit:
            return self.variable(code)
        return (plain_code(self._variables[code]) if code in self._variables else code) + qualifier

    def conversion(self, code: str, qualifier: str = "") -> Conversion:
        return self._conversions.get(code + qualifier) or self._conversions.get(code, Conversion())


class Match(NamedTuple):
    """The `patterns` that name a code. It `counts` if its number is not 0, or `surely` does."""

    patterns: frozenset[str]
    counts: bool
    surely: bool


class CodeSet:
    """The events that some patterns stand for, such as a study's outcome codes.

    A pattern without a result leaves out the events that say "no": a value of 0, or a result of
    `NOT_FOUND`. One with a result takes just that.

    Attributes:
        unmatched: The patterns that no event has had yet.
        unclear: The results that have counted, though they may not mean "yes".
    """

    def __init__(self, patterns: Mapping[str, Collection[str]], settings: EventSpelling) -> None:
        """Each pattern comes with all the codes that it stands for, its descendants among them."""
        self.unmatched, self.unclear = set(patterns), set[str]()
        self._naming, self._missing = Naming(settings), settings.not_measured
        self._globs = [each for each in patterns if set(each) & set("*?[")]
        self._exact: dict[str, set[str]] = {}
        for pattern, codes in patterns.items():
            for code in codes:
                self._exact.setdefault(folded(code), set()).add(pattern)
        self._match = cache(self._new_match)

    def in_wide(self, events: pd.DataFrame, layout: Layout) -> Bools:
        """Return which rows of a wide table are such events."""
        found = np.zeros(len(events), bool)
        for name in layout.wide:
            if patterns := self._match(name, "").patterns:
                self.unmatched -= patterns
                found |= np.nan_to_num(cells.numbers_or_truths(events[name], self._missing)) != 0
                words = cells.keyed(events[name], self._missing)
                found |= np.array([bool(FOUND.match(w)) for w in words.spellings])[words.places]
        return found

    def in_long(self, pairs: list[tuple[str, str]], places: Ints, values: Floats) -> Bools:
        """Return which rows of a long table are such events, from `paired` codes and results."""
        matches = [self._match(code, result) for code, result in pairs]
        self.unmatched -= {pattern for each in matches for pattern in each.patterns}
        counts, surely = np.array([each[1:] for each in matches], bool).reshape(-1, 2).T
        return np.asarray(surely[places] | (counts[places] & (values != 0)))

    def _new_match(self, code: str, result: str) -> Match:
        own = {folded(code), cells.key(code)} - {""}
        plain = self._patterns(own | set(map(self._naming.variable, own)), self._globs)
        if not result:
            return Match(plain, bool(plain), surely=False)
        mapped = {self._naming.variable(each, RESULT + result) for each in own}
        names = mapped | {each + RESULT + result for each in own}
        if named := self._patterns(names, [each for each in self._globs if RESULT in each]):
            return Match(plain | named, counts=True, surely=True)
        meanings = {name.rpartition(RESULT)[2] for name in names}
        counts = bool(plain) and not any(map(NOT_FOUND.match, meanings))
        surely = counts and any(map(FOUND.match, meanings))
        if counts and not surely:
            self.unclear.add(folded(code) + RESULT + result)
        return Match(plain, counts, surely)

    def _patterns(self, names: set[str], globs: Collection[str]) -> frozenset[str]:
        exact = (pattern for name in names for pattern in self._exact.get(name, ()))
        return frozenset([*exact, *(each for each in globs if matching(names, [each]))])


def _short(text: str) -> str:
    if len(text) <= LONGEST_RESULT:
        return text
    return "negative" if NOT_FOUND.match(text) else ""


def _first_filled(events: pd.DataFrame, names: Iterable[str], missing: Collection[str]) -> Distinct:
    """Return each row's first cell among these columns. To OMOP, 0 is no concept."""
    found = Distinct([""], np.zeros(len(events), np.int64))
    for name in names:
        rows = found.places == 0
        found = _filled(found, rows, cells.keyed(events[name][rows], ["0", *missing]))
    return found


def _filled(blanks: Distinct, rows: Bools, own: Distinct) -> Distinct:
    """Return `blanks` with their `own` cells in some rows. The blank spelling stays the first."""
    places = blanks.places.copy()
    places[rows] = len(blanks.spellings) + own.places
    spellings = [*blanks.spellings, *own.spellings]
    return Distinct(spellings, places).respelt(spellings)
