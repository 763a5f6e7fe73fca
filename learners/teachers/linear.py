"""A hospital's logistic teachers, trained and polled as one tensor program.

Each starts from the student, and borrows the pool's curvature, which a few patients cannot
estimate. Weights have the intercept first. A teacher reads its own rows and public arrays only.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from learners.links import Link
from learners.teachers.polling import Poll
from protocols.arrays import Bools, Floats, Ints
from protocols.batches import batches

CPU_CHUNK_VALUES = 2**18
GPU_CHUNK_VALUES = 2**26
FITTING_STEPS = 20


class LinearTeachers:
    """`features` lie on the fixed-point grid, `truth` has a column a head, `teacher` one a row."""

    def __init__(
        self, features: Floats, truth: Bools, teacher: Ints, *, teachers: int, device: torch.device
    ) -> None:
        self._features = torch.as_tensor(features, device=device)
        self._truth = torch.as_tensor(truth, device=device)
        self._sizes = np.bincount(teacher, minlength=teachers)
        self._by_teacher = np.argsort(teacher, kind="stable")
        self._device = device
        self._room = CPU_CHUNK_VALUES if device.type == "cpu" else GPU_CHUNK_VALUES

    def logits(
        self,
        student: Floats,
        curvature: Floats,
        queries: Floats,
        *,
        usual_rows: int,
        link: Link,
    ) -> Iterator[Poll]:
        """Yield, in chunks, what each teacher with rows and a solution adds to the student's logits.

        A teacher minimises its own log loss plus half its squared distance from the student, in
        the coordinates that `curvature` gives. `student` has a row for each output. `usual_rows`
        is what a shard is declared to hold.
        """
        start, transformed = self._upload(student).T, self._multiplier(curvature)
        asked = transformed(_with_intercept(self._upload(queries)))
        truth = self._truth.float()
        if len(student) > truth.shape[1]:
            truth = torch.cat([1 - truth, truth], 1)
        most = max(1, 16 * self._room // (len(queries) * len(student)))
        for teachers, rows, present in self._stacks(usual_rows, most):
            own = _with_intercept(self._features[rows]) * present
            change, solved = _fit(transformed(own), own @ start, truth[rows], link)
            moves = (change.mT.flatten(0, 1) @ asked.T).view(len(rows), len(student), -1)
            solved &= present.any(1)[:, 0] & moves.flatten(1).sum(1).isfinite()
            found, votes = moves.mT.cpu().numpy(), solved.cpu().numpy()
            yield Poll(teachers[votes], found if votes.all() else found[votes])

    def _multiplier(self, curvature: Floats) -> Callable[[Tensor], Tensor]:
        """Return the product with `curvature`, for rows that start with the intercept's column.

        For whitened features it is diagonal below its first row, and needs no matrix product.
        """
        factor, (height, width) = self._upload(curvature), curvature.shape
        if height != width or np.any(curvature[1:] * (1 - np.eye(width)[1:])):
            return lambda rows: rows @ factor
        scales = functional.pad(factor.diagonal()[1:], (1, 0))
        return lambda rows: (rows * scales).addcmul_(rows[..., :1], factor[0])

    def _stacks(self, usual_rows: int, most: int) -> Iterator[tuple[Ints, Tensor, Tensor]]:
        """Yield teachers, their shards as a (teachers, length) stack, and which rows are not padding.

        A stack's shape and a teacher's place in it affect rounding, so both are public. A shard
        that is too long for its place leaves it empty, and is a stack of its own.
        """
        sizes, firsts = self._sizes, np.cumsum(self._sizes) - self._sizes
        length = math.ceil(usual_rows + 2 * math.sqrt(usual_rows))
        width = max(1, min(most, 4 * self._room // (length * self._features.shape[1])))
        fitting = np.where(sizes <= length, sizes, 0)
        parts = [(part, fitting[part], length) for part in batches(len(sizes), width)]
        parts += [(at, sizes[at], sizes[at[0]]) for at in np.argwhere(sizes > length)]
        for teachers, own_sizes, own_length in parts:
            present = np.arange(own_length) < own_sizes[:, None]
            if present.any():
                rows = self._by_teacher[(firsts[teachers, None] + np.arange(own_length)) * present]
                index = torch.as_tensor(rows, device=self._device)
                yield teachers, index, self._upload(present[..., None])

    def _upload(self, values: Floats | Bools) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def _with_intercept(features: Tensor) -> Tensor:
    return functional.pad(features, (1, 0), value=1.0)


def _fit(rows: Tensor, offsets: Tensor, truth: Tensor, link: Link) -> tuple[Tensor, Tensor]:
    """A fixed number of steps on a fixed bound of each teacher's Hessian (Böhning 1992).

    Padding rows are zero, so they add nothing. A singular matrix marks only its own teacher.
    """
    bound, dual = link.curvature_bound, rows.shape[1] < rows.shape[2]
    gram = (rows @ rows.mT if dual else rows.mT @ rows).double()
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    inverse, failed = torch.linalg.inv_ex(bound * gram + identity)
    solver = rows.mT @ inverse.float() if dual else inverse.float() @ rows.mT
    smoother = (gram @ inverse).float() if dual else None
    moves = pull = torch.zeros_like(offsets)
    for _ in range(FITTING_STEPS):
        pull = bound * moves - link.loss_gradient(offsets + moves, truth)
        moves = rows @ (solver @ pull) if smoother is None else smoother @ pull
    return solver @ pull, failed == 0
