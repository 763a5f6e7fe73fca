"""A model's specification: what it reads, its defaults, and how it is built, checked and stored.

The linear model's is here, and the others are in `networks/specs.py`. Code that only some studies
need, and all that needs torch, is named by an import path and loaded on use.
"""

import math
from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.errors import raise_problems

if TYPE_CHECKING:
    from learners.architecture import Architecture

Weights = dict[str, Floats]
Shapes = dict[str, tuple[int, ...]]

FITTED = "skops"  # the array that holds a saved student's fitted estimator


class PlainDefaults(NamedTuple):
    """For Adam without noise. `epochs` counts passes over the rows.

    Rows that fill more than one batch get `min_steps`, even if that makes more passes.
    """

    epochs: int
    learning_rate: float
    weight_decay: float
    min_steps: int = 200


class PrivateDefaults(NamedTuple):
    """For DP-Adam. `epochs` counts passes over the patients, and `clip` bounds each one's gradient.

    The clip is near a typical gradient's norm: a much tighter one biases risks to the common class.
    There are fewer `steps` if one would otherwise expect under `min_batch` patients.
    """

    epochs: int = 10
    steps: int = 200
    learning_rate: float = 5e-3
    clip: float = 1.0
    averaged: float = 0.25
    min_batch: int = 0


class ModelSpec(ABC):
    """All that the rest of fedpate knows about a kind of model. These defaults suit any module.

    Attributes:
        flat: It reads one vector a record, with events summarised and images turned into features.
            Otherwise it reads the hourly sequence or the pixels, where the study has them.
        linear: It is one linear layer, so it predicts without torch and has closed-form teachers.
        waveforms: It reads arrays of channels and time. Other built-in networks read no arrays.
        stacked: Its layers are fedpate's own, so it needs no trial and can start from logits of 0.
        built_in: fedpate supplies it, so it is known never to mix the rows of a batch.
        builder: The import path of a callable (architecture, device, seed, start) that builds it.
        width: The default size of a hidden layer.
        pretrained: It starts from ImageNet weights, so images are scaled up to what those need.
        augments: It trains on mirrored and rotated images unless the study says otherwise.
        batch_size: The largest batch in training without noise.
        physical_batch: The most rows that go through it at once.
        private_width: The rows in a batch of DP-SGD on a CPU, where a wider one would hold more padding.
        voting_width: The rows in a packed batch of graded votes on a CPU, whose cache should hold them.
        preset_optimizer: The optimiser and learning rate of Suriyakumar et al. 2021.
        max_teachers: How many plain teachers a study affords by default.
    """

    name: str
    builder: str
    flat = False
    linear = False
    waveforms = False
    stacked = False
    built_in = True
    width = 32
    pretrained = False
    augments = False
    batch_size = 64
    physical_batch = 64
    private_width = 32
    voting_width = 128
    preset_optimizer: tuple[Literal["sgd", "adam"], float] = ("adam", 1e-3)
    max_teachers = 400

    def input_problems(self, architecture: "Architecture") -> list[str]:
        """Why the model cannot read rows of the architecture's shape."""
        return []

    def plain_defaults(self, architecture: "Architecture", rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=10, learning_rate=2e-3, weight_decay=1e-2)

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        return PrivateDefaults()

    @abstractmethod
    def trained_weights(self, architecture: "Architecture") -> int:
        """Return how many weights gradients move. An estimator has none."""

    @abstractmethod
    def check(self, architecture: "Architecture", weights: Weights) -> None:
        """Raise unless another party's `weights` fit the architecture, and are safe to compute with."""

    def constant_weights(self, architecture: "Architecture", seed: int = 0) -> Weights | None:
        """Return first weights that give logits of 0, or None unless it is `stacked`."""
        return None

    def holds_rows(self, weights: Weights) -> bool:
        """Return whether these are an estimator's training rows, to which it is fitted to predict."""
        return False

    def stored(self, architecture: "Architecture", weights: Weights) -> Weights:
        """Return the weights as a saved student holds them."""
        return weights


