"""Any torch module as a network, one model at a time. Opacus gives its per-row gradients."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from learners.architecture import Architecture, Weights
from learners.networks.clipping import clipped_sums
from learners.networks.network import Backward, Batch, Network
from learners.specs import check_weights
from protocols.errors import InputError

# How many values Opacus's gradients by row may hold. On a CPU, writing out more than this takes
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

    stackable = False
    uses_autograd = True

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
        self.trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self.trained:
            raise InputError(f"The model {architecture.name!r} has no parameters to train.")
        super().__init__(architecture, {n: tuple(p.shape) for n, p in self.trained.items()}, device)
        self.start = torch.cat([p.detach().flatten() for p in self.trained.values()])
        self.buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._layers = dict(module.named_modules())
        blank = torch.zeros(1, 2, *architecture.input_shape, device=device)
        if (shape := self.logits(self.start[None], blank).shape[1:]) != (2, architecture.outputs):
            raise InputError(
                f"The model {architecture.name!r} must give {architecture.outputs} logits a row, "
                f"but gave shape {tuple(shape)} for two rows."
            )

    def logits(self, stack: Tensor, inputs: Tensor) -> Tensor:
        with self._holding(stack, training=False), torch.no_grad():
            logits: Tensor = self.module(inputs[0])
        return logits[None]

    def gradient(self, stack: Tensor, batch: Batch, clip: float | None = None) -> Tensor:
        if clip is None:
            return self._whole_gradient(stack, batch)
        room = CPU_GRADIENT_VALUES if stack.is_cpu else GPU_GRADIENT_VALUES
        patients = room // (stack.numel() * batch.rows_each)
        parts = _parts(batch, patients if patients > 1 and self._opacus_is_exact else 1)
        return sum((self._clipped(stack, part, clip) for part in parts), torch.zeros_like(stack))

    def _clipped(self, stack: Tensor, batch: Batch, clip: float) -> Tensor:
        """A patient on whom the module raises adds zero, so that the failure does not show."""
        patients = batch.weights.shape[1] // batch.rows_each
        try:
            if patients == 1:
                own = [self._whole_gradient(stack, batch)]
            else:
                own = self._opacus_gradients(stack, batch)
        except Exception:
            parts = _parts(batch, 1) if patients > 1 else ()
            return sum((self._clipped(stack, p, clip) for p in parts), torch.zeros_like(stack))
        formed = [each.reshape(1, patients, -1) for each in own]
        return torch.cat(clipped_sums(formed, patients, clip), 2)[0]

    def differentiated(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        """The module sees one row at a time, without dropout. A row that fails gets NaN."""

        def backward(errors: Tensor) -> list[Tensor]:
            rows = self._each_row(self._row_gradient, len(self.start), inputs[0], errors[0])
            return list(rows.split_with_sizes(self.sizes, 1))

        return self._each_row(self._row_logits, self.architecture.outputs, inputs[0])[
            None
        ], backward

    def _row_logits(self, row: Tensor, weights: Tensor | None = None) -> Tensor:
        named = self.named((self.start if weights is None else weights)[None])
        state = {name: each[0] for name, each in named.items()}
        state |= {name: buffer.clone() for name, buffer in self.buffers.items()}
        logits: Tensor = torch.func.functional_call(self.module, state, (row[None],))
        return logits[0]

    def _row_gradient(self, row: Tensor, errors: Tensor) -> Tensor:
        gradient: Tensor = torch.func.grad(lambda w: self._row_logits(row, w) @ errors)(self.start)
        return gradient

    def _each_row(self, function: Callable[..., Tensor], size: int, *columns: Tensor) -> Tensor:
        """Map a function over rows, so that a row's `size` results never turn on another row."""
        mapped, rows = torch.vmap(function, randomness="same"), len(columns[0])
        if self._vectorises:
            with suppress(Exception):
                return self._evaluated(mapped, *columns)
        found, padding = columns[0].new_full((rows, size), torch.nan), None
        for at in range(rows):
            own = [each[at].clone() for each in columns]
            blank = not any(each.any() for each in own)
            with suppress(Exception):
                if self._vectorises:  # A batch of copies rounds as the whole batch would have.
                    copies = (each.expand(rows, *each.shape).clone() for each in own)
                    found[at] = self._evaluated(mapped, *copies)[at]
                elif blank and padding is not None:
                    found[at] = padding
                else:
                    found[at] = self._evaluated(function, *own)
                    padding = found[at] if blank else padding
        return found

    def _evaluated(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        self.module.eval()
        with seeded(0, self.device), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return function(*arguments)

    @cached_property
    def _vectorises(self) -> bool:
        """Whether `torch.vmap` takes the module, on made-up rows. It does not take `nn.GRU`."""
        rows = self.start.new_zeros(2, *self.architecture.input_shape)
        errors = self.start.new_ones(2, self.architecture.outputs)
        with suppress(Exception):
            self._evaluated(torch.vmap(self._row_gradient, randomness="same"), rows, errors)
            return True
        return False

    def export(self, weights: Tensor) -> Weights:
        with self._holding(weights[None], training=False):
            return {n: value.cpu().numpy().copy() for n, value in self.module.state_dict().items()}

    @contextmanager
    def _holding(self, stack: Tensor, *, training: bool) -> Iterator[None]:
        """Give the module these weights for one pass, and undo what it does to its buffers."""
        with torch.no_grad():
            for name, weights in self.named(stack).items():
                self.trained[name].copy_(weights[0])
        if self.module.training != training:
            self.module.train(training)
            for layer in filter(_keeps_statistics, self._layers.values()):
                layer.eval()
        try:
            yield
        finally:
            for name, buffer in self.buffers.items():
                owner, _, attribute = name.rpartition(".")
                self._layers[owner]._buffers[attribute] = buffer.clone()

    def _whole_gradient(self, stack: Tensor, batch: Batch) -> Tensor:
        with self._holding(stack, training=True):
            logits = self.module(batch.inputs[0])[None]
            residuals = self.residuals(logits.detach(), batch)
            parameters = list(self.trained.values())
            parts = torch.autograd.grad(logits, parameters, residuals, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])[None]

    def _opacus_gradients(self, stack: Tensor, batch: Batch) -> list[Tensor]:
        """Each parameter's gradients, with patients along the first axis."""
        from opacus import GradSampleModule

        with self._holding(stack, training=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            hooked = GradSampleModule(self.module, loss_reduction="sum")
            try:
                logits = hooked(batch.inputs[0])[None]
                logits.backward(self.residuals(logits.detach(), batch))
                rows = [vars(parameter)["grad_sample"] for parameter in self.trained.values()]
            finally:
                hooked.to_standard_module()
                self.module.zero_grad()
                for layer in self.module.modules():  # What a failed pass leaves behind.
                    if isinstance(vars(layer).get("activations"), list):
                        del layer.activations
        if batch.rows_each == 1:
            return rows
        return [each.unflatten(0, (-1, batch.rows_each)).sum(1) for each in rows]

    @cached_property
    def _opacus_is_exact(self) -> bool:
        """Whether Opacus agrees with one row at a time, on made-up rows.

        It does not for `nn.GRU`, or for a module that mixes the rows of a batch. Those get a
        backward pass for each patient, which keeps patients apart whatever the module does.
        """
        probe, generator = copy.deepcopy(self), torch.Generator().manual_seed(0)
        for layer in probe.module.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.p = 0
        inputs = torch.rand(1, 3, *self.architecture.input_shape, generator=generator)
        targets = torch.rand(1, 3, self.architecture.outputs, generator=generator)
        inputs, targets = inputs.to(self.device), targets.to(self.device)
        batch = Batch(inputs, targets, targets.new_ones(1, 3))
        # Weights that start at zero would hide every layer before them.
        nudge = 1e-3 * torch.randn(1, len(self.start), generator=generator)
        stack = self.start + nudge.to(self.device)
        with seeded(0, self.device):
            alone = torch.cat([probe._whole_gradient(stack, row) for row in _parts(batch, 1)])
            try:
                rows = [each.reshape(3, -1) for each in probe._opacus_gradients(stack, batch)]
                error = torch.cat(rows, 1) - alone
            except Exception:
                return False
        return bool(error.square().sum() <= 1e-6 * alone.square().sum())


def _keeps_statistics(layer: nn.Module) -> bool:
    return bool(getattr(layer, "track_running_stats", False))


def _parts(batch: Batch, patients: int) -> Iterator[Batch]:
    for first in range(0, batch.weights.shape[1], patients * batch.rows_each):
        own = slice(None), slice(first, first + patients * batch.rows_each)
        offsets = None if batch.offsets is None else batch.offsets[own]
        yield Batch(
            batch.inputs[own], batch.targets[own], batch.weights[own], batch.rows_each, offsets
        )
