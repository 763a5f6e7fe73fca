"""How a model's outputs combine: under one softmax, or each through its own sigmoid.

A *head* is one score that the model gives for a record. Each output is a head, except that two
classes have one between them. Logits lie along the last axis. Imports no torch.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from protocols.arrays import Floats, Ints
from protocols.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MIN_RISK = 1e-12
MIN_REST = 1e-15  # the least probability that the other classes keep, so that log odds are finite


@dataclass(frozen=True)
class Link(ABC):
    """The map from `outputs` logits to probabilities. The loss is the cross-entropy.

    Attributes:
        curvature_bound: The loss's Hessian in the logits is at most this times the identity.
    """

    outputs: int
    curvature_bound: ClassVar[float]

    @abstractmethod
    def probabilities(self, logits: Floats) -> Floats:
        """Return each output's probability. A row's bits do not depend on the other rows."""

    @abstractmethod
    def loss_gradient(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the loss's gradient at (models, rows, outputs) logits: probabilities less targets."""

    @abstractmethod
    def head_scores(self, logits: Floats) -> Floats:
        """Return each head's log odds."""

    @abstractmethod
    def class_probabilities(self, risks: Floats) -> Floats:
        """Return (rows, outputs) probabilities, from each head's risk."""

    @abstractmethod
    def answered(self, shares: Floats) -> Floats:
        """Return (rows, outputs) probabilities, from the (rows, questions, answers) shares of votes."""

    @property
    def heads(self) -> int:
        return self.outputs

    def head_logits(self, logits: Floats) -> Floats:
        """Return the logits that an outcome's loss reads, one for each head."""
        return logits

    def output_errors(self, errors: Floats) -> Floats:
        """Return a gradient at the outputs, from one at the `head_logits`."""
        return errors

    def output_moves(self, moves: Floats) -> Floats:
        """Return the smallest change in the logits that changes the `head_logits` by `moves`."""
        return moves

    def target_matrix(self, targets: Ints | Floats) -> Floats:
        """Return (rows, outputs) probabilities, or raise if `targets` do not stand for any."""
        if targets.shape[1:] != (self.outputs,):
            raise InputError(
                f"Targets need {self.outputs} columns, but have shape {targets.shape}."
            )
        if not ((targets >= 0) & (targets <= 1)).all():
            raise InputError("Targets must lie between 0 and 1. Clip noisy ones first.")
        return targets.astype(np.float32)

    @abstractmethod
    def questions(self, targets: Floats) -> list[Floats]:
        """Return the (rows, classes) probabilities of each question that one classifier answers."""

    @abstractmethod
    def joined(self, log_risks: list[Floats]) -> Floats:
        """Return (rows, outputs) logits, from the log probabilities for each of the `questions`."""


class Sigmoids(Link):
    """Separate outputs: findings, or the scores of an outcome without classes."""

    curvature_bound = 0.25

    def probabilities(self, logits: Floats) -> Floats:
        return np.asarray(special.expit(logits))

    def loss_gradient(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return logits.sigmoid().sub_(targets)

    def head_scores(self, logits: Floats) -> Floats:
        return logits

    def class_probabilities(self, risks: Floats) -> Floats:
        return risks

    def answered(self, shares: Floats) -> Floats:
        return shares[..., 1]

    def questions(self, targets: Floats) -> list[Floats]:
        return [np.column_stack([1 - each, each]) for each in targets.T]

    def joined(self, log_risks: list[Floats]) -> Floats:
        return np.hstack([np.diff(each) for each in log_risks])


class Softmax(Link):
    """One class of several. Targets may be class indices."""

    curvature_bound = 0.5  # Böhning 1992

    def probabilities(self, logits: Floats) -> Floats:
        powers = special.exp2((logits - logits.max(axis=-1, keepdims=True)) / math.log(2))
        return np.asarray(powers / powers.cumsum(axis=-1)[..., -1:])

    def loss_gradient(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return logits.mT.softmax(1).mT.sub_(targets)  # Softmax is slow along a short last axis.

    def head_scores(self, logits: Floats) -> Floats:
        logs = special.log_softmax(logits.astype(np.float64), axis=-1)
        return np.asarray(logs - np.log(-np.expm1(logs.clip(max=-MIN_REST))))

    def class_probabilities(self, risks: Floats) -> Floats:
        risks = risks.clip(MIN_RISK)
        return np.asarray(risks / risks.sum(axis=1, keepdims=True))

    def answered(self, shares: Floats) -> Floats:
        return shares[:, 0]

    def target_matrix(self, targets: Ints | Floats) -> Floats:
        if targets.ndim == 1:
            if not np.isin(targets, np.arange(self.outputs)).all():
                last = self.outputs - 1
                raise InputError(f"Class indices must be whole numbers from 0 to {last}.")
            return np.asarray(targets[:, None] == np.arange(self.outputs), np.float32)
        matrix = super().target_matrix(targets)
        if not np.allclose(matrix.sum(1), 1, atol=1e-3):
            raise InputError("Each row's class probabilities must add up to 1.")
        return matrix

    def questions(self, targets: Floats) -> list[Floats]:
        return [targets]

    def joined(self, log_risks: list[Floats]) -> Floats:
        return log_risks[0]


class Binary(Softmax):
    """Two classes, whose one head is the second's logit less the first's."""

    @property
    def heads(self) -> int:
        return 1

    def probabilities(self, logits: Floats) -> Floats:
        return np.asarray(special.expit(logits - logits[..., ::-1]))

    def head_logits(self, logits: Floats) -> Floats:
        return logits[..., 1:] - logits[..., :1]

    def output_errors(self, errors: Floats) -> Floats:
        return np.hstack([-errors, errors])

    def output_moves(self, moves: Floats) -> Floats:
        return self.output_errors(moves) / 2

    def head_scores(self, logits: Floats) -> Floats:
        return self.head_logits(logits)

    def class_probabilities(self, risks: Floats) -> Floats:
        return np.column_stack([1 - risks, risks])
