"""How a model is trained, and defaults that depend on public facts only. Imports no torch."""

import math
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from learners.architecture import Architecture
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.privacy.accounting import dp_sgd_for_budget, gaussian_budget
from protocols.privacy.releases import DpSgd, Release

Preset = Literal["none", "low", "high"]

# The clip and noise multiplier of Suriyakumar, Papernot, Goldenberg and Ghassemi 2021, section 4.2.
PRESETS = {"low": (5.0, 0.1), "high": (1.0, 1.0)}
PRESET_BATCH = 64
STRONG_SIGNAL = 5000
SMALL_TEACHER = 256


class OptimizerSettings(Frozen):
    """How gradients move the weights. Nothing here affects a privacy guarantee.

    `weight_decay` pulls towards the starting weights. The result is the mean of the weights over
    the last `averaged` share of the steps. `seed` fixes the first weights and the order of rows.
    """

    algorithm: Literal["sgd", "adam"] = "adam"
    learning_rate: PositiveFloat
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    averaged: float = Field(default=0.0, ge=0, le=1)
    seed: NonNegativeInt = 0


class PlainTraining(Frozen):
    """Training without noise: `steps` batches. A model with fewer rows sees them all each step."""

    steps: PositiveInt
    batch_size: PositiveInt
    optimizer: OptimizerSettings


class PrivateTraining(Frozen):
    """DP-SGD or DP-Adam. The guarantee is `release`'s alone.

    `patients` is the declared number for each model, and with the sampling rate gives the divisor.
    A sampled patient gives up to 16 of their rows, drawn afresh at each step. Memory holds
    `physical_batch` rows at a time, or one patient's if those are more.
    """

    release: DpSgd
    patients: PositiveInt
    optimizer: OptimizerSettings
    physical_batch: PositiveInt = Field(default=128, le=2048)

    @property
    def expected_batch(self) -> float:
        return self.release.sampling_rate * self.patients


def plain_training(architecture: Architecture, *, rows: int, seed: int = 0) -> PlainTraining:
    """Defaults for one model, or for each teacher, that is declared to have about `rows` rows."""
    rows = max(rows, 1)
    largest = architecture.spec.batch_size
    # Shards vary in size like Poisson counts, and most should fit in one batch.
    batch_size = min(largest, math.ceil(rows + math.sqrt(rows)))
    epochs, rate, decay, min_steps = architecture.spec.plain_defaults(architecture, rows)
    fewest = 30 if rows <= largest else min_steps
    optimizer = OptimizerSettings(learning_rate=rate, weight_decay=decay, averaged=0.3, seed=seed)
    steps = max(fewest, math.ceil(epochs * rows / batch_size))
    return PlainTraining(steps=steps, batch_size=batch_size, optimizer=optimizer)


def teacher_training(
    architecture: Architecture, *, rows: int, head_start: bool, seed: int = 0
) -> PlainTraining:
    """Defaults for a plain teacher. A small network with pretrained weights takes 10 SGD steps.

    Unlike Adam's, those steps shrink with the gradient, so a shard that says little moves little.
    """
    training = plain_training(architecture, rows=rows, seed=seed)
    network = architecture.spec.stacked and not architecture.spec.linear
    if not (head_start and network and rows <= SMALL_TEACHER):
        return training
    optimizer = OptimizerSettings(
        algorithm="sgd", learning_rate=0.05, weight_decay=0.01, averaged=0.3, seed=seed
    )
    return training.model_copy(update={"steps": 10, "optimizer": optimizer})


def private_training(
    architecture: Architecture,
    *,
    patients: int,
    epsilon: float,
    delta: float,
    beside: tuple[Release, ...] = (),
    least_rate: float = 0,
    seed: int = 0,
) -> PrivateTraining:
    """Defaults for a declared number of patients. With the releases `beside`, they cost (ε, δ).

    A step samples at least the share `least_rate`. That takes longer, and needs a little less noise.

    Example:
        >>> model = Architecture(name="logistic", input_shape=(40,), outputs=2)
        >>> training = private_training(model, patients=10_000, epsilon=3.54, delta=1e-5)
    """
    optimizer = private_optimizer(
        architecture, patients=patients, epsilon=epsilon, delta=delta, seed=seed
    )
    patients = max(patients, 1)
    epochs, steps, _, clip, _, min_batch = architecture.spec.private_defaults(architecture)
    if min_batch:
        steps = min(steps, max(epochs, epochs * patients // min_batch))
    release = dp_sgd_for_budget(
        target=epsilon,
        delta=delta,
        sampling_rate=max(epochs / steps, least_rate),
        steps=steps,
        clip=clip,
        beside=beside,
    )
    return _private(architecture, release, patients, optimizer)


def private_optimizer(
    architecture: Architecture, *, patients: int, epsilon: float, delta: float, seed: int = 0
) -> OptimizerSettings:
    """The optimiser of `private_training`, without solving for its noise."""
    if not (0 < epsilon < math.inf and 0 < delta < 1):
        raise InputError("DP-SGD needs a finite ε above 0, and a δ above 0 and below 1.")
    defaults = architecture.spec.private_defaults(architecture)
    # Adam moves about as far on noise as on signal, so slow it when the signal is weak.
    signal = max(patients, 1) * gaussian_budget(epsilon, delta)
    rate = defaults.learning_rate * min(1, signal / STRONG_SIGNAL) ** 0.4
    return OptimizerSettings(learning_rate=rate, averaged=defaults.averaged, seed=seed)


def preset_training(
    preset: Preset, architecture: Architecture, *, patients: int, epochs: int = 20, seed: int = 0
) -> PlainTraining | PrivateTraining:
    """The None, Low or High privacy level of Suriyakumar et al. 2021, at their batch size of 64."""
    patients = max(patients, 1)
    steps = math.ceil(epochs * patients / PRESET_BATCH)
    algorithm, rate = architecture.spec.preset_optimizer
    momentum = 0.9 if algorithm == "adam" else 0
    optimizer = OptimizerSettings(
        algorithm=algorithm, learning_rate=rate, momentum=momentum, seed=seed
    )
    if preset == "none":
        return PlainTraining(steps=steps, batch_size=PRESET_BATCH, optimizer=optimizer)
    clip, multiplier = PRESETS[preset]
    release = DpSgd(
        sampling_rate=min(1, PRESET_BATCH / patients),
        noise_multiplier=multiplier,
        clip=clip,
        steps=steps,
    )
    return _private(architecture, release, patients, optimizer)


def _private(
    architecture: Architecture, release: DpSgd, patients: int, optimizer: OptimizerSettings
) -> PrivateTraining:
    return PrivateTraining(
        release=release,
        patients=patients,
        optimizer=optimizer,
        physical_batch=architecture.physical_batch,
    )
