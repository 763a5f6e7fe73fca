"""The interface between an `Encoder` and a record's events, image, array, or codes and words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from learners.specs import ModelSpec, Shapes, Weights
from protocols.arrays import Floats, Ints, Rows
from protocols.records.encode.study import Encoding
from protocols.records.faults import CheckResult
from protocols.records.records import Records

if TYPE_CHECKING:
    from learners.examples import Augment

#: Made-up records share this many images or arrays, so that any number of them fit in memory.
DISTINCT_MADE_UP = 64
#: The most events, or distinct values of arrays, that they have together.
MAX_MADE_UP_VALUES = 1 << 24

Static = Callable[[], Floats]
"""Returns the features of the table's own columns, for a network that reads them too."""


class Scrutiny(NamedTuple):
    """How closely records are checked. `Encoder.check` says what each means."""

    files: bool
    every_image: bool
    doubts: bool


class Modality(ABC):
    """One part of an encoding, with the arrays that were learnt for it."""

    learnt_names: ClassVar[tuple[str, ...]] = ()
    """The arrays that rounds learn for it, if any."""

    def __init__(self, encoding: Encoding, learnt: Weights, device: str) -> None:
        self.encoding, self.learnt, self.device = encoding, learnt, device

    @abstractmethod
    def check(self, records: Records, scrutiny: Scrutiny) -> CheckResult:
        """Compare the records with what the pool showed."""

    @abstractmethod
    def contents(self, records: Records, rows: Ints) -> Iterable[bytes]:
        """Return all that any model can read of it, for each of some rows."""

    @abstractmethod
    def made_up(self, records: Records, generator: np.random.Generator) -> Records:
        """Return the records with made-up values of it, from the encoding alone."""

    def load(self, records: Records) -> None:  # noqa: B027
        """Do now whatever is done once for some records, so that no reply waits for it."""

    # What is learnt

    def learn(self, pool: Records, seed: int) -> Weights:
        """Return what is learnt on the pool, before any round."""
        return {}

    def learnt_shapes(self) -> Shapes:
        """Return the shapes that its learnt arrays must have. Raises ValueError on a misfit."""
        return {}

    def learnt_features(self, records: Records, *, lenient: bool = False) -> Floats:
        """Return (records, features): what the learnt arrays make of each record."""
        raise NotImplementedError

    # What a model reads that is not `flat`. Tokens reach every model as columns.

    def network_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        """Return the shape of one row of `network_inputs`."""
        raise NotImplementedError

    def network_inputs(
        self, records: Records, spec: ModelSpec, static: Static, *, lenient: bool
    ) -> Rows:
        raise NotImplementedError

    def augmentation(self, spec: ModelSpec) -> "Augment | None":
        return None
