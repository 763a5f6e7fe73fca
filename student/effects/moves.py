"""The two values between which each effect is given: the cohort's own, or those of `--contrast`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from protocols.errors import InputError, raise_problems
from protocols.records import cells
from protocols.records.encode.table import Category, Number
from protocols.records.read.headers import folded
from protocols.study.cohort_counts import parsed
from student.marginals import Marginal, allowed, category_name

SPANS = ((0.25, 0.75), (0.05, 0.95), (0.001, 0.999))
DIGITS = 3  # of the distance between a move's ends
#: The keys of no and yes, with how to spell either if the pool lacks it.
NO_AND_YES = (
    {"0": "no", "1": "yes"},
    {"n": "N", "y": "Y"},
    {"absent": "absent", "present": "present"},
    {"negative": "negative", "positive": "positive"},
    {"neg": "neg", "pos": "pos"},
)
NAME_IT = "To name a category that the pool lacks, list them all under [data.columns]."


@dataclass(frozen=True)
class Move:
    """A change in one column, from `start` to `end`.

    Attributes:
        values: The two, `parsed`.
        note: What a reader must know of it.
        estimable: Whether the releases can tell its effect at all.
    """

    start: str
    end: str
    values: tuple[float, float]
    note: str = ""
    estimable: bool = True


def number_moves(marginal: Marginal) -> list[Move]:
    """Return the move between a number's quartiles, or wider quantiles if those are equal."""
    values, weights = marginal.values[:-1], marginal.weights[:-1]
    for span in SPANS:
        low, high = np.quantile(values, span, weights=weights, method="inverted_cdf")
        if low < high:
            digits = DIGITS - 1 - math.floor(math.log10(high - low))
            start, end = (float(round(each, digits)) for each in (low, high))
            return [Move(f"{start:z.12g}", f"{end:z.12g}", (start, end))]
    return []


def category_moves(
    column: Category, marginal: Marginal, unlisted: Mapping[int, float], *, rest_is_one: bool
) -> list[Move]:
    """Return a move to each category that the cohort has: from no, or else from the commonest.

    Args:
        unlisted: The share of the patients at each place past the listed ones, where it is clear.
            The last place, `flags`, stands for all that were not counted on their own.
        rest_is_one: Those are all at that last place, so they have one effect.
    """
    listed = len(column.categories)
    places = [at for at in range(listed) if marginal.weights[at] > 0] + list(unlisted)
    if not places:
        return []
    names = {at: category_name(column, at) for at in places}
    first = max(places, key=lambda at: (at < listed, marginal.weights[at]))
    if len(answers := _no_and_yes(column, places)) == 2:
        names |= answers
        first = next(iter(answers))
    moves = []
    for at in (each for each in places if each != first):
        note, estimable = "", at < column.flags or rest_is_one
        if at in unlisted and at not in answers:
            what = "a category that the pool lacks, or has too few of"
            what = what if at < column.flags else f"no value, or {what}"
            note = f"About {unlisted[at]:.1%} of the patients have {what}. {NAME_IT}"
        if not estimable:
            note = f"Cannot be estimated: the counts do not tell these values apart. {note}"
        moves.append(Move(names[first], names[at], (first, at), note, estimable))
    return moves


def declared_moves(
    contrasts: Sequence[str], columns: Sequence[Number | Category], rules: Sequence[str] = ()
) -> dict[int, list[Move]]:
    """Return the moves that `--contrast` asks for, by their columns' places.

    Raises:
        InputError: With every contrast that is malformed, or that the cohort's `rules` exclude.
    """
    places = {folded(column.name): at for at, column in enumerate(columns)}
    found, problems = dict[int, list[Move]](), []
    for text in dict.fromkeys(contrasts):
        named = [(places.get(folded(name)), ends) for name, ends in _splits(text, "=")]
        try:
            if not any("," in ends for _, ends in named):
                raise InputError("Write it as COL=FROM,TO, such as age=60,70.")
            place, ends = next(((at, own) for at, own in named if at is not None), (None, ""))
            if place is None:
                raise InputError("The study has no such column among its features.")
            found.setdefault(place, []).append(_declared(columns[place], ends, rules))
        except InputError as why:
            problems.append(f"--contrast {text!r}: {why}")
    raise_problems(problems)
    return found


def _declared(column: Number | Category, ends: str, rules: Sequence[str]) -> Move:
    """A category's name may hold a comma, so each is tried in turn."""
    for start, end in _splits(ends, ","):
        values = _value(column, start), _value(column, end)
        if not np.isfinite(values).all():
            continue
        if values[0] == values[1]:
            raise InputError("The two values are the same.")
        if not allowed(column, np.array(values), rules).all():
            raise InputError("--require leaves nobody with one of these values in the cohort.")
        return Move(start, end, values)
    if isinstance(column, Number):
        raise InputError(f"{column.name!r} is a number, so it takes two numbers.")
    names = ", ".join(repr(each or "missing") for each in column.categories)
    raise InputError(f"{column.name!r} takes two of {names}. {NAME_IT}")


def _value(column: Number | Category, text: str) -> float:
    """Return a `parsed` value, or NaN if the column does not list it."""
    if isinstance(column, Number):
        return math.nan if "," in text else float(parsed(column, pd.Series([text]))[0])
    spellings = [text, ""] if text == "missing" else [text] if text else []
    places = parsed(column, pd.Series(spellings, dtype="str"))
    return float(next((at for at in places if at < len(column.categories)), math.nan))


def _splits(text: str, mark: str) -> list[tuple[str, str]]:
    """Return what lies before and after each `mark`."""
    places = (at for at, each in enumerate(text) if each == mark)
    return [(text[:at].strip(), text[at + 1 :].strip()) for at in places]


def _no_and_yes(column: Category, places: Sequence[int]) -> dict[int, str]:
    """Return the names of no and yes by their places, in that order, if the column is of that kind.

    It may have other words too, such as "unknown", but no other number. One of the two that the pool
    lacks is known by its bucket.
    """
    keys = set(map(cells.key, column.categories))
    for answers in NO_AND_YES:
        others = keys - answers.keys() - {""}
        if any(each.isdecimal() for each in others) or not keys & answers.keys():
            continue
        own = parsed(column, pd.Series(list(answers))).astype(int).tolist()
        return {
            at: column.categories[at] if at < len(column.categories) else spelling
            for at, spelling in zip(own, answers.values(), strict=True)
            if at in places and (at < len(column.categories) or (at < column.flags and not others))
        }
    return {}
