"""Where torch computes, and how precisely."""

import logging
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from protocols.errors import InputError

log = logging.getLogger(__name__)

CPU, GPU = torch.device("cpu"), torch.device("cuda")
#: A GPU runs only what has a public shape and indexes by no record, so no patient can cause these.
DEVICE_FAULTS = (torch.OutOfMemoryError, torch.AcceleratorError)

_kept: dict[tuple[int, torch.device], torch.Tensor] = {}


def choose_device(name: str = "auto") -> torch.device:
    """`auto` is a CUDA GPU if there is one that works, and else the CPU."""
    if name == "cpu":
        return CPU
    if not (fault := gpu_fault()):
        return GPU
    if name == "cuda":
        raise InputError(f"--device cuda was asked for, but {fault}. Use cpu or auto.")
    return CPU


@cache
def gpu_fault() -> str | None:
    """Return why no GPU can be used, or None. torch also finds cards that it has no kernels for."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic products
    try:
        for dtype in (np.float32, np.float64):
            ones = upload(np.ones((8, 8)), GPU, dtype)
            (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        log.warning("%s.", fault := f"torch {torch.__version__} cannot run the GPU ({reason})")
        return fault
    return None


def device_name(device: torch.device) -> str:
    return f"the GPU {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "the CPU"


def upload(values: NDArray[Any], device: torch.device, dtype: type = np.float32) -> torch.Tensor:
    """Return the values as a tensor on the device. A copy to a GPU does not wait."""
    tensor = torch.from_numpy(
        np.array(values, dtype, order="C", copy=None if values.flags.writeable else True)
    )
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


def keep(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """As `upload`, but a GPU gets one copy for as long as the array lives. It must not change."""
    if device == CPU:
        return upload(values, device)
    if (key := (id(values), device)) not in _kept:
        _kept[key] = upload(values, CPU).to(device)  # Memory that is pinned would stay so.
        weakref.finalize(values, _kept.pop, key)
    return _kept[key]


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 in float32, and to the same bits each time, wherever privacy rests on that.

    TF32 keeps 10 bits, so a clipped gradient could be longer than its clip. cuDNN picks its
    algorithms by the memory that is free, and refuses a recurrent layer's gradient under `eval()`.
    Its own `flags()` raises once a precision is set. The caller's settings are put back afterwards.
    """
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    wanted = [(backends.cudnn, "enabled", False), *((k, "fp32_precision", "ieee") for k in kernels)]
    with ExitStack() as stack:
        for owner, name, value in wanted:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def contained() -> Iterator[None]:
    """Whether a plug-in fails or warns can depend on a patient, so neither may show.

    One of the `DEVICE_FAULTS` does show. Taken for abstention, it would spend ε on noise alone.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except DEVICE_FAULTS:
        raise
    except Exception:
        return
