"""Sums of gradients, with each patient's part clipped, from layers' inputs and errors.

A layer's error is the gradient at its outputs. With its inputs, that gives every patient's norm and
then the clipped sum, with no second backward pass (Bu, Wang, Zha and Karypis 2023).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Activations(NamedTuple):
    """A layer's inputs and errors, each (models, rows × positions, features)."""

    inputs: Tensor
    errors: Tensor
    bias: bool = True
    diagonal: bool = False

    def sums(self) -> list[Tensor]:
        """The gradient of the weight, and of the bias if there is one."""
        inputs, errors = self.inputs, self.errors
        weight = (errors * inputs).sum(1) if self.diagonal else errors.mT.bmm(inputs)
        return [weight, errors.sum(1)] if self.bias else [weight]

    def by_patient(self, patients: int) -> "Activations":
        """The same activations, with the patients of every model along the first axis."""
        shape = self.inputs.shape[0] * patients, self.inputs.shape[1] // patients, -1
        return Activations(
            self.inputs.reshape(shape), self.errors.reshape(shape), self.bias, self.diagonal
        )


Part = Activations | Tensor
"""Each patient's gradient of a layer as one outer product, or of a weight as (1, patients, values)."""


def patient_parts(layers: Sequence[Activations], patients: int) -> list[Part]:
    """Return each patient's gradient, for one model's `patients` who each have as many rows.

    Only a single outer product is left in factors. Several can cancel, and a norm that is taken
    from their factors could then be far too small.
    """
    parts: list[Part] = []
    for layer in layers:
        if layer.inputs.shape[1] == patients and not layer.diagonal:
            parts.append(layer)
        else:
            parts += [own.reshape(1, patients, -1) for own in layer.by_patient(patients).sums()]
    return parts


def gathered(batches: Sequence[Sequence[Part]], patients: Tensor) -> list[Part]:
    """Return some patients' parts in float64. Their numbers rise, and run through all `batches`."""

    def chosen(tensors: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(tensors), 1) if len(tensors) > 1 else tensors[0]
        if len(patients) < joined.shape[1]:
            joined = joined[0].index_select(0, patients)[None]
        return joined.double()

    parts: list[Part] = []
    for same in zip(*batches, strict=True):
        if isinstance(same[0], Activations):
            inputs, errors, *_ = zip(*same, strict=True)
            parts.append(Activations(chosen(inputs), chosen(errors), same[0].bias))
        else:
            parts.append(chosen(same))
    return parts


def clipped_sums(parts: Sequence[Part], patients: int, clip: float) -> list[Tensor]:
    """Sum the patients' gradients, each first scaled down to an L2 norm of at most `clip`.

    Returns a (1, ...) sum for each weight. A patient whose norm is not finite adds zero.
    """
    first, *others = map(_squared_norms, parts)
    factors = sum(others, first).rsqrt_().mul_(clip).clamp_max_(1).nan_to_num_(0)
    # Zero times NaN is NaN. Only on a CPU is it free to look before clearing them.
    if not (factors.is_cpu and factors.numpy().all()):
        parts = [_cleared(part) for part in parts]
    sums = []
    for part in parts:
        if isinstance(part, Activations):
            sums += Activations(part.inputs, part.errors * factors, part.bias).sums()
        else:
            sums.append(factors.mT.bmm(part))
    return sums


def _squared_norms(part: Part) -> Tensor:
    """(1, patients, 1)."""
    if not isinstance(part, Activations):
        norms: Tensor = torch.linalg.vector_norm(part, dim=2, keepdim=True)
        return norms.mul_(norms)
    inputs, errors = _squared_norms(part.inputs), _squared_norms(part.errors)
    return errors.addcmul_(errors, inputs) if part.bias else errors.mul_(inputs)


def _cleared(part: Part) -> Part:
    if isinstance(part, Activations):
        return part._replace(inputs=part.inputs.nan_to_num(0), errors=part.errors.nan_to_num(0))
    return part.nan_to_num(0)
