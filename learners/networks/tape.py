"""Layers on a stack of models, each with its backward step.

A model is a chain of these, so a list of steps replaces autograd, whose overhead would dominate a
small model. Values are (models, rows, ..., channels).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from learners.networks.clipping import Activations

Pair = tuple[int, int]
aten = torch.ops.aten
HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

# A strided copy is slow if fewer values than this lie side by side.
MIN_RUN = 32
# With fewer outputs, a product rounds a row by its place, unless the rows lie along its last axis.
MIN_OUTPUTS = 16


class Tape:
    """A layer `name` has `name.weight`, (models, outputs, inputs), and `name.bias`."""

    def __init__(self, weights: dict[str, Tensor], *, recording: bool) -> None:
        self.weights = weights
        self.recording = recording
        self.steps: list[Callable[[Tensor], Tensor]] = []
        self.activations: list[Activations] = []

    def backward(self, errors: Tensor) -> list[Activations]:
        """Every layer's activations, first layer first, given the gradient at the end of the chain."""
        while self.steps:
            errors = self.steps.pop()(errors)
        return self.activations[::-1]

    def affine(self, name: str, inputs: Tensor) -> Tensor:
        """A layer along the last axis, with no backward step."""
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if inputs.ndim > 3:
            return _correlate(inputs[:, :, None], weight[:, :, None, None], bias)[:, :, 0]
        if len(weight) == 1 and weight.shape[1] < MIN_OUTPUTS:
            return torch.baddbmm(bias.unsqueeze(2), weight, inputs.mT).mT.contiguous()
        return torch.baddbmm(bias.unsqueeze(1), inputs, weight.mT)

    def layer(self, name: str, inputs: Tensor) -> Tensor:
        first, flat = not self.steps, inputs.flatten(1, -2)

        def step(errors: Tensor) -> Tensor:
            errors = errors.flatten(1, -2)
            self.activations.append(Activations(flat, errors))
            return errors if first else errors.bmm(self.weights[f"{name}.weight"]).view_as(inputs)

        if self.recording:
            self.steps.append(step)
        return self.affine(name, inputs)

    def convolve(self, name: str, images: Tensor, size: Pair, *, stride: int) -> Tensor:
        """A convolution whose weight is (models, outputs, height × width × inputs)."""
        first, weight = (
            not self.steps,
            torch.unflatten(self.weights[f"{name}.weight"], 2, (*size, -1)),
        )

        def step(errors: Tensor) -> Tensor:
            windows = _windows(images, size, stride).flatten(1, -2)
            self.activations.append(Activations(windows, errors.flatten(1, -2)))
            return errors if first else _input_errors(errors, weight, stride, images.shape[2:4])

        if self.recording:
            self.steps.append(step)
        return _correlate(images, weight, self.weights[f"{name}.bias"], stride=stride)

    def convolve_hours(self, name: str, series: Tensor) -> Tensor:
        """A convolution over three hours, whose weight is (models, inputs, 3, outputs).

        Its gradient takes windows of the narrow errors, which is cheaper than of the wide inputs.
        """
        first, weight = not self.steps, self.weights[f"{name}.weight"].unsqueeze(2)

        def step(errors: Tensor) -> Tensor:
            totals = errors.sum((2, 3))
            padded = functional.pad(errors, (0, 0, 1, 1))
            later_first = padded[..., 2:, :], errors, padded[..., :-2, :]
            windows = torch.cat(later_first, -1).flatten(1, -2)
            self.activations += [
                Activations(torch.ones_like(totals), totals, bias=False, diagonal=True),
                Activations(windows, series.flatten(1, -2), bias=False),  # Swapped, like `weight`.
            ]
            return errors if first else _correlate(errors, weight.flip(3), padding=(0, 1))

        if self.recording:
            self.steps.append(step)
        bias = self.weights[f"{name}.bias"]
        return _correlate(series, weight.transpose(1, 4), bias, padding=(0, 1))

    def relu_(self, values: Tensor) -> Tensor:
        self._then(lambda errors: aten.threshold_backward.default(errors, values, 0))
        return values.relu_()

    def tanh_(self, values: Tensor) -> Tensor:
        self._then(lambda errors: aten.tanh_backward.default(errors, values))
        return tanh_(values)

    def flatten(self, values: Tensor) -> Tensor:
        if values.ndim > 3:
            self._then(lambda errors: errors.view(values.shape))
        return values.flatten(2)

    def max_pool(self, images: Tensor, size: Pair, *, stride: Pair) -> Tensor:
        planes, settings = _planes(images), (size, stride, (0, 0), (1, 1), True)
        pooled, winners = aten.max_pool2d_with_indices.default(planes, *settings)

        def step(errors: Tensor) -> Tensor:
            spread = aten.max_pool2d_with_indices_backward.default
            return _images(spread(_planes(errors), planes, *settings, winners), len(images))

        self._then(step)
        return _images(pooled, len(images))

    def _then(self, step: Callable[[Tensor], Tensor]) -> None:
        """Add a backward step, unless no weights come before it."""
        if self.steps:
            self.steps.append(step)


