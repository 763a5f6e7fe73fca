"""What a cell means. Each is parsed on its own, so no patient's value can change another's.

Nor does a column's type count: 65, 65.0 and "65" are one cell, whichever way it is stored.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!")
MISSING = frozenset({"", "?", "na", "n/a", "nan", "null", "<na>", "nat", *_SPREADSHEET_ERRORS})
SENTINELS = (-9999, -999, -99, -9, -1, 99, 999, 9999, 99999)
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_WHOLE = re.compile(r"^([-+]?\d+)\.0*$")
_TIDY_ID = r"[\w-]*\d[\w-]*"
_CODED_GAP = re.compile(r"\.[a-z_]")  # how Stata and SAS write a number that is missing
PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "#N/A", "null", "NULL"])
_NO_TEXT = pa.scalar(None, pa.string())
_EXACT_INTEGERS = 2**53
PROBED_CELLS = 256
CELLS_COPIED_A_MISS = 16  # in about the time that one cache miss takes
_RESPELLINGS = (
    (r"^[\s\pZ]*[<>≤≥]?=?[\s\pZ]*|[\s\pZ]*%?[\s\pZ]*$", ""),  # ">89" is read as 89
    (r"(?i)(\d) ?(\+|(or|and) [a-z]+)$", r"\1"),  # "85+" and "85 or older"
    ("−", "-"),
    (r"(\d)[\pZ'’](\d{3})\b", r"\1\2"),
    (r"^([-+]?\d{1,3}),(\d{3})(\.\d+)$", r"\1\2\3"),
    (r"^([-+]?\d{1,3}),(\d{3}),(\d{3})(\.\d+)?$", r"\1\2\3\4"),
    (r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2"),  # "1,234" stays unread: it could be either
    (r"^([-+]?(?:0|\d{4,})),(\d{3})$", r"\1.\2"),
)


class Packed(pd.CategoricalDtype):
    """A column that is stored as its distinct cells, and each row's place among them.

    That saves room, and each distinct cell is parsed once for all the slices of the column. It
    does not say that the column holds categories.
    """

    @staticmethod
    def validate_categories(categories: pd.Index, fastpath: bool = False) -> pd.Index:
        """They are distinct already. pandas would check, and keep a Python string for each."""
        return categories

    @cached_property
    def parsed(self) -> dict[tuple[str, ...], "Parses"]:
        """What is known of the distinct cells, by the codes for a missing value."""
        return {}


@dataclass
class Parses:
    """Each distinct cell's number and then NaN, and the `latest` function of them with its name."""

    numbers: Floats
    latest: tuple[object, Floats] | None = None


@dataclass(frozen=True)
class Lookup:
    """A packed column's numbers, which are fetched as rows are asked for."""

    distinct: Parses
    places: Ints

    def __getitem__(self, rows: Ints | slice) -> Floats:
        return _gathered(self.distinct.numbers, self.places[rows])

    def map_into(
        self, out: Floats, function: Callable[[Floats], Floats], name: object, rows: Ints | slice
    ) -> None:
        """Write `function(self[rows])`, for one that maps each number on its own to a column.

        It is worked out once for each distinct cell, until a function of another `name` comes.
        """
        if (latest := self.distinct.latest) is None or latest[0] != name:
            latest = self.distinct.latest = name, function(self.distinct.numbers)
        _gathered(latest[1], self.places[rows], out)


def _gathered(table: Floats, places: Ints, out: Floats | None = None) -> Floats:
    if table.shape[-1] < CELLS_COPIED_A_MISS * len(places):
        table = table.copy()  # Reading it in order fills the cache far sooner than random reads do.
    return table.take(places, axis=-1, mode="wrap", out=out)


def unpacked(cells: pd.Series) -> pd.Series:
    """Return a column in the type that its file gave it."""
    if not isinstance(cells.dtype, Packed):
        return cells
    places = cast(pd.Categorical, cells.array).codes
    own = pa.array(cells.dtype.categories.array).take(pa.array(places, mask=places < 0))
    return pd.Series(pd.arrays.ArrowExtensionArray(own), cells.index, name=cells.name, copy=False)


