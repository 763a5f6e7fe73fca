"""What a user says of a column, and the messages that ask them to."""

import re
from collections.abc import Mapping
from typing import Literal

from protocols.frozen import Frozen

Type = Literal["number", "category"]

MAX_WORDS = 0.05  # the share of a number column that may be words such as "pending"
AMBIGUOUS = re.compile(r"[-+]?\d{1,3},\d{3}")


class ColumnSetting(Frozen):
    """What the user says of one column. Anything left out is taken from the pool."""

    type: Type | None = None
    missing: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    categories: tuple[str, ...] | None = None
    gap: bool | None = None

    @property
    def stated_type(self) -> Type | None:
        return self.type or ("category" if self.categories else "number" if self.range else None)


def unread_problem(name: str, unread: Mapping[str, int]) -> str:
    """Why a number column cannot be read, and what to do."""
    worst = max(unread, key=lambda spelling: unread[spelling])
    if AMBIGUOUS.fullmatch(worst):
        return (
            f"column {name!r} holds {worst!r}, whose comma could mark decimals or thousands. "
            'Say which mark is the decimal one with --decimal "," or --decimal "."'
        )
    return (
        f"column {name!r} should hold numbers, but {sum(unread.values()):,} of its cells hold text "
        f"such as {worst!r}. Correct them, list them with --missing, or use --category {name!r}."
    )


def sentinel_problem(name: str, value: float) -> str:
    return (
        f"column {name!r} holds {value:g}, apart from its other values. If that means unknown, "
        f"use --missing '{name}={value:g}'."
    )
