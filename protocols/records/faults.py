"""What a study could not read in some records.

A study's view of the records never fails. It leaves such a cell blank, and reports a `Fault`.
Whoever holds all the records then stops. A hospital weighs the faults under noise instead, because
its refusal would tell the study's author something.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from protocols.arrays import Bools
from protocols.errors import raise_problems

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


def raise_faults(faults: Iterable[Fault]) -> None:
    """Stop at any fault, as a simulation and a prediction do."""
    texts = dict.fromkeys(fault.text for fault in faults if fault.stops)
    raise_problems(list(texts)[:MAX_NAMED])
