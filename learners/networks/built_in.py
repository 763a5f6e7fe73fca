"""The built-in networks, which train as a stack and clip from one backward pass.

A body maps (models, rows, *input_shape) to the (models, rows, features) that `output` reads.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from learners.architecture import Architecture, Weights
from learners.devices import CPU, full_precision, upload
from learners.linear.fixed_point import FEATURE_STEPS, LARGEST, WEIGHT_STEPS
from learners.networks.clipping import Activations, Part, patient_groups
from learners.networks.network import WHOLE_VECTORS, Backward, Batch, Network, Trial
from learners.networks.tape import Tape
from learners.specs import StackedSpec, check_weights
from protocols.arrays import Floats

ERROR_STEPS = 2**24  # 30 + 14 bits a product leaves 9 for the sum over a patient's rows
MAX_EXACT_FEATURES = 2**15 - 1
TRIALS = 3  # orders of the made-up patients, in which their results must agree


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

    def patient_gradients(self, stack: Tensor, batch: Batch) -> Iterable[list[Part]]:
        return patient_groups(self._layers(stack, batch), batch.inputs.shape[1] // batch.rows_each)

    def rounds_alike(self, width: int, rows_each: int, trial: Trial | None = None) -> bool:
        """For DP-SGD only a CPU is tried: at its widths, a GPU loses little on padding."""
        if not (trial or self.device == CPU):
            return False
        machine = self.device, torch.get_num_threads()
        return _rounds_alike(trial or _clipped_parts, self.architecture, *machine, width, rows_each)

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

    def patient_gradients(self, stack: Tensor, batch: Batch) -> Iterable[list[Part]]:
        """On arrays this small, NumPy has far less overhead than torch."""
        if not self.exact:
            return super().patient_gradients(stack, batch)
        weights, outputs = _on_grid(stack.numpy()[0], WEIGHT_STEPS), self.architecture.outputs
        inputs = _on_grid(batch.inputs.flatten(2).numpy(), FEATURE_STEPS)
        logits = weights[:-outputs].reshape(outputs, -1) @ inputs[0].T + weights[-outputs:, None]
        layer = Activations(torch.from_numpy(inputs), self._errors(logits.T[None], batch))
        return patient_groups([layer], inputs.shape[1] // batch.rows_each)

    def _errors(self, logits: Floats, batch: Batch) -> Tensor:
        """Unlike the link's `probabilities`, torch's own round by a row's place."""
        if batch.loss_gradient:
            errors = self.residuals(torch.from_numpy(logits), batch).numpy()
        else:
            logits = logits if batch.offsets is None else logits + batch.offsets.numpy()
            errors = self.link.probabilities(logits) - batch.targets.numpy()
            errors *= batch.weights.numpy()[..., None]
        return torch.from_numpy(_on_grid(errors, ERROR_STEPS))


@cache
@full_precision()
@torch.inference_mode()
def _rounds_alike(
    trial: Trial,
    architecture: Architecture,
    device: torch.device,
    threads: int,
    width: int,
    rows_each: int,
) -> bool:
    """Deal the same made-up patients to other places, under random weights, and compare their bits.

    A kernel picks its order of operations from shapes, addresses and `threads`, never from values.
    So if a place has another order, some patient shows it. Later rounding can hide that, so the
    logits are compared too. Whole vectors are required, since the few values of a remainder could
    agree by chance.
    """
    if width % WHOLE_VECTORS:
        return False
    network, generator = BuiltIn(architecture, device, 0, None), np.random.default_rng(0)
    network.start = network.start + upload(generator.normal(0, 0.02, len(network.start)), device)
    patients, first = width // rows_each, list[Tensor]()
    shapes = architecture.input_shape, (architecture.outputs,), ()
    made_up = [generator.random((patients, rows_each, *shape), np.float32) for shape in shapes]
    for _ in range(TRIALS):
        order = generator.permutation(patients)
        inputs, targets, weights = (upload(each[order], device).flatten(0, 1) for each in made_up)
        batch = Batch(inputs[None].clone(), targets[None], weights[None], rows_each)
        back = upload(order.argsort(), device, np.int64)
        found = [values.reshape(patients, -1)[back] for values in trial(network, batch)]
        if not all(map(torch.equal, first := first or found, found)):
            return False
    return True


def _clipped_parts(network: Network, batch: Batch) -> list[Tensor]:
    """Return all that DP-SGD clips."""
    assert isinstance(network, BuiltIn)
    logits, tape = network._forward(network.start[None].clone(), batch.inputs, recording=True)
    layers = tape.backward(network.residuals(logits, batch))
    found = [logits, *(values for layer in layers for values in (layer.inputs, layer.errors))]
    patients = batch.inputs.shape[1] // batch.rows_each
    for parts in zip(*patient_groups(layers, patients), strict=True):
        if isinstance(parts[0], Tensor):
            found.append(torch.cat(parts, 1))
    return found


def _on_grid(values: Floats, steps: int) -> Floats:
    """Return the values in float64, as multiples of 1 / `steps`."""
    whole = values.clip(-LARGEST, LARGEST)
    whole *= steps
    np.rint(whole, out=whole)
    whole *= 1 / steps
    return whole.astype(float, copy=False)
