"""Which of the pool's columns are features, and whether each holds numbers or categories."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.encode.column_types import (
    AMBIGUOUS,
    MAX_WORDS,
    ColumnSetting,
    Type,
    sentinel_problem,
    unread_problem,
)
from protocols.records.read.headers import looks_like_codes, looks_like_id, names_a_record, words

LEAST_WORDS, OWN_NOTES = 5, 0.5  # in a usual note, and the share of notes that are unlike the rest
MIN_MEASUREMENT_VALUES = 12  # a column with fewer distinct numbers loses little as categories
UNIQUE = "an identifier or free text"
_MAYBE_CODES = {"code", "type", "ward", "unit"}
_CLOCK = re.compile(r"(-?\d+ days?,? \+?)?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)? ?([ap]m)?$", re.I)
_WITH_UNIT = re.compile(r"[<>]? ?(-?\d+(?:[.,]\d+)?)(?:\s+[^\d\s-]\S*|\*+|[a-zµ/]{2,}\S*)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}|\d\d?[- ]?{_MONTH}[-, ]*\d{{2,4}}"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}}|(19|20)\d\d(0\d|1[012])[0-3]\d)($|[ T])",
    re.I,
)


def infer_type(
    name: str, column: pd.Series, setting: ColumnSetting, observer: Observer
) -> Type | None:
    """The type of a pool column, or None for ids, dates, clock times and free text."""
    if setting.stated_type == "category" and not setting.categories:
        return "category"
    if setting.stated_type:
        return setting.stated_type
    values = cells.numbers(column, setting.missing)
    unread = cells.unread(column, values, setting.missing)
    numbers = values[~np.isnan(values)]
    padded = _zero_padded(column)
    if _is_text(unread, len(numbers)):
        observer.notice(
            f"Column {name!r} looks like free text, so it is left out. To learn from its words, "
            f"use --text {name!r}."
        )
        return None
    if kind := _not_a_feature(name, numbers, unread, padded=bool(padded)):
        remedy = f" Use --text {name!r} for notes, or --category for codes." * (kind == UNIQUE)
        observer.notice(f"Column {name!r} looks like {kind}, so it is left out.{remedy}")
        return None
    if _is_categorical(column) or looks_like_codes(name):
        return "category"
    with_digits = {text: n for text, n in unread.items() if re.search(r"\d", text)}
    if with_digits and all(AMBIGUOUS.fullmatch(text) for text in with_digits):
        raise InputError(f"In the pool, {unread_problem(name, with_digits)}")
    different = len(np.unique(numbers))
    with_units = [match[1] for text in with_digits if (match := _WITH_UNIT.fullmatch(text))]
    measured = different + len(set(with_units)) >= 2 * MIN_MEASUREMENT_VALUES
    if measured and 2 * len(with_units) > len(with_digits):
        raise InputError(f"In the pool, {unread_problem(name, with_digits)}")
    wordy = sum(unread.values()) > MAX_WORDS * (len(numbers) + sum(unread.values()))
    if different <= 2 or (wordy and (with_digits or different < MIN_MEASUREMENT_VALUES)):
        return "category"
    if code := padded or next(iter(with_digits), None):
        observer.notice(
            f"Column {name!r} is mostly numbers, but has codes such as {code!r}, so it is read as "
            f"categories. If it is a measurement, use --number {name!r}."
        )
        return "category"
    if _MAYBE_CODES.intersection(words(name)) and (numbers == np.round(numbers)).all():
        observer.notice(
            f"Column {name!r} is read as numbers. If they are codes, use --category {name!r}."
        )
    for value in cells.sentinels(numbers):
        observer.notice(sentinel_problem(name, value).replace("column", "Column", 1))
    return "number"


def _is_text(unread: Mapping[str, int], numbers: int) -> bool:
    """Whether most cells are different sentences, even if many repeat a template."""
    present = numbers + sum(unread.values())
    if present < 20 or len(unread) < OWN_NOTES * present:
        return False
    return bool(np.median([len(text.split()) for text in list(unread)[:200]]) >= LEAST_WORDS)


def _is_categorical(column: pd.Series) -> bool:
    return isinstance(cells.unpacked(column).dtype, pd.CategoricalDtype)


def _zero_padded(column: pd.Series) -> str | None:
    """A cell such as 042, whose leading zero a number would not have."""
    if pd.api.types.is_numeric_dtype(column.dtype):
        return None
    text = cells.as_text(column)
    text = text.filter(pc.starts_with(text, "0"))
    return next(iter(text.filter(cells.matches(text, r"0\d+(\.\d+)?"))[:1].to_pylist()), None)


def _not_a_feature(
    name: str, numbers: Floats, unread: Mapping[str, int], *, padded: bool
) -> str | None:
    present = len(numbers) + sum(unread.values())
    whole = len(numbers) == present and bool((numbers == np.round(numbers)).all())
    spellings = [f"{value:.0f}" for value in numbers[:200]] if whole else list(unread)[:200]
    different = len(np.unique(numbers)) + len(unread)
    if whole or 2 * len(numbers) < present:
        for kind, pattern in (("a date", _DATE), ("a clock time", _CLOCK)):
            if spellings and np.mean([bool(pattern.match(text)) for text in spellings]) > 0.9:
                return kind
    dated = {"date", "dob", "dt", "admitted", "discharged"}.intersection(words(name))
    if dated and len(numbers) and 5_000 < np.median(numbers) < 100_000:  # a spreadsheet's days
        return "a date"
    if padded and whole and numbers.max() <= 2400 and "time" in name.casefold():
        return "a clock time"
    if names_a_record(name):
        # A patient's first, second or third visit is a count, and no identifier.
        counts = whole and present > 3 * different > 0 and np.median(numbers) < 10
        return None if counts else "an identifier"
    if present < 20 or not (whole or len(unread) > different / 2):
        return None
    if looks_like_id(name) and different > present / 3:
        return "an identifier"
    if not whole:
        return UNIQUE if different > 0.9 * present else None
    return "an identifier" if _is_serial(numbers, different) else None


def _is_serial(numbers: Floats, different: int) -> bool:
    """Whether whole numbers are spread as serial numbers are, and as no measurement is."""
    lowest, low, high, highest = np.percentile(numbers, [5, 25, 75, 95])
    spread, count = max(high - low, 1), len(numbers)
    # Measurements that are spread this thinly would sometimes coincide.
    if different == count and (count**2 / (8 * spread) > 10 or (np.diff(numbers) > 0).all()):
        return True
    # From the 5th to the 95th percentile is 1.8 interquartile ranges if flat, and 2.4 if normal.
    flat = count >= 100 and highest - lowest < 2.05 * spread
    return bool(different > 0.9 * count and (lowest >= 1e6 or (flat and lowest >= 1e4)))
