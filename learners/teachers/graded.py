"""Sums of per-patient vectors, each clipped to one norm, in exact integer arithmetic.

Every product and sum here is of whole numbers below 2^53, so its result is the same in any order.
No patient's vote can therefore depend on another patient, not even through rounding. The matrices
may be NumPy's or torch's, on any device, and give the same sums.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from scipy import sparse

from protocols.arrays import Floats, Ints, Matrix, namespace, on_host
from protocols.study.steps import CLIP
from protocols.threads import threaded_map

LEFT_STEPS = 2**10
RIGHT_STEPS = CLIP // LEFT_STEPS
LARGEST_FACTOR = 64
VALUES_AT_ONCE = 2**20
BATCHES_AT_ONCE = 64
INSIDE = 1 - 1e-9  # keeps the rounding of a square root from lengthening a vector

Factors = Callable[[Ints], tuple[Matrix, Matrix]]
"""Returns two float64 matrices for some rows. A row's vector is the outer product of its two."""


def clipped_sum(
    factors: Factors, rows: Ints, patient: Ints, shape: tuple[int, int], *, norm: int = 2
) -> Ints:
    """Return the sum over patients of their rows' outer products, in units of 1 / `CLIP`.

    Each patient's total is scaled down to an L`norm` norm of 1 if it is longer.

    Args:
        factors: Gives (rows, shape[0]) and (rows, shape[1]) matrices, which are overwritten.
            Several threads call it.
        rows: The rows to sum over.
        patient: The patient of each of `rows`, numbered from 0.
    """

    def part(batch: tuple[Ints, Ints | None]) -> Ints:
        own, owners = batch
        with np.errstate(all="ignore"):
            left, right = factors(own)
            left, right = _whole(left, LEFT_STEPS), _whole(right, RIGHT_STEPS)
        if (left.shape[1], right.shape[1]) != shape:
            raise ValueError("A vote does not have the shape that is charged for.")
        # The norm of an outer product is the product of the norms. A row with a NaN is left out.
        norms = _norms(left, norm) * _norms(right, norm)
        broken = np.flatnonzero(np.isnan(norms))
        left[broken], right[broken], norms[broken] = 0, 0, 0
        if owners is not None:
            return _clipped_patients(on_host(left), on_host(right), owners, norm).reshape(shape)
        xp = namespace(left)
        left *= xp.asarray(_shrinkage(norms)[:, None], device=left.device)
        return on_host(xp.trunc(left).T @ right).astype(np.int64)

    total, parts = np.zeros(shape, np.int64), _whole_patients(rows, patient, shape)
    while some := list(islice(parts, BATCHES_AT_ONCE)):
        total += np.sum(threaded_map(part, some), axis=0)
    return total


def clipped_table(patient: Ints, cell: Ints, value: Floats, size: int, *, norm: int = 2) -> Ints:
    """Return a flat table of `size` cells, in units of 1 / `CLIP`.

    The three arrays broadcast together, and each entry adds its `value` to a patient's `cell`. A
    patient's own table is scaled down to an L`norm` norm of 1 if it is longer.
    """
    whole = np.rint(np.nan_to_num(value).clip(-1, 1) * CLIP)
    patient, cell, whole = (each.ravel() for each in np.broadcast_arrays(patient, cell, whole))
    own = sparse.csr_array((whole, (patient, cell)), (patient.max(initial=0) + 1, size))
    owner = np.repeat(np.arange(own.shape[0]), np.diff(own.indptr))
    # bincount adds one patient's cells one after another, in the order of the cells.
    norms = np.bincount(owner, np.abs(own.data) ** norm, own.shape[0]).astype(float)
    scaled = np.trunc(own.data * _shrinkage(norms if norm == 1 else np.sqrt(norms))[owner])
    return np.bincount(own.indices, scaled, size).astype(np.int64)


def _whole_patients(
    rows: Ints, patient: Ints, shape: tuple[int, int]
) -> Iterator[tuple[Ints, Ints | None]]:
    """Yield batches of rows, with their patients numbered from 0, or None if each has one row."""
    alone = np.bincount(patient)[patient] == 1
    single, height = rows[alone], max(256, VALUES_AT_ONCE // sum(shape))
    for first in range(0, len(single), height):
        yield single[first : first + height], None
    if alone.all():
        return
    order = np.argsort(patient[~alone], kind="stable")
    rows, patient = rows[~alone][order], np.unique(patient[~alone][order], return_inverse=True)[1]
    starts = np.unique(np.searchsorted(patient, patient[:: max(16, height // shape[0])]))
    for own, owners in zip(np.split(rows, starts), np.split(patient, starts), strict=True):
        if len(own):
            yield own, owners - owners[0]


def _clipped_patients(left: Floats, right: Floats, patient: Ints, norm: int) -> Ints:
    (rows, heads), patients = left.shape, int(patient[-1]) + 1
    places = (patient[:, None] * heads + np.arange(heads)).ravel()
    gather = sparse.csc_array(
        (left.ravel(), places, np.arange(rows + 1) * heads), (patients * heads, rows)
    )
    votes = (gather @ right).reshape(patients, -1).clip(-8 * CLIP, 8 * CLIP)
    votes *= _shrinkage(_norms(votes.astype(np.int64), norm))[:, None]
    return np.asarray(np.trunc(votes, out=votes).sum(axis=0), np.int64)


def _whole(values: Matrix, steps: int) -> Matrix:
    """Always clipping keeps one patient's extreme value from slowing a whole batch."""
    values *= steps
    xp, limit = namespace(values), LARGEST_FACTOR * steps
    return xp.round(xp.clip(values, -limit, limit, out=values), out=values)


def _norms(whole: Matrix, norm: int) -> Floats:
    """Roots are taken on the host, where they are rounded correctly whatever a row's place."""
    xp = namespace(whole)
    if norm == 1:
        return on_host(xp.sum(xp.abs(whole), axis=1)).astype(float)
    return np.sqrt(on_host(xp.einsum("ij,ij->i", whole, whole)))


def _shrinkage(norms: Floats) -> Floats:
    return np.where(norms < CLIP, 1, INSIDE * CLIP / np.maximum(norms, 1))
