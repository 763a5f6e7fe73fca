"""The array types that cross package boundaries, and what works on any of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import numpy as np
from array_api_compat import array_namespace, to_device
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Matrix: TypeAlias = Any
"""A NumPy array or a torch tensor, for arithmetic that is written in the array API."""


class Rows(Protocol):
    """Model inputs, one entry a record: an array in memory, or images read as they are needed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Ints, /) -> Floats: ...


def namespace(values: Matrix) -> Any:
    """Return the array API's functions for a matrix. NumPy has them without a wrapper."""
    return np if isinstance(values, np.ndarray) else array_namespace(values)


def beside(values: NDArray[Any], matrix: Matrix) -> Matrix:
    """Return the values where `matrix` is. A copy to a GPU does not wait for its work."""
    if isinstance(matrix, np.ndarray):
        return values
    return namespace(matrix).asarray(values).to(matrix.device, non_blocking=True)


def on_host(values: Matrix) -> Floats:
    return np.asarray(to_device(values, "cpu"))


@contextmanager
def unbuffered() -> Iterator[None]:
    """Stop NumPy copying a broadcast column into buffers, which takes longer than the arithmetic."""
    with np.errstate():  # It restores the size.
        np.setbufsize(256)
        yield
