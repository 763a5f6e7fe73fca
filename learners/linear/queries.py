"""Each record's products with a round's queries, on the CPU or a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from protocols.arrays import Floats, Matrix, namespace, unbuffered

QUERIES_IN_A_BLOCK = 128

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
        self._diagonal, self._queries = upload(matrix) if diagonal else None, matrix.shape[1]
        self._blocks = []
        for start in () if diagonal else range(0, self._queries, QUERIES_IN_A_BLOCK):
            block = matrix[:, (queries := slice(start, start + QUERIES_IN_A_BLOCK))]
            first = int(block.any(axis=1).argmax())  # Triangular queries skip the rest.
            self._blocks.append((queries, first, upload(np.ascontiguousarray(block[first:].T))))

    def __call__(self, design: Matrix) -> Matrix:
        if self._diagonal is not None:
            with unbuffered():
                design *= self._diagonal[1]
                design += self._diagonal[0]
            return design
        xp = namespace(design)
        products = xp.empty((self._queries, len(design)), dtype=design.dtype, device=design.device)
        for queries, first, block in self._blocks:
            xp.matmul(block, design.T[first:], out=products[queries])
        return products.T
