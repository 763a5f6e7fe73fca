"""A step's exact sum, with each patient's part rounded to integers and bounded as it is charged.

Every product and sum here is of whole numbers below 2^53, so its result is the same in any order.
No patient's part can therefore depend on another patient, not even through rounding. The matrices
may be NumPy's or torch's, on any device, and give the same sums. A sum is in units of 1 / `CLIP`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy import sparse

from protocols.arrays import Bools, Floats, Ints, Matrix, beside, namespace, on_host
from protocols.batches import LEAST_ROWS_AT_ONCE
from protocols.study.steps import CLIP, ClippedStep, Step
from protocols.threads import one_blas_thread, threaded_map
from teacher_node.kernel.parts import (
    Ballots,
    Block,
    Parts,
    PrivateTeachers,
    Products,
    Table,
    Vectors,
)

if TYPE_CHECKING:
    from protocols.study.methods.ensemble import Votes

LEFT_STEPS = 2**10
RIGHT_STEPS = CLIP // LEFT_STEPS
LARGEST_FACTOR, LARGEST_ENTRY = 64, 8
LARGEST_EXACT = 2.0**52  # Up to twice this, a sum of squares is exact.
INSIDE = 1 - 1e-9  # keeps the rounding of a norm from lengthening a vector
VALUES_AT_ONCE, TABLE_ROWS_AT_ONCE, BATCHES_AT_ONCE = 2**20, 2**13, 64
WRONG_SHAPE = "A part does not have the shape that is charged for."


def exact_sum(step: Step, parts: Parts, rows: Ints, patient: Ints) -> Ints:
    """Return the sum, in the step's shape. No patient moves it by more than the step is charged.

    Args:
        rows: The rows that the step reads. No other row's part counts.
        patient: The patient of every row in the cohort, numbered from 0.
    """
    match step, parts:
        case ClippedStep(), Products():
            return _products(step, parts, rows, patient)
        case ClippedStep(), Table():
            return _table(step, parts, rows, patient)
        case ClippedStep(), Vectors():
            return _vectors(step, parts, rows, patient)
        case Step(kind="votes"), Ballots():
            return _ballots(cast("Votes", step), parts)
        case Step(kind="training"), PrivateTeachers():
            return np.zeros(step.shape, np.int64)
    raise TypeError(f"A step of kind {step.kind!r} is not charged for {type(parts).__name__}.")


def _products(step: ClippedStep, parts: Products, rows: Ints, patient: Ints) -> Ints:
    heads, width = step.shape

    def summed(own: Ints, owners: Ints | None) -> Ints:
        left, right = parts.factors(own)
        if left.shape != (len(own), heads) or len(right) != len(own) or right.shape[1] > width:
            raise ValueError(WRONG_SHAPE)
        block = _whole((left, right))
        if owners is not None:
            block = (_by_patient(on_host(left), on_host(right), owners),)
        total = on_host(_sum_of_clipped([block], step.norm, np.ones(len(block[0]), bool)))
        whole = total.astype(np.int64).reshape(heads, -1)
        return np.pad(whole, ((0, 0), (0, width - right.shape[1])))

    height = max(LEAST_ROWS_AT_ONCE, VALUES_AT_ONCE // (heads + width))
    batches = _whole_patients(rows, patient[rows], height, max(16, height // heads))
    return _sum_over(batches, summed, step.shape)


def _table(step: ClippedStep, parts: Table, rows: Ints, patient: Ints) -> Ints:
    size = math.prod(step.shape)

    def summed(own: Ints, owners: Ints | None) -> Ints:
        row, cell, value = parts.entries(own)
        whole = np.rint(np.nan_to_num(value).clip(-1, 1) * CLIP)
        owner = row if owners is None else owners[row]
        owner, cell, whole = (each.ravel() for each in np.broadcast_arrays(owner, cell, whole))
        table = sparse.csr_array((whole, (owner, cell)), (len(own), size))
        owner = np.repeat(np.arange(len(own)), np.diff(table.indptr))
        # bincount adds one patient's cells one after another, in the order of the cells.
        powers = np.bincount(owner, np.abs(table.data) ** step.norm, len(own)).astype(float)
        scaled = np.trunc(table.data * _shrinkage(powers, step.norm)[owner])
        return np.bincount(table.indices, scaled, size).astype(np.int64).reshape(step.shape)

    batches = _whole_patients(rows, patient[rows], TABLE_ROWS_AT_ONCE, TABLE_ROWS_AT_ONCE)
    return _sum_over(batches, summed, step.shape)


def _vectors(step: ClippedStep, parts: Vectors, rows: Ints, patient: Ints) -> Ints:
    """The sum stays on the vectors' device, and is read once."""
    total: Matrix = None
    waiting = np.zeros(len(patient) + 1, bool)
    waiting[patient[rows]] = True
    for own, blocks in parts.batches:
        if any(len(factor) != len(own) for block in blocks for factor in block):
            raise ValueError(WRONG_SHAPE)
        counted = _first_turns(np.where(own < 0, -1, patient[own]), waiting)
        summed = _sum_of_clipped([_whole(block) for block in blocks], step.norm, counted)
        summed = summed.reshape(step.shape)
        total = summed if total is None else total + summed
    return np.zeros(step.shape, np.int64) if total is None else on_host(total).astype(np.int64)


