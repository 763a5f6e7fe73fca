"""The array types that cross package boundaries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Matrix: TypeAlias = Any
"""A NumPy array or a torch tensor, for arithmetic that is written in the array API."""

# glibc hands freed memory back to the system, and faults it in again for the next batch, until it
# has once seen a block this large freed. The block is never touched.
np.empty(31 << 20, np.uint8)


class Rows(Protocol):
    """Model inputs, one entry a record: an array in memory, or images read as they are needed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Ints, /) -> Floats: ...


@contextmanager
def unbuffered() -> Iterator[None]:
    """Stop NumPy copying a broadcast column into buffers, which takes longer than the arithmetic."""
    with np.errstate():  # It restores the size.
        np.setbufsize(256)
        yield