@dataclass(frozen=True)
class Distinct:
    """A column as its distinct spellings, and each row's place among them."""

    spellings: list[str]
    places: Ints

    @property
    def counts(self) -> Ints:
        return np.bincount(self.places, minlength=len(self.spellings))

    def respelt(self, spellings: Iterable[str]) -> "Distinct":
        """Return it with another spelling for each of its own. Those that are then alike merge."""
        seen: dict[str, int] = {}
        places = np.array([seen.setdefault(text, len(seen)) for text in spellings])
        return Distinct(list(seen), places[self.places])


def distinct(cells: pd.Series, *, keep_zeros: bool = False) -> Distinct:
    """Spellings without surrounding spaces. A gap is "", and "3.0" is "3" unless `keep_zeros`."""
    if isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.type in (list, dict):
        cells = pd.Series(_listed(pa.array(cells.array)), dtype=object)  # Arrow hashes no list.
    if cells.dtype == object:  # 1 and True are equal as objects, so compare them as text
        cells = cells.map(_spelling, na_action="ignore")
    places, values = pd.factorize(cells)
    stripped = (_spelling(value).strip() for value in _listed(values))
    spellings = [
        _WHOLE.sub(r"\1", text) if "." in text and not keep_zeros else text for text in stripped
    ]
    return Distinct([*spellings, ""], np.where(places < 0, len(spellings), places))


@lru_cache(maxsize=2**16)
def key(spelling: str) -> str:
    """What spellings of one category share: case, spacing, and yes or TRUE for 1, do not count."""
    words = unicodedata.normalize("NFKC", spelling).casefold().replace("\0", "").split()
    folded = _WHOLE.sub(r"\1", " ".join(words)).rstrip(".")
    return "" if folded in MISSING else TRUTHS.get(folded, folded)


def keyed(cells: pd.Series, missing: Collection[str] = ()) -> Distinct:
    """A column as its distinct keys. Those in `missing` join the empty one."""
    column, gaps = distinct(cells), {key(spelling) for spelling in missing}
    return column.respelt("" if (own := key(text)) in gaps else own for text in column.spellings)


def code_keys(cells: pd.Series, missing: Collection[str] = ()) -> Distinct:
    """As `keyed`, but as `code_key` has them."""
    column, gaps = distinct(cells, keep_zeros=True), set(map(key, missing))
    return column.respelt("" if key(text) in gaps else code_key(text) for text in column.spellings)


def code_key(spelling: str) -> str:
    """As `key`, except that 250.00, 250.0 and 250 differ, as diagnosis codes do."""
    return spelling if _WHOLE.match(spelling) and not spelling.endswith(".") else key(spelling)


def respelt(cells: pd.Series, spell: Callable[[str], str]) -> pd.Series:
    """A column of text, with each cell as `spell` writes it."""
    column = distinct(cells, keep_zeros=True)
    spellings = pd.array(list(map(spell, column.spellings)), dtype="str")
    return pd.Series(spellings.take(column.places), cells.index, name=cells.name)


def is_one_of(cells: pd.Series, spellings: Collection[str]) -> Bools:
    column, wanted = distinct(cells), set(map(key, spellings))
    return np.asarray(np.array([key(each) in wanted for each in column.spellings])[column.places])


def identifiers(cells: pd.Series) -> pd.Series:
    """Ids as text, letter for letter: 007 is not 7. A missing id is empty."""
    if pd.api.types.is_integer_dtype((cells := unpacked(cells)).dtype):
        text = pc.fill_null(pc.cast(pa.array(cells), pa.string()), "")
        return pd.Series(pd.array(text, dtype="str"), index=cells.index)
    if _is_text(cells) and (all_digits(text := as_text(cells)) or matches(text, _TIDY_ID).all()):
        return pd.Series(pd.array(text, dtype="str"), index=cells.index)
    column = distinct(cells)
    spellings = [text if text.casefold() not in MISSING else "" for text in column.spellings]
    return pd.Series(pd.array(spellings, dtype="str").take(column.places), index=cells.index)


