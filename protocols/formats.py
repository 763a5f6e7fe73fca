"""The version of stored files, and the migrations that bring older ones up to it.

Studies, students, privacy records and ledgers share one format number. A setting or a field may be
added within a format if its default keeps the earlier behaviour. Any other change takes a new
format, with a migration from the one before for each kind of file that it touches.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from protocols.errors import InputError
from protocols.frozen import Frozen

FORMAT = 2

Document = dict[str, Any]
Kind = Literal["settings", "student", "privacy record"]


def _unset_sign_vote_sizes(study: Document) -> None:
    """Format 1's default method, plain logistic teachers with rank votes, gives way to today's."""
    method, data = study.get("method"), study.get("data")
    if not isinstance(method, dict):
        return
    teachers = method.get("teachers", "plain"), method.get("teacher_model", "logistic")
    if teachers == ("plain", "logistic") and method.get("votes") == "rank":
        for name in ("votes", "rounds", "queries_per_round", "patients_per_teacher"):
            method.pop(name, None)
        if isinstance(data, dict):
            data.pop("most_rows", None)


# For each kind, the function that edits a document of format n into one of format n + 1.
# Where there is none, the content did not change.
MIGRATIONS: dict[Kind, dict[int, Callable[[Document], None]]] = {
    "settings": {1: _unset_sign_vote_sizes},
    "student": {},
    "privacy record": {},
}


def format_of(document: Mapping[str, Any], source: object) -> int:
    """The document's format, if this release can read it. One that states none is current."""
    version = document.get("format", FORMAT)
    if type(version) is not int or version < 1:
        raise InputError(
            f"{source} has format {version!r}, but a format is a whole number from 1, written "
            f"without quotes. Put back the number that fedpate wrote; this release writes {FORMAT}."
        )
    if version > FORMAT:
        raise InputError(
            f"{source} has format {version}. Upgrade fedpate to open it: this release reads "
            f"formats up to {FORMAT}."
        )
    return version


def migrated(kind: Kind, document: Mapping[str, Any], source: object) -> Document:
    """A copy of a parsed file in the current format. `source` names the file in errors.

    Example:
        >>> migrated("settings", {"format": 1, "method": {"votes": "rank", "rounds": 5}}, "a.toml")
        {'format': 2, 'method': {}}
    """
    current = deepcopy(dict(document))
    for version in range(format_of(document, source), FORMAT):
        if migration := MIGRATIONS[kind].get(version):
            migration(current)
    return current | {"format": FORMAT}


class Stored(Frozen):
    """The content of a file of one `kind`. Validating an older format migrates it."""

    kind: ClassVar[Kind]
    format: int = FORMAT

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: object) -> object:
        if isinstance(document, dict) and "format" in document:
            return migrated(cls.kind, document, f"This {cls.kind}")
        return document
