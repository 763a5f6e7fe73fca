"""Labelled rows, checked against a model. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from learners.architecture import Architecture
from protocols.arrays import Floats, Ints, Rows
from protocols.errors import InputError, raise_problems

Augment = Callable[[Floats, np.random.Generator], Floats]


@dataclass(frozen=True, kw_only=True)
class Examples:
    """What models learn from. Every array has one entry a row.

    `targets` holds class indices, or a matrix: each class's probability, or each finding's 0 to 1.
    For another loss than the cross-entropy, give `residuals` instead. From some rows' numbers and
    (rows, outputs) logits, it returns each one's derivative of the log likelihood at those logits.
    Without `patient` each row is a patient, and without `teacher` all rows are teacher 0's.
    `augment` alters a batch of inputs, each row on its own, with the generator that it is given.
    `offsets` are (rows, outputs) logits, to which a differentiable model learns to add its own.
    """

    inputs: Rows
    targets: Ints | Floats | None = None
    residuals: Callable[[Ints, Floats], Floats] | None = None
    row_weights: Floats | None = None
    patient: Ints | None = None
    teacher: Ints | None = None
    augment: Augment | None = None
    offsets: Floats | None = None

    def __post_init__(self) -> None:
        raise_problems(
            [
                f"There are {len(self.inputs)} rows of inputs but {len(values)} of {name}."
                for name in ("targets", "row_weights", "patient", "teacher", "offsets")
                if (values := getattr(self, name)) is not None and len(values) != len(self.inputs)
            ]
        )
        if not (np.isfinite(self.weights) & (self.weights >= 0)).all():
            raise InputError("Row weights must be finite and not negative.")

    @property
    def weights(self) -> Floats:
        if self.row_weights is None:
            return np.ones(len(self.inputs), np.float32)
        return np.array(self.row_weights, np.float32)

    def target_matrix(self, architecture: Architecture) -> Floats:
        """The targets as a (rows, outputs) matrix of probabilities. Class indices become one-hot."""
        check_inputs(architecture, self.inputs)
        return architecture.link.target_matrix(np.asarray(self.targets))

    def shards(self, teachers: int) -> list[Ints]:
        """The row indices of each of `teachers` teachers. No patient may be in two shards."""
        teacher = np.zeros(len(self.inputs), int) if self.teacher is None else self.teacher
        if not ((teacher >= 0) & (teacher < teachers)).all():
            raise InputError(f"Teacher indices must run from 0 to {teachers - 1}.")
        if self.patient is not None:
            _, first, patient = np.unique(self.patient, return_index=True, return_inverse=True)
            if (teacher != teacher[first][patient]).any():
                raise InputError("A patient has rows at two teachers. Deal shards by patient.")
        order = np.argsort(teacher, kind="stable")
        return list(np.split(order, np.searchsorted(teacher[order], np.arange(1, teachers))))


def made_up(architecture: Architecture, rows_each: int, *, shift: int = 0) -> Examples:
    """Return rows of up to three classes, which show in their inputs. The first has twice as many.

    With a `shift`, the same rows have other labels.
    """
    classes, generator = min(3, architecture.link.heads + 1), np.random.default_rng(0)
    kinds = np.arange(rows_each * (classes + 1)) % (classes + 1) % classes
    patterns = generator.random((classes, *architecture.input_shape), np.float32)
    noise = generator.random((len(kinds), *architecture.input_shape), np.float32)
    targets = (kinds[:, None] + shift) % classes == np.arange(architecture.outputs)
    return Examples(inputs=(patterns[kinds] + noise) / 2, targets=targets.astype(np.float32))


def check_inputs(architecture: Architecture, inputs: Rows) -> None:
    if tuple(inputs.shape[1:]) != architecture.input_shape:
        raise InputError(
            f"This {architecture.name} model reads rows of shape {architecture.input_shape}, "
            f"not {tuple(inputs.shape[1:])}. Encode the records as they were for training."
        )