def _ballots(step: "Votes", parts: Ballots) -> Ints:
    counts, voted = np.zeros(step.shape, np.int64), set[int]()
    for teachers, answers in parts.polls:
        if answers.shape != (len(teachers), step.queries, step.heads):
            raise ValueError(WRONG_SHAPE)
        places = {teacher: at for at, teacher in enumerate(teachers.tolist())}
        fresh = answers[[at for teacher, at in places.items() if teacher not in voted]]
        voted.update(places)
        for answer in range(step.answers):
            counts[..., answer] += (fresh == answer).sum(axis=0)
    return min(max(int(parts.weight), 1), step.weight) * counts


def _first_turns(patients: Ints, waiting: Bools) -> Bools:
    """Mark each patient who is still `waiting`, once, and take them off that list."""
    first = np.zeros(len(patients), bool)
    first[np.unique(patients, return_index=True)[1]] = True
    first &= waiting[patients]
    waiting[patients] = False
    return first


def _whole_patients(
    rows: Ints, patient: Ints, single_rows: int, other_rows: int
) -> Iterator[tuple[Ints, Ints | None]]:
    """Yield batches of rows, with their patients numbered from 0, or None if each has one row."""
    alone = np.bincount(patient)[patient] == 1
    single = rows[alone]
    for first in range(0, len(single), single_rows):
        yield single[first : first + single_rows], None
    if alone.all():
        return
    order = np.argsort(patient[~alone], kind="stable")
    rows, patient = rows[~alone][order], np.unique(patient[~alone][order], return_inverse=True)[1]
    starts = np.unique(np.searchsorted(patient, patient[::other_rows]))
    for own, owners in zip(np.split(rows, starts), np.split(patient, starts), strict=True):
        if len(own):
            yield own, owners - owners[0]


def _sum_over(
    batches: Iterator[tuple[Ints, Ints | None]],
    summed: Callable[[Ints, Ints | None], Ints],
    shape: tuple[int, ...],
) -> Ints:
    def quietly(batch: tuple[Ints, Ints | None]) -> Ints:
        with np.errstate(all="ignore"):  # Each thread has its own state.
            return summed(*batch)

    total = np.zeros(shape, np.int64)
    while some := list(islice(batches, BATCHES_AT_ONCE)):
        # One batch is too small for BLAS's threads, which wait on each other on a busy machine.
        with one_blas_thread() if len(some) == 1 else nullcontext():
            total += np.sum(threaded_map(quietly, some), axis=0)
    return total


def _whole(block: Block) -> Block:
    """Round a block to whole numbers, in place, so that its entries are in units of 1 / `CLIP`."""

    def rounded(values: Matrix, steps: int, largest: int) -> Matrix:
        if values.dtype != (xp := namespace(values)).float64:
            raise ValueError("Only in float64 are a part's sums exact.")
        values *= steps
        return xp.round(xp.clip(values, -largest * steps, largest * steps, out=values), out=values)

    if len(block) == 1:
        return (rounded(block[0], CLIP, LARGEST_ENTRY),)
    left, right = block
    return rounded(left, LEFT_STEPS, LARGEST_FACTOR), rounded(right, RIGHT_STEPS, LARGEST_FACTOR)


def _by_patient(left: Floats, right: Floats, patient: Ints) -> Floats:
    """Return each patient's sum of their rows' outer products, flattened. NaN leaves a row out."""
    broken = np.isnan(left.sum(axis=1) + right.sum(axis=1))
    left[broken], right[broken] = 0, 0
    (rows, heads), patients = left.shape, int(patient[-1]) + 1
    places = (patient[:, None] * heads + np.arange(heads)).ravel()
    gather = sparse.csc_array(
        (left.ravel(), places, np.arange(rows + 1) * heads), (patients * heads, rows)
    )
    largest = LARGEST_ENTRY * CLIP
    return np.asarray((gather @ right).reshape(patients, -1).clip(-largest, largest))


def _sum_of_clipped(blocks: Sequence[Block], norm: int, counted: Bools) -> Matrix:
    """Return the flat sum of the `counted` vectors, each scaled down to an L`norm` norm of `CLIP`.

    The norm of an outer product is the product of the norms. Truncating a scaled factor towards 0
    cannot lengthen it. A vector whose norm is not known exactly, as with a NaN, is left out.
    """
    xp, kept = namespace(blocks[0][0]), beside(counted, blocks[0][0])
    powers: Matrix = 0
    for block in blocks:
        own = [_powers(factor, norm) for factor in block]
        for each in own:
            kept = kept & (each < LARGEST_EXACT)
        powers = powers + math.prod(own)
    left_out, sums = ~kept, []
    shrinkage = xp.where(kept, _shrinkage(powers, norm), 0)[:, None]
    for first, *second in blocks:
        for factor in (first, *second):
            factor[left_out] = 0
        first *= shrinkage
        xp.trunc(first, out=first)
        sums.append((first.T @ second[0] if second else xp.sum(first, axis=0)).reshape(-1))
    return xp.astype(xp.concat(sums), xp.int64)


def _powers(whole: Matrix, norm: int) -> Matrix:
    """Return each row's L`norm` norm, to the power of `norm`."""
    xp = namespace(whole)
    return xp.sum(xp.abs(whole), axis=1) if norm == 1 else xp.einsum("ij,ij->i", whole, whole)


def _shrinkage(powers: Matrix, norm: int) -> Matrix:
    """A root is rounded up to a whole number, which no library's last bit can change."""
    xp, norms = namespace(powers), powers
    if norm == 2:
        norms = xp.round(xp.sqrt(powers))
        norms += norms * norms < powers
    return xp.clip(INSIDE * CLIP * (1 / xp.clip(norms, 1, None)), None, 1)
