"""Checks of a device on made-up patients: against the CPU, and against the rules of privacy."""

import time

import numpy as np
import torch
from torch import Tensor, nn

from learners.architecture import Architecture
from learners.devices import CPU, choose_device, device_name, gpu_fault
from learners.examples import made_up
from learners.networks.lookup import build
from learners.networks.network import Network
from learners.plugins import register_model
from learners.settings import OptimizerSettings, PrivateTraining
from learners.teachers.networks import made_up_votes
from learners.training import train
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import DpSgd
from protocols.study.methods.networks import NetworkVotes
from teacher_node.kernel.clipping import exact_sum
from teacher_node.kernel.parts import Vectors

RECURRENT = "a GRU plug-in"
#: Each model, and how many made-up patients it is tried on.
MODELS = {
    Architecture(name="mlp", input_shape=(100,), outputs=2): 600,
    Architecture(name="grud", input_shape=(24, 60), variables=19, outputs=2): 600,
    Architecture(name="cnn1d", input_shape=(63, 96), outputs=2): 600,
    Architecture(name="cnn", input_shape=(1, 28, 28), outputs=2): 300,
    Architecture(name=RECURRENT, input_shape=(8, 6), outputs=2): 15,
}
TOLERANCE = 0.02  # of a sum of votes or a change of weights. Rounding can flip a ReLU or a maximum.


class _Recurrent(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gru = nn.GRU(architecture.input_shape[1], architecture.outputs, batch_first=True)

    def forward(self, series: Tensor) -> Tensor:
        logits: Tensor = self.gru(series)[0][:, -1]
        return logits


def check_device(name: str) -> str:
    device = choose_device(name)
    if name == "auto" and device == CPU and torch.cuda.is_available():
        raise InputError(f"Studies will run on the CPU, because {gpu_fault()}.")
    return f"torch {torch.__version__} computes on {device_name(device)}."


def check_network(architecture: Architecture, name: str) -> str:
    register_model(RECURRENT, _Recurrent)
    device = choose_device(name)
    try:
        results, seconds = _tried(architecture, device)
    except RuntimeError as error:
        raise InputError(f"It failed on {device_name(device)}: {error}") from None
    found = f"Votes do not change with their neighbours. A round takes {seconds:.3f} s"
    if device == CPU:
        return f"{found}."
    expected, usual = _tried(architecture, CPU)
    for what, own in results.items():
        gap = np.linalg.norm(own - expected[what]) / np.linalg.norm(expected[what])
        if not gap < TOLERANCE:
            raise InputError(f"Its {what} differ from the CPU's by {gap:.1%}. Use --device cpu.")
    return f"{found}, against {usual:.3f} s on the CPU. Votes and DP-SGD agree with the CPU's."


def _tried(architecture: Architecture, device: torch.device) -> tuple[dict[str, Floats], float]:
    """Return the sum of the votes and DP-SGD's change of weights, and the seconds that a round takes."""
    examples, network = (
        made_up(architecture, MODELS[architecture] // 3),
        build(architecture, device),
    )
    assert isinstance(network, Network)
    rows = np.arange(len(examples.inputs))
    step = NetworkVotes.model_construct(weights=network.trained_weights)

    def total(own: Ints) -> Ints:
        votes = made_up_votes(network, examples, own, declared=len(rows))
        return exact_sum(step, Vectors(votes), own, rows)

    first, rest = total(rows[:1]), total(rows[1:])
    started, everyone = time.perf_counter(), total(rows)
    seconds = time.perf_counter() - started
    if not (first.any() and np.array_equal(everyone, first + rest)):
        raise InputError(
            f"On {device_name(device)}, a patient's votes are lost, or change with the other "
            "patients. That would break the guarantee: do not use this model there."
        )
    training = PrivateTraining(
        release=DpSgd(sampling_rate=0.2, noise_multiplier=1e-3, clip=1, steps=3),
        patients=len(rows),
        optimizer=OptimizerSettings(algorithm="sgd", learning_rate=0.1),
    )
    entropy = Entropy.for_simulation(0)
    weights = train(architecture, examples, training, device=device, entropy=entropy)
    change = (network.flattened(weights) - network.start).cpu().numpy()
    return {"votes": everyone.astype(float), "DP-SGD steps": change}, seconds
