"""The graph that joins each record to those most like it."""

import numpy as np
from scipy import sparse

from protocols.arrays import Floats, Ints
from protocols.batches import batches

NEIGHBOURS = 7
ROWS_AT_ONCE = 512


def unit_rows(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def nearest_neighbours(features: Floats, count: int) -> Ints:
    """Return (rows, count): the other rows at the smallest angles to each, in no order."""
    units, count, found = unit_rows(features), min(count, len(features) - 1), []
    for rows in batches(len(units), ROWS_AT_ONCE):
        cosines = units[rows] @ units.T
        cosines[np.arange(len(rows)), rows] = -np.inf
        found.append(np.argpartition(cosines, -count, axis=1)[:, -count:].copy())
    return np.concatenate(found)


def nearest_among(points: Floats, among: Floats) -> Ints:
    """Return the row of `among` that has the largest product with each of the `points`."""
    parts = batches(len(points), ROWS_AT_ONCE)
    return np.concatenate([(points[part] @ among.T).argmax(axis=1) for part in parts])


class NeighbourGraph:
    """Each row is joined to its nearest, with each feature weighted by its variance."""

    def __init__(self, features: Floats) -> None:
        nearest = nearest_neighbours(features * features.var(axis=0), NEIGHBOURS)
        rows, each = nearest.shape
        ends = np.arange(rows).repeat(each), nearest.ravel()
        edges = sparse.csr_array((np.ones(nearest.size, np.float32), ends), (rows, rows))
        edges = edges + edges.T
        self._walk = sparse.diags_array(1 / edges.sum(axis=1)) @ edges

    def smoothed(self, values: Floats, onward: float, steps: int) -> Floats:
        """Return each row's mean of (rows, k) `values`, over the ends of random walks from it.

        A walk takes each of up to `steps` steps with the chance `onward`.
        """
        result = values
        for _ in range(steps):
            result = onward * (self._walk @ result) + (1 - onward) * values
        return result
