"""Each row's gradient of a network, weight by weight, and a preconditioner for it.

A network's gradients are long mostly in a few directions, which a linear model has already learnt.
Shortening those before clipping leaves more of a vote's length for what only the network can learn.
The preconditioner is a Kronecker product for each weight matrix, as in K-FAC (Martens and Grosse
2015), so a gradient that is an outer product stays one, and fast clipping still applies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from learners.networks.clipping import Activations, patient_parts

Gradients = Activations | Tensor
"""One matrix's gradient for every row: its two factors, or a (rows, outputs, inputs) tensor."""

Gradient = tuple[Tensor] | tuple[Tensor, Tensor]
"""Each patient's gradient of one weight matrix: its entries, or the factors of an outer product."""


class Whitening(NamedTuple):
    """Maps an (outputs, inputs) gradient G to (I − LLᵀ) G (I − RRᵀ) diag(`scale`).

    `left` is L, of shape (outputs, rank), and `right` is R, of shape (inputs, rank).
    """

    left: Tensor
    right: Tensor
    scale: Tensor

    def __call__(self, gradients: Gradients) -> Gradients:
        if isinstance(gradients, Activations):
            inputs = _shortened(gradients.inputs, self.right) * self.scale
            return Activations(inputs, _shortened(gradients.errors, self.left), bias=False)
        return _shortened(_shortened(gradients.mT, self.left).mT, self.right) * self.scale

    def transposed(self, votes: Tensor) -> Tensor:
        """Return the change in the weights that moves along each query by its entry in `votes`."""
        return _shortened(_shortened(votes * self.scale, self.right).mT, self.left).mT


def by_matrix(
    parts: Sequence[Activations | Tensor], shapes: Sequence[tuple[int, int]], rows: int
) -> list[Gradients]:
    """Return the gradients of each matrix in `shapes`, from a backward pass over one model's `rows`."""
    found: list[Gradients] = []
    for part in parts:
        if not isinstance(part, Activations):
            found.append(part)
            continue
        own = part.by_patient(rows)
        found.append(own.sums()[0] if part.diagonal else part._replace(bias=False))
        if part.bias:
            found.append(own.errors.sum(1))
    return [
        each if isinstance(each, Activations) else each.reshape(rows, *shape)
        for each, shape in zip(found, shapes, strict=True)
    ]


def by_patient(gradients: Gradients, patients: int) -> Gradient:
    """Return each patient's gradient of one matrix, in float64."""
    if isinstance(gradients, Activations):
        (part,) = patient_parts([gradients], patients)
        if isinstance(part, Activations):
            return part.errors[0].double(), part.inputs[0].double()
        return (part[0].double(),)
    if len(gradients) > patients:
        gradients = gradients.reshape(patients, len(gradients) // patients, -1).sum(1)
    return (gradients.reshape(patients, -1).double(),)


def _shortened(values: Tensor, axes: Tensor) -> Tensor:
    if not axes.shape[1]:
        return values
    flat = values.reshape(-1, values.shape[-1])
    return torch.addmm(flat, flat @ axes, axes.T, alpha=-1).view(values.shape)
