"""Build the trainable model that an architecture describes."""

import logging
from collections.abc import Iterable
from pkgutil import resolve_name

import torch
from safetensors.torch import load
from torch import nn

from learners.architecture import Architecture, Weights
from learners.devices import CPU, choose_device
from learners.estimators import Estimator
from learners.images.backbones import DenseNetBody
from learners.networks.modules import Wrapped, seeded
from learners.networks.network import Network
from learners.networks.tracing import gpu_hazard
from learners.plugins import failures_explained, plugin_factory
from protocols.errors import InputError
from protocols.records.images.backbones import PRETRAINED

log = logging.getLogger(__name__)


def build(
    architecture: Architecture, device: torch.device, *, seed: int = 0, start: Weights | None = None
) -> Network | Estimator:
    """The model, with the weights `start` or else with first weights that `seed` fixes."""
    model: Network | Estimator = resolve_name(architecture.spec.builder)(
        architecture, device, seed, start
    )
    return model


def device_for(architectures: Iterable[Architecture], name: str) -> torch.device:
    """As `choose_device`, but a plug-in that a record could make fail on a GPU keeps to the CPU."""
    device = choose_device(name)
    for each in () if device == CPU else architectures:
        model = None if each.spec.built_in else build(each, CPU)
        if isinstance(model, Wrapped) and (hazard := gpu_hazard(model.module, each.input_shape)):
            text = f"One record could make the model {each.name!r} fail on a GPU ({hazard})"
            if name == "cuda":
                raise InputError(f"{text}, and the coordinator would see that. Use --device cpu.")
            log.warning("%s, so it runs on the CPU.", text)
            return CPU
    return device


def build_densenet(
    architecture: Architecture, device: torch.device, seed: int, start: Weights | None
) -> Wrapped:
    """The whole network, to be fine-tuned from `start` or else from the ImageNet weights."""
    source = PRETRAINED[architecture.name]
    with seeded(seed, device):
        head = nn.Linear(source.width, architecture.outputs)
        body = DenseNetBody(load(source.read()) if start is None else None)
    return Wrapped(architecture, nn.Sequential(body, head), device, start)


def build_plugin(
    architecture: Architecture, device: torch.device, seed: int, start: Weights | None
) -> Network | Estimator:
    with failures_explained(architecture), seeded(seed, device):
        model = plugin_factory(architecture.name)(architecture)
        if isinstance(model, nn.Module):
            return Wrapped(architecture, model, device, start)
    if hasattr(model, "fit") and hasattr(model, "get_params"):
        return Estimator(architecture)
    raise InputError(
        f"The factory of {architecture.name!r} returned a {type(model).__name__}. "
        "It must return a torch module or a scikit-learn classifier."
    )
