"""Column names: finding one whatever its letter case and spacing, and what it says it holds."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np
import pandas as pd

from protocols.errors import InputError, raise_problems
from protocols.records import cells

ROWS_COMPARED = 200
_ID_WORDS = {"id", "mrn", "nbr", "key", "index", "unnamed", "uuid", "guid"}
_RECORD_ID = re.compile(
    r"(patient|person|subject|member|record|stay|encounter|visit|admission|hadm|episode|case"
    r"|account|occurrence|unique ?p|nhs) ?(id|identifier|key|no|nr|nbr|num|number)$"
    r"|(^| )(mrn|csn|ssn|accession)( |$)"
)
_CODE_SYSTEMS = {"icd", "dx", "diag", "diagnosis", "drg", "cpt", "snomed", "loinc", "ndc", "zip"}
_CODE_QUALIFIERS = {"primary", "principal", "main", "secondary", "admit", "admitting", "cm", "ms"}
_CODE_ENDING = re.compile(r"cd|\w*code|(hospital|site|ward|unit|provider|item|type|source)?id")
_CELL_MARKER = re.compile(r"(^|[^a-z])cd[348]\d?$", re.I)  # CD4 is a count, and no "code 4".


def folded(name: object) -> str:
    return " ".join(str(name).casefold().split())


def names_of(table: pd.DataFrame) -> list[str]:
    """Iterating over pandas's own index of names takes ten times as long."""
    names: list[str] = np.asarray(table.columns).tolist()
    return names


def find(table: pd.DataFrame, name: str) -> str | None:
    """The table's own spelling of a column's name, if it has that column."""
    if name in table.columns:
        return name
    wanted = plain(name)
    found = [column for column in names_of(table) if plain(column) == wanted]
    if len(found) > 1:
        raise InputError(f"Column {name!r} could be any of {found}. Rename all but one.")
    return found[0] if found else None


def select(table: pd.DataFrame, names: Iterable[str], source: str) -> pd.DataFrame:
    """The named columns under those names, or one error that lists all that are missing."""
    places = {name: at for at, name in enumerate(names_of(table))}
    own = {name: name if name in places else find(table, name) for name in names}
    absent = [name for name, column in own.items() if column is None]
    problems = [f"{source} has no column {name!r}.{_hint(table, name)}" for name in absent[:10]]
    if absent[10:]:
        problems.append(f"{source} lacks {len(absent) - 10} more columns.")
    raise_problems(problems)
    if list(own) == list(places):
        return table
    chosen = table.take([places[name] for name in own.values() if name is not None], axis=1)
    return chosen if own.keys() <= places.keys() else chosen.set_axis(list(own), axis="columns")


def column(table: pd.DataFrame, name: str, source: str) -> pd.Series:
    return (table if name in table.columns else select(table, [name], source))[name]


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that equal a pattern or match it as a glob."""
    wanted = [plain(pattern) for pattern in patterns]
    return [
        name
        for name in names
        if any(plain(name) == pattern or fnmatchcase(plain(name), pattern) for pattern in wanted)
    ]


def second_header(table: pd.DataFrame) -> list[str]:
    """The first row's words, if it has no number, and has words where later rows have numbers."""
    opening = table.iloc[:ROWS_COMPARED]
    if len(opening) < 3 or any(np.isfinite(cells.numbers(c[:1])[0]) for _, c in opening.items()):
        return []
    found, numeric = list[str](), 0
    for _, own in opening.items():
        values = cells.numbers(own)
        if np.isfinite(values).sum() > 4 * sum(cells.unread(own[1:], values[1:]).values()):
            first = cells.unread(own[:1], values[:1])
            found += first.keys() - cells.unread(own[1:], values[1:]).keys()
            numeric += 1
    return found if len(found) >= min(2, numeric) else []


def distinct_names(names: Sequence[str]) -> list[str]:
    """Number the columns that share a name, so that only asking for that name is an error."""
    if len(set(names)) == len(names):
        return list(names)
    times, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if times[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def words(name: str) -> list[str]:
    """A name's words in lower case: "StayID_2" gives stay and id."""
    return re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).casefold())


def names_a_record(name: str) -> bool:
    """Whether a column's name says that it identifies patients or their stays."""
    return bool(_RECORD_ID.search(" ".join(words(name))))


def is_key(name: str) -> bool:
    """Whether a column's name says that it identifies something."""
    return names_a_record(name) or words(name)[-1:] == ["id"]


def looks_like_id(name: str) -> bool:
    """Whether a column's name hints at an identifier, as "index" may."""
    return names_a_record(name) or bool(_ID_WORDS.intersection(words(name)))


def looks_like_codes(name: str) -> bool:
    """Whether a column's name says that it holds codes, as dx_2, ICD9 and ward_code do."""
    own = words(name) or [""]
    if _CELL_MARKER.search(name) and not _CODE_SYSTEMS.intersection(own):
        return False
    return bool(_CODE_ENDING.fullmatch(own[-1])) or (
        bool(_CODE_SYSTEMS.intersection(own)) and set(own) <= _CODE_SYSTEMS | _CODE_QUALIFIERS
    )


@lru_cache(maxsize=2**14)
def plain(name: object) -> str:
    """As `folded`, and whatever the Unicode form: macOS keeps accents apart from their letters."""
    return folded(unicodedata.normalize("NFKC", str(name)))


def _hint(table: pd.DataFrame, name: str) -> str:
    names = [str(column) for column in table.columns]
    if folded(f"{name} (2)") in map(folded, names):
        return f" It has more than one column named {name!r}: rename all but one."
    if close := difflib.get_close_matches(name, names, n=1):
        return f" Did you mean {close[0]!r}?"
    return f" Its columns are {', '.join(names[:8])}{', ...' if names[8:] else '.'}"
