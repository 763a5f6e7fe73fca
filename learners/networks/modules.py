"""Any torch module as a network, one model at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from learners.architecture import Architecture, Weights
from learners.devices import contained, full_precision
from learners.networks.clipping import Part
from learners.networks.network import Backward, Batch, Network
from learners.specs import check_weights
from protocols.errors import InputError

# How many values a batch's gradients by patient may hold. On a CPU, writing out more than this takes
# longer than a backward pass for each patient.
CPU_GRADIENT_VALUES = 2**23
GPU_GRADIENT_VALUES = 2**27


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that modules draw from, and put them back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class Wrapped(Network):
    """Only parameters learn. BatchNorm keeps the statistics, scale and shift that it came with."""

    def __init__(
        self,
        architecture: Architecture,
        module: nn.Module,
        device: torch.device,
        start: Weights | None,
    ) -> None:
        self.module = module
        for layer in module.modules():
            if _keeps_statistics(layer):
                layer.requires_grad_(False)
            if hasattr(layer, "inplace"):
                layer.inplace = False  # type: ignore[assignment]
        if start is not None:
            shapes = {name: tuple(value.shape) for name, value in module.state_dict().items()}
            check_weights(start, shapes, architecture.name)
            module.load_state_dict({name: torch.tensor(start[name]) for name in shapes})
        module.to(device).eval()
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not trained:
            raise InputError(f"The model {architecture.name!r} has no parameters to train.")
        super().__init__(architecture, {n: tuple(p.shape) for n, p in trained.items()}, device)
        self.start = torch.cat([p.detach().flatten() for p in trained.values()])
        self._buffers = dict(module.named_buffers())
        self._vectorises_in: dict[bool, bool] = {}
        blank = torch.zeros(1, 2, *architecture.input_shape, device=device)
        if (shape := self.logits(self.start[None], blank).shape[1:]) != (2, architecture.outputs):
            raise InputError(
                f"The model {architecture.name!r} must give {architecture.outputs} logits a row, "
                f"but gave shape {tuple(shape)} for two rows."
            )

    @full_precision()
    def logits(self, stack: Tensor, inputs: Tensor) -> Tensor:
        self._set_mode(training=False)
        with torch.no_grad():
            return self._logits(stack[0], inputs[0])[None]

    @full_precision()
    def gradient(self, stack: Tensor, batch: Batch) -> Tensor:
        self._set_mode(training=True)
        weights = stack.detach().requires_grad_()
        logits = self._logits(weights[0], batch.inputs[0])[None]
        return torch.autograd.grad(logits, weights, self.residuals(logits.detach(), batch))[0]

    @property
    def private_width(self) -> int:
        """Each patient has a batch alone, unless `torch.vmap` can keep several apart."""
        room = GPU_GRADIENT_VALUES if self.device.type == "cuda" else CPU_GRADIENT_VALUES
        width = min(super().private_width, room // self.trained_weights)
        return width if width > 1 and self._vectorises(training=True) else 1

    def patient_gradients(self, stack: Tensor, batch: Batch) -> list[list[Part]]:
        if batch.inputs.shape[1] == batch.rows_each:
            with contained():
                return [[self.gradient(stack, batch)[None]]]
            return [[torch.full_like(stack, torch.nan)[None]]]
        dropout = int(torch.randint(2**62, ()))
        logits, backward = self._separately(stack[0], batch.inputs, batch.rows_each, dropout)
        return [[backward(self.residuals(logits, batch))[None]]]

    def differentiated(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        """The module sees one row at a time, without dropout. A row that fails gets NaN."""
        logits, backward = self._separately(self.start, inputs, 1, None)
        return logits, lambda errors: backward(errors).split_with_sizes(self.sizes, 1)

    @full_precision()
    def check_gradients(self, rows: Tensor) -> None:
        """Raise whatever the module would raise unseen on real rows, with or without dropout."""
        for training in (True, False):
            self._set_mode(training=training)
            weights = self.start.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self._logits(weights, rows).sum(), weights)
            if not gradient.isfinite().all():
                raise ArithmeticError("its gradient is not finite")

    def export(self, weights: Tensor) -> Weights:
        trained = {name: each[0] for name, each in self.named(weights[None]).items()}
        self.module.load_state_dict(trained, strict=False)
        return {
            name: value.cpu().numpy().copy() for name, value in self.module.state_dict().items()
        }

    def _separately(
        self, weights: Tensor, inputs: Tensor, rows_each: int, dropout: int | None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the logits, and the map from errors at them to each patient's gradient.

        The module sees each run of `rows_each` rows alone. It trains if `dropout` gives it a seed.
        """
        patients, outputs = (
            torch.unflatten(inputs[0], 0, (-1, rows_each)),
            self.architecture.outputs,
        )

        def backward(errors: Tensor) -> Tensor:
            own = errors.reshape(len(patients), rows_each, outputs)
            return self._each(
                partial(self._gradient, weights), weights.shape, dropout, patients, own
            )

        logits = self._each(partial(self._logits, weights), (rows_each, outputs), dropout, patients)
        return logits.reshape(1, -1, outputs), backward

    def _logits(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The module gets copies of its buffers, so that nothing it does to them lasts."""
        state = {name: each[0] for name, each in self.named(weights[None]).items()}
        state |= {name: buffer.clone() for name, buffer in self._buffers.items()}
        logits: Tensor = torch.func.functional_call(self.module, state, (rows,))
        return logits

    def _gradient(self, weights: Tensor, rows: Tensor, errors: Tensor) -> Tensor:
        gradient: Tensor = torch.func.grad(lambda w: (self._logits(w, rows) * errors).sum())(
            weights
        )
        return gradient

    def _each(
        self,
        function: Callable[..., Tensor],
        shape: tuple[int, ...],
        dropout: int | None,
        *columns: Tensor,
    ) -> Tensor:
        """Map a function over patients, so that one's result, of `shape`, never turns on another."""
        mapped, count = torch.vmap(function, randomness="different"), len(columns[0])
        if vectorises := self._vectorises(training=dropout is not None):
            with contained():
                return self._evaluated(mapped, dropout, *columns)
        found, padding = columns[0].new_full((count, *shape), torch.nan), None
        for at in range(count):
            own = [each[at].clone() for each in columns]
            blank = not any(each.any() for each in own)
            with contained():
                if vectorises:  # A batch of copies rounds as the whole batch would have.
                    copies = (each.expand(count, *each.shape).clone() for each in own)
                    found[at] = self._evaluated(mapped, dropout, *copies)[at]
                elif blank and padding is not None:
                    found[at] = padding
                else:
                    found[at] = self._evaluated(function, dropout, *own)
                    padding = found[at] if blank else padding
        return found

    @full_precision()
    def _evaluated(
        self, function: Callable[..., Tensor], dropout: int | None, *arguments: Tensor
    ) -> Tensor:
        self._set_mode(training=dropout is not None)
        with seeded(dropout or 0, self.device), torch.no_grad():
            return function(*arguments)

    def _vectorises(self, *, training: bool) -> bool:
        """Return whether `torch.vmap` takes the module, on made-up rows. It does not take `nn.GRU`."""
        if training not in self._vectorises_in:
            rows = self.start.new_zeros(2, 1, *self.architecture.input_shape)
            errors = self.start.new_ones(2, 1, self.architecture.outputs)
            mapped = torch.vmap(partial(self._gradient, self.start), randomness="different")
            self._vectorises_in[training] = False
            with contained():
                self._evaluated(mapped, 0 if training else None, rows, errors)
                self._vectorises_in[training] = True
        return self._vectorises_in[training]

    def _set_mode(self, *, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)
            for layer in filter(_keeps_statistics, self.module.modules()):
                layer.eval()


def _keeps_statistics(layer: nn.Module) -> bool:
    return bool(getattr(layer, "track_running_stats", False))
