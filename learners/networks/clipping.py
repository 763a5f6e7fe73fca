"""Sums of gradients, with each patient's part clipped, from layers' inputs and errors.

A layer's error is the gradient at its outputs. With its inputs, that gives every patient's norm and
then the clipped sum, with no second backward pass (Bu, Wang, Zha and Karypis 2023).
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from learners.devices import upload
from protocols.arrays import Bools, Ints

GROUP = 32  # patients whose gradients stay in a CPU's cache while they are formed and clipped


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


def patient_groups(layers: Sequence[Activations], patients: int) -> Iterator[list[Part]]:
    """Yield the `patient_parts` of one group of patients after another, each only when asked for."""
    factored = all(layer.inputs.shape[1] == patients for layer in layers)
    if factored or patients % GROUP or not layers[0].inputs.is_cpu:
        yield patient_parts(layers, patients)
        return
    count = patients // GROUP
    pieces = [
        zip(each.inputs.chunk(count, 1), each.errors.chunk(count, 1), strict=True)
        for each in layers
    ]
    for group in zip(*pieces, strict=True):
        own = [
            layer._replace(inputs=inputs, errors=errors)
            for (inputs, errors), layer in zip(group, layers, strict=True)
        ]
        yield patient_parts(own, GROUP)


def clipped_sums(groups: Iterable[Sequence[Part]], present: Bools, clip: float) -> Iterator[Tensor]:
    """Yield each group's (1, weights) float64 sum of gradients, each at most `clip` long.

    Only the patients who are `present` count. One whose norm is not finite adds zero.
    """
    for parts in groups:
        size = (parts[0].errors if isinstance(parts[0], Activations) else parts[0]).shape[1]
        own, present = present[:size].nonzero()[0], present[size:]
        if len(own):
            yield _clipped_sum(parts, own, clip)
        if not present.any():
            return


@np.errstate(all="ignore")
def _clipped_sum(parts: Sequence[Part], patients: Ints, clip: float) -> Tensor:
    """A CPU does this in NumPy, which has far less overhead than torch. `xp` is either."""
    sample = parts[0].errors if isinstance(parts[0], Activations) else parts[0]
    xp: Any = np if sample.is_cpu else torch
    chosen: Any = patients if sample.is_cpu else upload(patients, sample.device, np.int64)
    if patients[-1] < len(patients):
        chosen = slice(len(patients))

    def doubled(values: Tensor) -> Any:
        own = (values.numpy() if xp is np else values)[0, chosen]
        return xp.asarray(own, dtype=xp.float64)

    vecdot = np.vecdot if xp is np else torch.linalg.vecdot
    squares, arrays = 0, []
    for part in parts:
        if isinstance(part, Activations):
            inputs, errors = doubled(part.inputs), doubled(part.errors)
            lengths = vecdot(inputs, inputs) + part.bias
            squares = squares + lengths * vecdot(errors, errors)
            arrays.append((inputs, errors, part.bias))
        else:
            entries = doubled(part)
            squares = squares + vecdot(entries, entries)
            arrays.append((entries, None, False))
    factors = (clip / xp.sqrt(squares)).clip(max=1)
    # Zero times NaN is NaN. Only on a CPU is it free to look before clearing them.
    clears = xp is torch or not factors.min() > 0
    if clears:
        factors = xp.nan_to_num(factors)
    sums = []
    for inputs, errors, bias in arrays:
        inputs = xp.nan_to_num(inputs) if clears else inputs
        if errors is None:
            sums.append(factors @ inputs)
            continue
        errors = xp.nan_to_num(errors) if clears else errors
        sums.append(((errors.T * factors) @ inputs).reshape(-1))
        if bias:
            sums.append(factors @ errors)
    return torch.as_tensor(xp.concat(sums)[None])