def check_unrounded(ids: pd.Series, source: str) -> None:
    """Refuse ids that a spreadsheet or a float has rounded, since that merges patients."""
    if pd.api.types.is_numeric_dtype((ids := unpacked(ids)).dtype):
        if not pd.api.types.is_float_dtype(ids.dtype):
            return
        exact_up_to = 2.0 ** (np.finfo(ids[:0].to_numpy(na_value=np.nan).dtype).nmant + 1)
        rounded = ids[np.abs(numbers(ids)) >= exact_up_to]
    else:
        text = as_text(ids)
        if all_digits(text) and pc.max(pc.binary_length(text)).as_py() <= 15:
            return
        long = pc.unique(text.filter(pc.greater(pc.binary_length(text), 15)))
        long = long.filter(matches(long, r"\d{16,}(\.0)?"))
        # A spreadsheet keeps 15 digits, and writes zeros for the rest.
        if len(long) < 8 or not matches(long, r"\d{15}0+(\.0)?").all():
            signed = text.filter(pc.match_substring(text, "+"))
            long = signed.filter(matches(signed, r"\s*\d([.,]\d+)?[eE]\+\d+\s*"))
        rounded = long.to_pandas()
    if len(rounded):
        raise InputError(
            f"{source}: column {ids.name!r} holds ids such as {rounded.iloc[0]}, which a "
            "spreadsheet or a float has rounded, so different patients may share one. Export the "
            "ids again, as text."
        )


def numbers(cells: pd.Series, missing: Collection[str] = ()) -> Floats:
    """Each cell as a finite number, or else NaN. `missing` lists sentinels such as 999."""
    return np.array(stored_numbers(cells, missing)[:], np.float64)


def stored_numbers(cells: pd.Series, missing: Collection[str] = ()) -> Floats | Lookup:
    """As `numbers`, in the column's own memory where that will do."""
    if isinstance(kind := cells.dtype, pd.CategoricalDtype):
        known = kind.parsed if isinstance(kind, Packed) else {}
        if (codes := tuple(missing)) not in known:
            known[codes] = Parses(np.append(numbers(pd.Series(kind.categories), missing), np.nan))
        return Lookup(known[codes], cast(pd.Categorical, cells.array).codes)
    if isinstance(kind, np.dtype) and kind in (np.float32, np.float64):
        return measured(cells.to_numpy(), missing)
    if kind.kind in "fiub":
        return measured(cells.to_numpy(np.float64, na_value=np.nan), missing)
    # One blank cell makes objects of booleans.
    if isinstance(kind, np.dtype) and kind == np.object_:
        cells = cells.map(lambda cell: 1 * cell if isinstance(cell, bool | np.bool_) else cell)
    return measured(_parsed(as_text(cells)), missing)


def measured(values: Floats, missing: Collection[str] = ()) -> Floats:
    """Return the values, with NaN for those that are infinite or one of the `missing` codes."""
    unusable = np.isinf(values)
    if missing:
        codes = _parsed(pa.array(list(missing), pa.string()))
        with np.errstate(over="ignore"):  # What was once a float32 holds 99.9 as the nearest one.
            unusable |= np.isin(values, [codes, codes.astype(np.float32)])
    return np.where(unusable, np.nan, values) if unusable.any() else values


def numbers_or_truths(cells: pd.Series, missing: Collection[str] = ()) -> Floats:
    """As `numbers`, with yes and true as 1, and no and false as 0."""
    values = numbers(cells, missing)
    if not pd.api.types.is_numeric_dtype(cells.dtype) and (gaps := np.isnan(values)).any():
        words = keyed(cells[gaps], missing)
        truths = [float(each) if each in ("0", "1") else np.nan for each in words.spellings]
        values[gaps] = np.array(truths)[words.places]
    return values


