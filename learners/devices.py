"""Where torch computes, and how precisely."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from protocols.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str = "auto") -> torch.device:
    """`auto` is a CUDA GPU if there is one, and else the CPU."""
    if name == "cpu":
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(
            "--device cuda was asked for, but torch finds no CUDA GPU. Use cpu or auto."
        )
    return CPU


def upload(values: NDArray[Any], device: torch.device, dtype: type = np.float32) -> torch.Tensor:
    """Return the values as a tensor on the device. A copy to a GPU does not wait."""
    tensor = torch.from_numpy(
        np.array(values, dtype, order="C", copy=None if values.flags.writeable else True)
    )
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 in float32, wherever a sensitivity rests on the arithmetic.

    TF32, which CUDA uses for convolutions by default, keeps 10 bits: a clipped gradient could be
    longer than its clip. The caller's own settings are put back afterwards.
    """
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [each.fp32_precision for each in kernels]
    try:
        for each in kernels:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(kernels, before, strict=True):
            each.fp32_precision = precision
