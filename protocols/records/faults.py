"""What a study could not read in some records.

A study's view of the records never fails. It leaves such a cell blank, and reports a `Fault`.
Whoever holds all the records then stops. A hospital weighs the faults under noise instead, because
its refusal would tell the study's author something.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from protocols.arrays import Bools, Ints
from protocols.errors import InputError, raise_problems

MAX_NAMED = 20


@dataclass(frozen=True)
class Fault:
    """A message, and the records that bear it out.

    Attributes:
        rows: Which records have the fault. Each is judged by its own patient's rows alone.
        against: For a fault of the file as a whole, such as having no labels, the records that
            speak against it.
        stops: Whether it stops someone who holds all the records. Unlike `rows` and `against`,
            this and the text may depend on them all.
    """

    text: str
    rows: Bools
    against: Bools | None = None
    stops: bool = True

    def __getitem__(self, rows: Ints) -> "Fault":
        """Return the fault of some of the records."""
        against = None if self.against is None else self.against[rows]
        return replace(self, rows=self.rows[rows], against=against)


class Ambiguous(Fault):
    """Cells that can be read in two ways, between which an option chooses."""


@dataclass
class CheckResult:
    """Faults, which would be misread, and doubts, which are for a person to judge.

    `errors` are what the headers or the ids show. They stop anyone, a hospital too.
    """

    found: list[Fault] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def faults(self) -> list[str]:
        """The messages that stop someone who holds all the records."""
        return [fault.text for fault in self.found if fault.stops] + self.errors

    def extend(self, other: "CheckResult") -> None:
        self.found += other.found
        self.doubts += other.doubts


def report(faults: list[Fault] | None, text: str, rows: Bools, kind: type[Fault] = Fault) -> None:
    """Add a fault to `faults` if any of the `rows` has it. With no list, raise it."""
    if not rows.any():
        return
    if faults is None:
        raise InputError(text)
    faults.append(kind(text, rows))


def raise_faults(faults: Iterable[Fault]) -> None:
    """Stop at any fault, as a simulation and a prediction do."""
    texts = dict.fromkeys(fault.text for fault in faults if fault.stops)
    raise_problems(list(texts)[:MAX_NAMED])