class StackedSpec(ModelSpec):
    """A body and then a linear layer named `output`, of which many copies train as one stack.

    It is stored as the arrays that `shapes` names. `body` is the import path of its forward pass.
    """

    builder = "learners.networks.built_in:BuiltIn"
    stacked = True
    body: str

    @abstractmethod
    def body_shapes(self, architecture: "Architecture") -> Shapes:
        """The weights below the output layer, in the order of the forward pass."""

    def shapes(self, architecture: "Architecture") -> Shapes:
        features = architecture.features if self.linear else architecture.width
        return self.body_shapes(architecture) | layer_shapes(
            output=(features, architecture.outputs)
        )

    def initial_weights(self, architecture: "Architecture", seed: int) -> Weights:
        """Uniform within 1/√inputs, as in torch. Biases, and a linear model, start at zero."""
        generator, weights = np.random.default_rng(seed), Weights()
        for name, shape in self.shapes(architecture).items():
            inputs = 3 * shape[0] if len(shape) == 3 else shape[-1]
            bound = 0 if name.endswith(".bias") or self.linear else 1 / math.sqrt(inputs)
            # A decay that starts negative is cut off by its ReLU, and would never learn.
            low = 0 if "decay" in name else -bound
            weights[name] = generator.uniform(low, bound, shape).astype(np.float32)
        return weights

    def constant_weights(self, architecture: "Architecture", seed: int = 0) -> Weights:
        weights = self.initial_weights(architecture, seed)
        weights["output.weight"][:] = 0
        return weights

    def trained_weights(self, architecture: "Architecture") -> int:
        return sum(map(math.prod, self.shapes(architecture).values()))

    def check(self, architecture: "Architecture", weights: Weights) -> None:
        check_weights(weights, self.shapes(architecture), self.name)


class FlatSpec(StackedSpec):
    """A model that reads one vector a record."""

    flat = True
    physical_batch = 2048
    private_width = 128
    voting_width = 1024
    private_learning_rate: float

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        features = architecture.features
        return PrivateDefaults(
            epochs=20,
            learning_rate=self.private_learning_rate * min(1, 200 / features) ** 0.75,
            clip=max(1, math.sqrt(features) / 3.5),
            averaged=0.5,
        )


class Logistic(FlatSpec):
    name = "logistic"
    builder = "learners.networks.built_in:Linear"
    body = "learners.networks.built_in:identity"
    linear = True
    batch_size = 256
    private_learning_rate = 0.013
    preset_optimizer = ("sgd", 0.01)
    max_teachers = 20_000

    def body_shapes(self, architecture: "Architecture") -> Shapes:
        return {}

    def plain_defaults(self, architecture: "Architecture", rows: int) -> PlainDefaults:
        rate = 0.1 / math.sqrt(architecture.features)
        return PlainDefaults(epochs=30, learning_rate=rate, weight_decay=10 / (rows + 100))


LINEAR = Logistic.name


def model_spec(name: str) -> ModelSpec:
    """A built-in model's specification, or else a plug-in's, which need not be installed.

    Example:
        >>> model_spec("mlp").flat, model_spec("mlp").linear, model_spec("tree").built_in
        (True, False, False)
    """
    if name == LINEAR:
        return Logistic()
    spec: ModelSpec = resolve_name("learners.networks.specs:network_spec")(name)
    return spec


def check_weights(weights: Weights, shapes: Shapes, model: str) -> None:
    """Raise unless `weights` has an array of each of `shapes`."""
    raise_problems(
        [
            f"This {model} model needs weights {name!r} of shape {shape}. "
            "Use weights that were trained with the same architecture."
            for name, shape in shapes.items()
            if name not in weights or weights[name].shape != shape
        ][:3]
    )


def layer_shapes(**sizes: tuple[int, int]) -> Shapes:
    """The weight and bias of linear layers, each given as (inputs, outputs)."""
    shapes: Shapes = {}
    for name, (inputs, outputs) in sizes.items():
        shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    return shapes
