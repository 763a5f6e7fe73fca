"""The interface between the training loop and a differentiable model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture, Weights
from learners.networks.clipping import Activations, Part

WHOLE_VECTORS = 32  # rows that leave no remainder in the widest vector loop of a CPU

Backward = Callable[[Tensor], Sequence[Activations | Tensor]]
"""From the gradient at the logits to each layer's activations, or each weight's gradient by row."""


class Batch(NamedTuple):
    """Rows for a stack of models: each tensor starts with (models, rows).

    Each run of `rows_each` rows is one patient's. Padding has weight zero. Any `offsets` are added
    to the logits. A `loss_gradient` of the logits and targets replaces that of the model's link.
    """

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    rows_each: int = 1
    offsets: Tensor | None = None
    loss_gradient: Callable[[Tensor, Tensor], Tensor] | None = None


class Network(ABC):
    """A model whose trained weights are a row of `stack`, a (models, weights) tensor."""

    start: Tensor

    def __init__(
        self, architecture: Architecture, shapes: dict[str, tuple[int, ...]], device: torch.device
    ) -> None:
        self.architecture, self.link = architecture, architecture.link
        self.shapes = shapes
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        self.trained_weights = sum(self.sizes)
        self.device = device

    @abstractmethod
    def logits(self, stack: Tensor, inputs: Tensor) -> Tensor:
        """(models, rows, outputs), from inputs that start with (models, rows)."""

    @abstractmethod
    def gradient(self, stack: Tensor, batch: Batch) -> Tensor:
        """Each model's gradient of its weighted sum of losses."""

    @abstractmethod
    def patient_gradients(self, stack: Tensor, batch: Batch) -> Iterable[list[Part]]:
        """Each patient's part of one model's `gradient`, for one group of patients after another.

        A part depends on that patient's rows, their place and the batch's shape, and on no other row.
        A patient on whom the model fails gets NaN.
        """

    @abstractmethod
    def differentiated(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        """The logits at `start` for (1, rows, ...) inputs, and their backward pass.

        A row's results depend on that row, its place and the batch's shape, and on no other row.
        """

    @property
    def exact(self) -> bool:
        """Whether its `patient_gradients` have the same bits in any place of any batch."""
        return False

    @property
    def private_width(self) -> int:
        """How many rows a narrow batch of DP-SGD has. A GPU loses little on padding."""
        spec = self.architecture.spec
        return spec.physical_batch if self.device.type == "cuda" else spec.private_width

    def rounds_alike(self, width: int, rows_each: int, trial: "Trial | None" = None) -> bool:
        """Return whether a `trial`'s results have the same bits in every place of `width` rows.

        By default they are the `patient_gradients`.
        """
        return False

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The shape of each weight as a matrix, with its first axis kept."""
        return [(math.prod(shape[:1]), math.prod(shape[1:])) for shape in self.shapes.values()]

    def named(self, stack: Tensor) -> dict[str, Tensor]:
        """Views of `stack`, each of shape (models, *shape)."""
        parts = zip(self.shapes.items(), stack.split_with_sizes(self.sizes, 1), strict=True)
        return {name: part.view(-1, *shape) for (name, shape), part in parts}

    def export(self, weights: Tensor) -> Weights:
        """One row of a stack, as named arrays."""
        return {
            name: part[0].numpy().copy() for name, part in self.named(weights.cpu()[None]).items()
        }

    def flattened(self, weights: Weights) -> Tensor:
        flat = np.concatenate([np.ravel(weights[name]) for name in self.shapes], dtype=np.float32)
        return torch.from_numpy(flat).to(self.device)

    def residuals(self, logits: Tensor, batch: Batch) -> Tensor:
        """The gradient of the weighted loss with respect to the logits."""
        if batch.offsets is not None:
            logits = logits + batch.offsets
        errors = (batch.loss_gradient or self.link.loss_gradient)(logits, batch.targets)
        return errors.mul_(batch.weights.unsqueeze(-1))


Trial = Callable[[Network, Batch], list[Tensor]]
"""Some work on a batch at `start`. Each tensor holds one patient's values after another's."""
