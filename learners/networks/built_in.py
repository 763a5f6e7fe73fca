"""The built-in networks, which train as a stack and clip from one backward pass.

A body maps (models, rows, *input_shape) to the (models, rows, features) that `output` reads.
"""

from functools import cached_property
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from learners.architecture import Architecture, Weights
from learners.linear.fixed_point import FEATURE_STEPS, LARGEST, WEIGHT_STEPS
from learners.networks.clipping import Activations, Part, patient_parts
from learners.networks.network import Backward, Batch, Network
from learners.networks.tape import Tape
from learners.specs import StackedSpec, check_weights

ERROR_STEPS = 2**24  # 30 + 14 bits a product leaves 9 for the sum over a patient's rows
MAX_EXACT_FEATURES = 2**15 - 1


def identity(tape: Tape, rows: Tensor, architecture: Architecture) -> Tensor:
    return rows.flatten(2)


def mlp(tape: Tape, rows: Tensor, architecture: Architecture) -> Tensor:
    return tape.relu_(tape.layer("hidden", rows.flatten(2)))


def cnn1d(tape: Tape, series: Tensor, architecture: Architecture) -> Tensor:
    """Three convolutions over three hours. The last pooling spans the whole window."""
    series = series.unsqueeze(2)
    for name in ("first", "second", "third"):
        series = tape.convolve_hours(name, series)
        span = (1, series.shape[3] if name == "third" else 2)
        series = tape.relu_(tape.max_pool(series, span, stride=span))
    return tape.flatten(series)


def cnn(tape: Tape, images: Tensor, architecture: Architecture) -> Tensor:
    """The tanh network of Papernot, Thakurta, Song, Chien and Erlingsson 2021."""
    images = functional.pad(images * 4 - 1, (2, 2, 2, 2)).movedim(2, -1)
    images = tape.convolve("first", images, (8, 8), stride=2)
    images = tape.tanh_(tape.max_pool(images, (2, 2), stride=(1, 1)))
    images = tape.convolve("second", images, (4, 4), stride=2)
    images = tape.tanh_(tape.max_pool(images, (2, 2), stride=(1, 1)))
    return tape.tanh_(tape.layer("hidden", tape.flatten(images)))


class BuiltIn(Network):
    """A body, then a linear layer named `output`."""

    def __init__(
        self, architecture: Architecture, device: torch.device, seed: int, start: Weights | None
    ) -> None:
        spec = architecture.spec
        assert isinstance(spec, StackedSpec)
        self.body, shapes = resolve_name(spec.body), spec.shapes(architecture)
        super().__init__(architecture, shapes, device)
        start = spec.initial_weights(architecture, seed) if start is None else start
        check_weights(start, shapes, architecture.name)
        self.start = self.flattened(start)
        self._viewed, self._views = self.start, self.named(self.start[None])

    def logits(self, stack: Tensor, inputs: Tensor) -> Tensor:
        return self._forward(stack, inputs, recording=False)[0]

    def gradient(self, stack: Tensor, batch: Batch) -> Tensor:
        sums = (each for layer in self._layers(stack, batch) for each in layer.sums())
        return torch.cat([each.flatten(1) for each in sums], 1)

    def patient_gradients(self, stack: Tensor, batch: Batch) -> list[Part]:
        return patient_parts(self._layers(stack, batch), batch.inputs.shape[1] // batch.rows_each)

    def differentiated(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        logits, tape = self._forward(self.start[None].clone(), inputs, recording=True)
        return logits, tape.backward

    def _layers(self, stack: Tensor, batch: Batch) -> list[Activations]:
        logits, tape = self._forward(stack, batch.inputs, recording=True)
        return tape.backward(self.residuals(logits, batch))

    def _forward(self, stack: Tensor, inputs: Tensor, *, recording: bool) -> tuple[Tensor, Tape]:
        if stack is not self._viewed:
            self._viewed, self._views = stack, self.named(stack)
        tape = Tape(self._views, recording=recording)
        return tape.layer("output", self.body(tape, inputs, self.architecture)), tape


class Linear(BuiltIn):
    """Logistic regression. On a CPU, its patients' gradients are exact sums on fixed-point grids."""

    @cached_property
    def exact(self) -> bool:
        return self.device.type == "cpu" and self.architecture.features <= MAX_EXACT_FEATURES

    def patient_gradients(self, stack: Tensor, batch: Batch) -> list[Part]:
        if not self.exact:
            return super().patient_gradients(stack, batch)
        tape = Tape(self.named(_on_grid(stack, WEIGHT_STEPS)), recording=True)
        logits = tape.layer("output", _on_grid(batch.inputs.flatten(2), FEATURE_STEPS))
        alone = batch._replace(loss_gradient=batch.loss_gradient or self._loss_gradient)
        layers = tape.backward(_on_grid(self.residuals(logits, alone), ERROR_STEPS))
        return patient_parts(layers, logits.shape[1] // batch.rows_each)

    def _loss_gradient(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Unlike the link's `probabilities`, torch's own round by a row's place."""
        return torch.from_numpy(self.link.probabilities(logits.numpy())).sub_(targets)


def _on_grid(values: Tensor, steps: int) -> Tensor:
    """Return the values in float64. On small arrays, NumPy has far less overhead than torch."""
    whole = values.numpy().clip(-LARGEST, LARGEST)
    whole *= steps
    return torch.from_numpy(np.multiply(np.rint(whole, out=whole), 1 / steps, dtype=float))
