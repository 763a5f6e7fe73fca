"""The kinds of outcome, as hospitals know them. Only a kind's name ever travels, never its code."""

from functools import cache
from importlib.metadata import entry_points

from protocols.catalogue import Catalogue
from protocols.errors import InputError
from protocols.outcomes.kind import OutcomeKind as OutcomeKind
from protocols.outcomes.kind import Targets as Targets
from protocols.records.outcome import Outcome

BUILT_IN_KINDS = Catalogue[type[OutcomeKind]](
    {
        "classes": "protocols.outcomes.classes:Classes",
        "survival": "protocols.outcomes.survival:Survival",
        "number": "protocols.outcomes.number:Number",
    }
)
ENTRY_POINT_GROUP = "fedpate.outcomes"

_registered: dict[str, type[OutcomeKind]] = {}


def outcome_kind(outcome: Outcome) -> OutcomeKind:
    """Return the object that reads an outcome's columns, and gives each row's loss and counts."""
    kind = BUILT_IN_KINDS.get(outcome.task) or plugin_kinds().get(outcome.task)
    if kind is None:
        raise InputError(
            f"There is no outcome named {outcome.task!r}. Install the package that provides it, or "
            "register it with `fedpate.register_outcome`."
        )
    return kind.of(outcome)


def register_kind(kind: type[OutcomeKind]) -> None:
    """Make a kind known in this process. A package does so with a `fedpate.outcomes` entry point."""
    _registered[kind.name] = kind


def plugin_kinds() -> dict[str, type[OutcomeKind]]:
    """Return the kinds that packages provide or that this process registered, by name."""
    return _installed() | _registered


@cache
def _installed() -> dict[str, type[OutcomeKind]]:
    return {entry.name: entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)}
