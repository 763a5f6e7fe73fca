"""Files of SAS, Stata and SPSS, whose numbers may stand for labels or for dates."""

import codecs
import mmap
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from protocols.errors import InputError
from protocols.limits import MAX_ROWS, check_limit
from protocols.records import cells
from protocols.records.read.file_format import FileFormat

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
#: The display formats of dates that pyreadstat leaves as numbers: how many of which of NumPy's
#: units a number counts, and from when. Stata's are by `help datetime`; then come SAS's and SPSS's.
DATE_FORMATS = {
    r"%-?t[cC].*": (1, "ms", "1960"),
    r"%-?t?d.*": (1, "D", "1960"),
    r"%-?tw.*": (1, "W", "1960"),
    r"%-?tm.*": (1, "M", "1960"),
    r"%-?tq.*": (3, "M", "1960"),
    r"%-?th.*": (6, "M", "1960"),
    r"(MONYY|YYMON|MMYY.?|YYMM.?|YYQ.?|WORDDAT[EX]|JULIAN|NLDATE.?|EURDFD[DE])[\d.]*": (
        1,
        "D",
        "1960",
    ),
    r"([EB]8601D[NXZ]|IS8601D[NZ]|NLDATM.?|DTMONYY)[\d.]*": (1, "s", "1960"),
    r"(MOYR|QYR|WKYR)[\d.]*": (1, "s", "1582-10-14"),
}
TRANSPORT_RECORD = 80  # bytes
_NO_ANSWER = re.compile(
    r"unknown|missing|refused|declined|(don.?t|do not) know|no (answer|data|response)|^n/?a$"
    r"|inapplicable|not (known|applicable|available|asked|answered|ascertained|done|measured"
    r"|recorded|reported|stated|assessed)"
)
_CODE_FOR_NONE = re.compile(r"9+[6-9]|-9+")
_A_LIMIT = re.compile(r"\d|below|above|under|over|less|more|older|younger")


def read_statistical(path: Path, saved_as: FileFormat) -> Iterator[pa.Table]:
    """Values that the file declares missing are blank, and labelled categories become their labels."""
    import pyreadstat

    read, options = getattr(pyreadstat, READERS[path.suffix.lower()]), _encoding(saved_as)
    path.stat()  # The library's own error for an absent file is not the usual one.
    try:
        rows = read(str(path), metadataonly=True, **options)[1].number_rows or 0
        check_limit(rows, MAX_ROWS, f"rows in {path}")
        table, described = read(str(path), **options)
        sets = described.value_labels
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
            if path.suffix.lower() == ".sas7bdat" and catalog.exists():
                sets |= pyreadstat.read_sas7bcat(str(catalog), **options)[1].value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        of_text = "encoding" in str(error) or "character set" in str(error)
        raise (UnicodeError if of_text else ValueError)(error) from None
    width = sum(described.variable_storage_width.values())
    if len(table) < rows or (path.suffix.lower() == ".xpt" and _is_cut(path, len(table), width)):
        raise InputError(
            f"{path} does not end with its last row, so it was cut short or holds several "
            "datasets. Copy it again, or export the one table."
        )
    for name, shown in described.original_variable_types.items():
        if pd.api.types.is_numeric_dtype(table[name].dtype):
            table[name] = _dated(table[name], shown or "")
    for name, set_name in described.variable_to_label.items():
        if saved_as.value_labels and (labels := sets.get(set_name)):
            table[name] = _labelled(table[name], labels)
    yield pa.Table.from_pandas(table, preserve_index=False)


def _encoding(saved_as: FileFormat) -> dict[str, str]:
    """Return the option that overrides a file's own encoding, under the name that iconv knows."""
    name = codecs.lookup(saved_as.encoding).name
    name = name.replace("_", "-").replace("mac-roman", "macintosh")
    return {} if name.startswith("utf-8") else {"encoding": name}


def _is_cut(path: Path, rows: int, width: int) -> bool:
    """Whether a transport file lacks some of its end. Only version 8 says how many rows it has."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        first = content.find(b"HEADER RECORD*******OBS") + TRANSPORT_RECORD
        stated = re.search(rb"OBSV8 .*! *(\d+) ", content[first - TRANSPORT_RECORD : first])
        padding = content[first + rows * width :]
        short = bool(stated and int(stated[1]) > rows + len(padding) // max(width, 1))
        return short or bool(len(content) % TRANSPORT_RECORD or padding.strip(b" \0"))


def _dated(column: pd.Series, shown: str) -> pd.Series:
    """Return a column as dates, if its display format says that it holds them."""
    found = next((own for form, own in DATE_FORMATS.items() if re.fullmatch(form, shown)), None)
    if not found:
        return column
    steps, unit, origin = found
    counts = steps * np.floor(cells.numbers(column))
    if unit == "W":  # Each of Stata's years has 52 weeks, which start on 1 January.
        years = np.datetime64(origin, "Y") + (counts // 52).astype("m8[Y]")
        dates = years + (7 * (counts % 52)).astype("m8[D]")
    else:
        dates = np.datetime64(origin) + counts.astype(f"m8[{unit}]")
    return pd.Series(dates.astype("M8[ms]"), column.index)


def _labelled(column: pd.Series, labels: Mapping[object, str]) -> pd.Series:
    """Return categories as their labels, and a scale as its numbers less those for no answer.

    The labels alone say which it is, since one patient's value must not change another's cell.
    """
    codes = cells.distinct(pd.Series(list(labels), dtype=object))
    named = {
        codes.spellings[at]: text for at, text in zip(codes.places, labels.values(), strict=True)
    }
    gaps = [code for code, text in named.items() if _means_no_answer(code, cells.key(text))]
    points = {code: cells.key(text) for code, text in named.items() if code not in gaps}
    if pd.api.types.is_numeric_dtype(column.dtype) and _marks_a_scale(points):
        return pd.Series(cells.numbers(column, gaps), column.index)
    return cells.respelt(column, lambda spelling: named.get(spelling, spelling))


def _means_no_answer(code: str, label: str) -> bool:
    usual = _CODE_FOR_NONE.fullmatch(code) and not _A_LIMIT.search(label)
    return bool(usual or _NO_ANSWER.search(label) or not re.fullmatch(cells.PLAIN_NUMBER, code))


def _marks_a_scale(labels: Mapping[str, str]) -> bool:
    """Whether labels only mark some points of a scale, as "No pain" at 0 or "85 or older" do.

    Codes of categories follow one another, or else are arbitrary. A scale's marks lie apart, and
    either begin at its foot or name a limit.
    """
    codes = np.sort([float(code) for code in labels])
    # "7" at 7 says that the codes are the values, and so does "89 or older" at 89.
    stated = cells.numbers(pd.Series(list(labels.values()), dtype="str"))
    own = [code for code, value in zip(map(float, labels), stated, strict=True) if code == value]
    if len(codes) < 2 or max(own, default=0) > 1:
        return True
    if (np.diff(codes) == 1).any() or {"0", "1"} <= set(labels.values()):  # yes and no
        return False
    return codes[0] <= 1 or any(map(_A_LIMIT.search, labels.values()))
