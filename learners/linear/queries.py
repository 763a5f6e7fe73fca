"""Each record's products with a round's queries, on the CPU or a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from protocols.arrays import Floats, Matrix, unbuffered

Upload = Callable[[Floats], Matrix]


def uploader(device: str) -> Upload:
    """Return what moves a matrix to where graded votes are worked out.

    Only `cuda` leaves the CPU. Looking for a GPU means importing torch, which takes longer than the
    rounds of most studies.
    """
    if device != "cuda":
        return np.asarray
    import torch

    from learners.devices import choose_device

    return partial(torch.asarray, device=choose_device(device))


class QueryProducts:
    """The map from a design matrix, which it may overwrite, to its (rows, queries) products.

    Args:
        matrix: (weights, queries). If `diagonal`, it is just that square matrix's first row and
            the rest of its diagonal.
    """

    def __init__(self, matrix: Floats, upload: Upload, *, diagonal: bool) -> None:
        read = matrix.any(axis=1)
        self._read = slice(None) if diagonal or read.all() else np.flatnonzero(read)
        self._matrix, self._diagonal = upload(matrix[self._read]), diagonal

    def __call__(self, design: Matrix) -> Matrix:
        if not self._diagonal:
            return design[:, self._read] @ self._matrix
        with unbuffered():
            design *= self._matrix[1]
            design += self._matrix[0]
        return design
