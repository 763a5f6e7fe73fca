"""A record's cell as expressions: raw from a column, or after a mapping or a formula."""

import string
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from protocols.records import cells
from protocols.records.encode.table import letter_sum
from protocols.records.settings import LocalColumn
from student.export.expression import GAP, Expr, any_of, isnan, lifted, node, where

# Characters beyond ASCII that fold to ASCII letters or digits, and are common in categories
FOLDED_TO_ASCII = "ß²³"


class NotExportableError(Exception):
    """A derived column needs an operation that the formats lack, so it must be given."""


class Cell(ABC):
    """The questions that an encoding or a formula asks of a cell."""

    @property
    @abstractmethod
    def number(self) -> Expr:
        """As `cells.numbers`."""

    @property
    def number_or_truth(self) -> Expr:
        """As `cells.numbers_or_truths`."""
        return self.number

    @abstractmethod
    def one_of(self, spellings: Collection[str]) -> Expr:
        """As `cells.is_one_of`."""

    def spelt(self, code: str) -> Expr:
        """Return whether it is this code, trailing zeros and all."""
        return self.one_of([code]) if code == cells.key(code) else lifted(0)

    @property
    @abstractmethod
    def letter_sum(self) -> Expr:
        """The `letter_sum` of its key, unless it is a gap."""

    @abstractmethod
    def letter(self, place: int) -> Expr:
        """Return the code point at a place in its key, or 0 beyond the end, unless it is a gap."""

    def without(self, sentinels: Collection[str]) -> Expr:
        """Return its number, or a gap if that is one of `sentinels`."""
        return where(self.equals_any(sentinels), GAP, self.number)

    def equals_any(self, spellings: Collection[str]) -> Expr:
        """Return whether it has the value of one of the spellings that are numbers."""
        values = [value for value in map(_number, spellings) if not np.isnan(value)]
        return any_of(node("equal", self.number, value) for value in values)

    def blanked(self, codes: Collection[str]) -> "Cell":
        """Return it with a gap in place of each of these codes for a missing value."""
        words = [code for code in codes if np.isnan(_number(code))]
        coded = any_of([self.equals_any(codes), self.one_of(words) if words else lifted(0)])
        return Choice(coded, Literal(""), self) if codes else self

    def mapped(self, local: LocalColumn) -> "Cell":
        """Return it in the study's codes and units, as `in_study_terms` does."""
        cell = self
        for old, new in local.codes.items():
            cell = Choice(self.one_of([old]), Literal(new), cell)
        if local.missing:
            cell = Choice(self.one_of(local.missing), Literal(""), cell)
        if (local.multiply, local.add) == (1, 0):
            return cell
        return Computed(cell.number * local.multiply + local.add)


@dataclass(frozen=True, eq=False)
class Raw(Cell):
    column: Expr

    @cached_property
    def number(self) -> Expr:
        return node("number", self.column)

    @cached_property
    def number_or_truth(self) -> Expr:
        return where(isnan(self.number), node("truth", self.column), self.number)

    def one_of(self, spellings: Collection[str]) -> Expr:
        keys = set(map(cells.key, spellings))
        synonyms = [word for word, key in cells.TRUTHS.items() if key in keys]
        gaps = sorted(cells.MISSING) if "" in keys else []
        return node("one_of", self.column, value=(*spellings, *sorted(keys), *synonyms, *gaps))

    def spelt(self, code: str) -> Expr:
        return node("spelt", self.column, value=code)

    @cached_property
    def letter_sum(self) -> Expr:
        return where(isnan(self._truth), node("letter_sum", self.column), self._truth)

    def letter(self, place: int) -> Expr:
        digit = 0 if place else self._truth + ord("0")
        return where(isnan(self._truth), node("letter", self.column, value=place), digit)

    @cached_property
    def _truth(self) -> Expr:
        return node("truth", self.column)


@dataclass(frozen=True, eq=False)
class Literal(Cell):
    text: str

    @property
    def number(self) -> Expr:
        return lifted(_number(self.text))

    @property
    def number_or_truth(self) -> Expr:
        return lifted(cells.numbers_or_truths(pd.Series([self.text], dtype="str"))[0])

    def one_of(self, spellings: Collection[str]) -> Expr:
        return lifted(cells.key(self.text) in map(cells.key, spellings))

    def spelt(self, code: str) -> Expr:
        return lifted(self.text == code)

    @property
    def letter_sum(self) -> Expr:
        return lifted(letter_sum(cells.key(self.text)))

    def letter(self, place: int) -> Expr:
        return lifted(ord(cells.key(self.text)[place : place + 1] or "\0"))


@dataclass(frozen=True, eq=False)
class Computed(Cell):
    """The result of arithmetic, which is a number or a gap."""

    result: Expr

    @property
    def number(self) -> Expr:
        return self.result

    def one_of(self, spellings: Collection[str]) -> Expr:
        keys = sorted(set(map(cells.key, spellings)))
        return any_of([self.equals_any(keys), isnan(self.result) if "" in keys else lifted(0)])

    @property
    def letter_sum(self) -> Expr:
        raise NotExportableError

    def letter(self, place: int) -> Expr:
        raise NotExportableError


@dataclass(frozen=True, eq=False)
class Choice(Cell):
    test: Expr
    yes: Cell
    no: Cell

    @cached_property
    def number(self) -> Expr:
        return where(self.test, self.yes.number, self.no.number)

    @cached_property
    def number_or_truth(self) -> Expr:
        return where(self.test, self.yes.number_or_truth, self.no.number_or_truth)

    def one_of(self, spellings: Collection[str]) -> Expr:
        return where(self.test, self.yes.one_of(spellings), self.no.one_of(spellings))

    def spelt(self, code: str) -> Expr:
        return where(self.test, self.yes.spelt(code), self.no.spelt(code))

    @cached_property
    def letter_sum(self) -> Expr:
        return where(self.test, self.yes.letter_sum, self.no.letter_sum)

    def letter(self, place: int) -> Expr:
        return where(self.test, self.yes.letter(place), self.no.letter(place))


def foldings(spellings: Iterable[str]) -> dict[str, str]:
    """Return what `cells.key` makes of the characters beyond ASCII in these spellings.

    It covers each one's other case and its decomposed form, longest first. Neither format has
    Unicode's own tables.
    """
    written = "".join(unicodedata.normalize("NFC", each) + _folded(each) for each in spellings)
    cases = {form for each in written for form in (each, each.lower(), each.upper())}
    forms = {unicodedata.normalize(how, each) for each in cases for how in ("NFC", "NFD")} | cases
    ordered = sorted(forms, key=lambda form: (-len(form), form))
    found = {form: _folded(form) for form in ordered if not form.isascii()}
    return {form: folded for form, folded in found.items() if form != folded}


def unfolded_key(spelling: str) -> str:
    """Return `cells.key`, except that the words for a gap or a truth stay words."""
    word = _folded(spelling).strip().rstrip(".")
    return word if word in cells.TRUTHS or word in cells.MISSING else cells.key(spelling)


def letter_values() -> dict[str, int]:
    """Return what each character adds to `letter_sum`, where that is not 0."""
    letters = string.digits[1:] + string.ascii_letters + FOLDED_TO_ASCII
    return {each: letter_sum(_folded(each)) for each in letters}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _number(spelling: str) -> float:
    return float(cells.numbers(pd.Series([spelling], dtype="str"))[0])
