"""What is predicted, as a study and a student store it. `protocols.outcomes` acts on it."""

from pydantic import Field

from protocols.frozen import Frozen
from protocols.limits import MAX_CLASSES

CLASSES = "classes"


class Outcome(Frozen):
    """A label's classes. Of two, the second is the positive one.

    With `rest`, every value but the positive one is in the first class. With a `separator`, a cell
    lists any number of the classes, which are then called findings.

    A model gives one score for each head: the positive class of two, or else every class.

    A time to an event has two classes, the censored and the event, and a number has one, its name.
    With `competing` events, the two are the event and those, and each is a head. `censored` lists
    the values that mean no event, if the study names them.

    `columns` lists any further columns that hold the outcome, and `parameters` the public numbers
    that the kind of outcome, which `task` names, has fixed.
    """

    classes: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    rest: bool = False
    separator: str | None = None
    censored: tuple[str, ...] = ()
    competing: bool = False
    task: str = CLASSES
    columns: tuple[str, ...] = ()
    parameters: dict[str, tuple[float, ...]] = Field(default_factory=dict)

    @property
    def heads(self) -> tuple[str, ...]:
        return self.classes if self.separate_outputs or self.classes[2:] else self.classes[1:]

    @property
    def separate_outputs(self) -> bool:
        """Whether a model's outputs, one for each class, stand alone rather than share a softmax."""
        return bool(self.separator) or self.competing or len(self.classes) == 1

    @property
    def binary(self) -> bool:
        """Whether the label is one of two classes, and is all of the outcome."""
        return self.task == CLASSES and len(self.heads) == len(self.classes) - 1