def unread_rows(cells: pd.Series, values: Floats, missing: Collection[str] = ()) -> Bools:
    """Which cells gave no number, and are not known gaps."""
    if (rows := np.isnan(values) & ~np.asarray(cells.array.isna())).any():
        column, gaps = distinct(cells[rows]), {"", *map(key, missing)}
        keys = map(key, column.spellings)
        words = np.array([each not in gaps and not _CODED_GAP.fullmatch(each) for each in keys])
        coded = np.isfinite(numbers(pd.Series(column.spellings, dtype="str")))
        rows[rows] = (words & ~coded)[column.places]
    return np.asarray(rows)


def unread(cells: pd.Series, values: Floats, missing: Collection[str] = ()) -> dict[str, int]:
    """The spellings of the `unread_rows`, with how often each occurs."""
    if not (rows := unread_rows(cells, values, missing)).any():
        return {}
    column = distinct(cells[rows])
    return {text: int(n) for text, n in zip(column.spellings, column.counts, strict=True) if n}


def sentinels(numbers: Floats) -> list[float]:
    """The least or greatest number, if it is a usual code for "unknown" and lies far from the rest."""
    if not len(numbers) or {numbers.min(), numbers.max()}.isdisjoint(SENTINELS):
        return []
    values, counts = np.unique(numbers, return_counts=True)
    found = []
    for end, others in ((0, values[1:]), (-1, values[:-1])):
        if len(others) < 2 or values[end] not in SENTINELS or counts[end] < 2:
            continue
        lone_negative = values[end] < 0 <= others.min() and len(others) > 5
        if lone_negative or np.abs(others - values[end]).min() > np.ptp(others):
            found.append(float(values[end]))
    return found


def as_text(cells: pd.Series) -> pa.Array:
    cells = unpacked(cells)
    return pa.array((cells if _is_text(cells) else respelt(cells, str)).array)


def all_digits(text: pa.Array) -> bool:
    """Whether every cell is a plain whole number, as most ids are. It is far quicker than `matches`."""
    return bool(pc.all(pc.ascii_is_decimal(text), skip_nulls=False).as_py())


def matches(text: pa.Array, pattern: str) -> Bools:
    """Which cells match a regular expression in full."""
    return np.asarray(pc.fill_null(pc.match_substring_regex(text, f"^(?:{pattern})$"), False))


def _is_text(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.StringDtype) or cells.dtype.kind == "U"


def _listed(values: pd.Index | pa.Array) -> list[object]:
    """Return Python's values. One that it cannot hold, such as a date of infinity, is a gap."""
    try:
        return list(values.tolist())
    except (OverflowError, ValueError):
        half = len(values) // 2
        return _listed(values[:half]) + _listed(values[half:]) if half else [""]


def _spelling(value: object) -> str:
    """A whole float is spelt as an integer, which one blank cell would have turned into a float."""
    if isinstance(value, float | np.floating):
        whole = abs(float(value)) < _EXACT_INTEGERS and float(value).is_integer()
        return str(int(value) if whole else float(value))
    return str(value)


def _parsed(text: pa.Array) -> Floats:
    """Arrow's cast reads just the `PLAIN_NUMBER`s, so its shortcuts change no cell's number."""
    with suppress(pa.ArrowInvalid):
        pc.cast(text[:PROBED_CELLS], pa.float64())  # A cast that fails is slow to do so.
        return _floats(text)
    text = pc.if_else(pc.is_in(text, _USUAL_GAPS), _NO_TEXT, text)
    with suppress(pa.ArrowInvalid):
        return _floats(text)
    plain = pc.match_substring_regex(text, PLAIN_NUMBER)
    spellings = pc.unique(text.filter(pc.invert(plain)))
    respelt = pc.utf8_normalize(spellings, "NFKC")
    for pattern, replacement in _RESPELLINGS:
        respelt = pc.replace_substring_regex(respelt, pattern, replacement)
    respelt = pc.if_else(pc.match_substring_regex(respelt, PLAIN_NUMBER), respelt, None)
    return _floats(pc.if_else(plain, text, pc.take(respelt, pc.index_in(text, spellings))))


def _floats(text: pa.Array) -> Floats:
    return np.asarray(pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False))