def tanh_(values: Tensor) -> Tensor:
    """In place, by way of the sigmoid, which torch computes several times faster on a CPU."""
    return values.mul_(2).sigmoid_().mul_(2).sub_(1)


def _correlate(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    padding: Pair = (0, 0),
) -> Tensor:
    """Slide each model's (outputs, height, width, inputs) `weight` over its own images.

    oneDNN's direct convolution is up to three times as fast as a matrix product. Other libraries
    may use transforms in which one row's rounding depends on another, so they get the product.
    """
    models, outputs, height, width, _ = weight.shape
    if images.is_cpu and HAS_ONEDNN and torch.backends.mkldnn.enabled:
        planes = functional.conv2d(
            images.movedim(0, 3).flatten(3).permute(0, 3, 1, 2),
            _planes(weight.contiguous()),
            None if bias is None else bias.flatten(),
            stride,
            padding,
            groups=models,
        )
        return torch.unflatten(planes, 1, (models, outputs)).permute(1, 0, 3, 4, 2).contiguous()
    padded = functional.pad(images, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = _windows(padded, (height, width), stride)
    product = windows.flatten(1, -2).bmm(weight.flatten(2).mT)
    return (product if bias is None else product.add_(bias[:, None])).view(*windows.shape[:-1], -1)


def _input_errors(errors: Tensor, weight: Tensor, stride: int, sides: Sequence[int]) -> Tensor:
    """The gradient at a convolution's inputs, for a kernel whose sides are multiples of `stride`.

    The pixels at one offset in each stride × stride block meet the same part of the kernel. So one
    convolution with stride 1 gives every offset, as channels, and multiplies no inserted zeros.
    """
    parts = torch.unflatten(torch.unflatten(weight, 3, (-1, stride)), 2, (-1, stride)).flip(2, 4)
    kernel = parts.permute(0, 3, 5, 6, 2, 4, 1).flatten(1, 3)
    blocks = _correlate(errors, kernel, padding=(kernel.shape[2] - 1, kernel.shape[3] - 1))
    lines = torch.unflatten(blocks, 4, (stride, -1)).transpose(3, 4).flatten(2, 3)
    pixels = lines.view(*lines.shape[:3], -1, weight.shape[4])
    unread = sides[0] - pixels.shape[2], sides[1] - pixels.shape[3]
    return functional.pad(pixels, (0, 0, 0, unread[1], 0, unread[0])) if any(unread) else pixels


def _windows(images: Tensor, size: Pair, stride: int) -> Tensor:
    """Each window's pixels along the last axis: (models, rows, down, across, pixels × channels)."""
    lines = images.flatten(3).unfold(3, size[1] * images.shape[4], stride * images.shape[4])
    if lines.shape[4] < MIN_RUN:  # Gather strips first, in which each window is one long run.
        lines = lines.transpose(2, 3).contiguous().transpose(2, 3)
    return lines.unfold(2, size[0], stride).mT.contiguous().flatten(4)


def _planes(images: Tensor) -> Tensor:
    return images.flatten(0, 1).permute(0, 3, 1, 2)


def _images(planes: Tensor, models: int) -> Tensor:
    return planes.permute(0, 2, 3, 1).view(models, -1, *planes.shape[2:], planes.shape[1])
