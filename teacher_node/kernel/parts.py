"""What a handler gives the kernel: each row's, patient's or teacher's part of a sum, unclipped.

A row is a place in the cohort. A part must follow from its own patient's records and from public
arrays, to the last bit. The kernel sees to the rest: who is counted, how often, and how heavily.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from protocols.arrays import Floats, Ints, Matrix

Block = tuple[Matrix] | tuple[Matrix, Matrix]
"""Some entries of several vectors, in float64: the entries, or the factors of an outer product."""


class Products(NamedTuple):
    """Each row adds an outer product, which may fill just the first columns of the step's shape.

    `factors` returns the two float64 matrices for some rows. Several threads call it, and the
    matrices are overwritten.
    """

    factors: Callable[[Ints], tuple[Matrix, Matrix]]


class Table(NamedTuple):
    """Each row adds values from −1 to 1 to some cells of the step's flattened shape.

    `entries` returns three arrays that broadcast together: an index into the rows that it was
    given, a cell and a value.
    """

    entries: Callable[[Ints], tuple[Ints, Ints, Floats]]


class Vectors(NamedTuple):
    """Each patient adds a vector, in batches that the handler must choose, as a network's does.

    A batch is one row of each of its patients, with −1 for padding, and their vectors' blocks.
    """

    batches: Iterable[tuple[Ints, Sequence[Block]]]


class Ballots(NamedTuple):
    """Each teacher gives each question one answer, which counts `weight` times.

    A poll is some teachers' numbers, and their (teachers, queries, heads) answers.
    """

    polls: Iterable[tuple[Ints, Ints]]
    weight: int


class PrivateTeachers(NamedTuple):
    """The weights of DP-SGD teachers. They stay in the ledger, and nothing is sent."""

    weights: bytes


Parts = Products | Table | Vectors | Ballots | PrivateTeachers
