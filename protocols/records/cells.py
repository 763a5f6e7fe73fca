"""What a cell means. Each is parsed on its own, so no patient's value can change another's."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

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
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
USUAL_GAPS = ("", "?", "NA", "N/A", "#N/A", "null", "NULL", "nan", "NaN")
_USUAL_GAPS, _NO_TEXT = pa.array(USUAL_GAPS), pa.scalar(None, pa.string())
_RESPELLINGS = (
    (r"^[\s\pZ]*[<>≤≥]?=?[\s\pZ]*|[\s\pZ]*%?[\s\pZ]*$", ""),  # ">89" is read as 89
    ("−", "-"),
    (r"(\d)[\pZ'’](\d{3})\b", r"\1\2"),
    (r"^([-+]?\d{1,3}),(\d{3})(\.\d+)$", r"\1\2\3"),
    (r"^([-+]?\d{1,3}),(\d{3}),(\d{3})(\.\d+)?$", r"\1\2\3\4"),
    (r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2"),  # "1,234" stays unread: it could be either
    (r"^([-+]?(?:0|\d{4,})),(\d{3})$", r"\1.\2"),
)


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
    """Spellings without surrounding spaces. A gap is "", and 3.0 is "3" unless `keep_zeros`."""
    if cells.dtype == object:  # 1 and True are equal as objects, so compare them as text
        cells = cells.map(str, na_action="ignore")
    places, values = pd.factorize(cells)
    # 0 and -0 are one value here, and whichever came first must not spell it.
    stripped = (str(v + 0.0 if isinstance(v, float) else v).strip() for v in values.tolist())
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
    """As `keyed`, but as `code_key` has them. A column of numbers has lost its zeros already."""
    column = distinct(cells, keep_zeros=not pd.api.types.is_numeric_dtype(cells.dtype))
    gaps = set(map(key, missing))
    return column.respelt("" if key(text) in gaps else code_key(text) for text in column.spellings)


def code_key(spelling: str) -> str:
    """As `key`, except that 250.00, 250.0 and 250 differ, as diagnosis codes do."""
    return spelling if _WHOLE.match(spelling) and not spelling.endswith(".") else key(spelling)


def respelt(cells: pd.Series, spell: Callable[[str], str]) -> pd.Series:
    """A column of text, with each cell as `spell` writes it."""
    column = distinct(cells, keep_zeros=not pd.api.types.is_numeric_dtype(cells.dtype))
    spellings = pd.array(list(map(spell, column.spellings)), dtype="str")
    return pd.Series(spellings.take(column.places), cells.index, name=cells.name)


def is_one_of(cells: pd.Series, spellings: Collection[str]) -> Bools:
    column, wanted = distinct(cells), set(map(key, spellings))
    return np.asarray(np.array([key(each) in wanted for each in column.spellings])[column.places])


def identifiers(cells: pd.Series) -> pd.Series:
    """Ids as text, letter for letter: 007 is not 7. A missing id is empty."""
    if pd.api.types.is_integer_dtype(cells.dtype):
        text = pc.fill_null(pc.cast(pa.array(cells), pa.string()), "")
        return pd.Series(pd.array(text, dtype="str"), index=cells.index)
    if _is_text(cells) and (all_digits(text := as_text(cells)) or matches(text, _TIDY_ID).all()):
        return pd.Series(pd.array(text, dtype="str"), index=cells.index)
    column = distinct(cells)
    spellings = [text if text.casefold() not in MISSING else "" for text in column.spellings]
    return pd.Series(pd.array(spellings, dtype="str").take(column.places), index=cells.index)


def check_unrounded(ids: pd.Series, source: str) -> None:
    """Refuse ids that a spreadsheet or a float has rounded, since that merges patients."""
    if pd.api.types.is_numeric_dtype(ids.dtype):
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
    return compact_numbers(cells, missing).astype(np.float64)


def compact_numbers(cells: pd.Series, missing: Collection[str] = ()) -> Floats:
    """As `numbers`, but in the column's own float32 or float64 memory where that will do."""
    if cells.dtype in _FLOATS:
        values = cells.to_numpy()
    elif pd.api.types.is_numeric_dtype(cells.dtype):
        own = getattr(cells.dtype, "numpy_dtype", cells.dtype)
        values = cells.to_numpy(np.float32 if own == np.float32 else np.float64, na_value=np.nan)
    else:
        values = _parsed(as_text(cells))
    unusable = np.isinf(values)
    if missing:
        with np.errstate(over="ignore"):  # A float32 column holds 99.9 as the nearest float32.
            codes = _parsed(pa.array(list(missing), pa.string())).astype(values.dtype)
        unusable |= np.isin(values, codes)
    return np.where(unusable, np.nan, values) if unusable.any() else values


def numbers_or_truths(cells: pd.Series, missing: Collection[str] = ()) -> Floats:
    """As `numbers`, with yes and true as 1, and no and false as 0."""
    values = numbers(cells, missing)
    if not pd.api.types.is_numeric_dtype(cells.dtype) and (gaps := np.isnan(values)).any():
        words = keyed(cells[gaps], missing)
        truths = [float(each) if each in ("0", "1") else np.nan for each in words.spellings]
        values[gaps] = np.array(truths)[words.places]
    return values


def unread(cells: pd.Series, values: Floats, missing: Collection[str] = ()) -> dict[str, int]:
    """The spellings that gave no number and are not known gaps, with how often each occurs."""
    gaps = {"", *(key(spelling) for spelling in missing)}
    given = ~np.isnan(cells.to_numpy()) if cells.dtype in _FLOATS else cells.array.isna() == 0
    if not (absent := np.isnan(values) & given).any():
        return {}
    column = distinct(cells[absent])
    return {
        spelling: int(count)
        for spelling, count in zip(column.spellings, column.counts, strict=True)
        if (folded := key(spelling)) not in gaps and not _CODED_GAP.fullmatch(folded)
    }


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
    return pa.array(cells if _is_text(cells) else cells.astype("str"))


def all_digits(text: pa.Array) -> bool:
    """Whether every cell is a plain whole number, as most ids are. It is far quicker than `matches`."""
    return bool(pc.all(pc.ascii_is_decimal(text), skip_nulls=False).as_py())


def matches(text: pa.Array, pattern: str) -> Bools:
    """Which cells match a regular expression in full."""
    return np.asarray(pc.fill_null(pc.match_substring_regex(text, f"^(?:{pattern})$"), False))


def _is_text(cells: pd.Series) -> bool:
    return cells.dtype != object and pd.api.types.is_string_dtype(cells.dtype)


def _parsed(text: pa.Array) -> Floats:
    if pc.any(blank := pc.is_in(text, _USUAL_GAPS)).as_py():
        text = pc.if_else(blank, _NO_TEXT, text)
    try:
        parsed = pc.cast(text, pa.float64())
    except pa.ArrowInvalid:  # the same rule, spelling by spelling
        plain = pc.match_substring_regex(text, PLAIN_NUMBER)
        spellings = pc.unique(text.filter(pc.invert(plain)))
        respelt = pc.utf8_normalize(spellings, "NFKC")
        for pattern, replacement in _RESPELLINGS:
            respelt = pc.replace_substring_regex(respelt, pattern, replacement)
        respelt = pc.if_else(pc.match_substring_regex(respelt, PLAIN_NUMBER), respelt, None)
        text = pc.if_else(plain, text, pc.take(respelt, pc.index_in(text, spellings)))
        parsed = pc.cast(text, pa.float64())
    return np.asarray(parsed.to_numpy(zero_copy_only=False), dtype=np.float64)
