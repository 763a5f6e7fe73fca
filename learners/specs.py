"""Each model's specification: what it reads, its defaults, and how it is built and stored.

Nothing here imports torch. Code that needs it is named by an import path, and loaded on use.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.errors import raise_problems

if TYPE_CHECKING:
    from learners.architecture import Architecture

Weights = dict[str, Floats]
Shapes = dict[str, tuple[int, ...]]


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


class ModelSpec:
    """All that the rest of fedpate knows about a kind of model. These defaults suit any module.

    Attributes:
        flat: It reads one vector a record, with events summarised and images turned into features.
            Otherwise it reads the hourly sequence or the pixels, where the study has them.
        linear: It is one linear layer, so it predicts without torch and has closed-form teachers.
        built_in: fedpate supplies it, so it is known never to mix the rows of a batch.
        builder: The import path of a callable (architecture, device, seed, start) that builds it.
        width: The default size of a hidden layer.
        pretrained: It starts from ImageNet weights, so images are scaled up to what those need.
        augments: It trains on mirrored and rotated images unless the study says otherwise.
        batch_size: The largest batch in training without noise.
        physical_batch: The most rows that go through it at once.
        preset_optimizer: The optimiser and learning rate of Suriyakumar et al. 2021.
        max_teachers: How many plain teachers a study affords by default.
        rank_rounds: The default number of rounds of rank votes.
    """

    name: str
    builder: str
    flat = False
    linear = False
    built_in = True
    width = 32
    pretrained = False
    augments = False
    batch_size = 64
    physical_batch = 64
    preset_optimizer: tuple[Literal["sgd", "adam"], float] = ("adam", 1e-3)
    max_teachers = 400
    rank_rounds = 1

    def input_problems(self, architecture: "Architecture") -> list[str]:
        """Why the model cannot read rows of the architecture's shape."""
        return []

    def plain_defaults(self, architecture: "Architecture", rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=10, learning_rate=2e-3, weight_decay=1e-2)

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        return PrivateDefaults()

    def _series_problems(self, architecture: "Architecture") -> list[str]:
        if len(architecture.input_shape) == 2:
            return []
        return [f"{self.name} reads time series. Give events, or choose logistic or mlp."]

    def _image_problems(self, architecture: "Architecture", side: int) -> list[str]:
        if len(architecture.input_shape) != 3:
            return [f"{self.name} reads images. Give images, or choose logistic or mlp."]
        if min(architecture.input_shape[1:]) < side:
            return [f"{self.name} needs images of at least {side}×{side}. Resize them."]
        return []


class StackedSpec(ModelSpec, ABC):
    """A body and then a linear layer named `output`, of which many copies train as one stack.

    It is stored as the arrays that `shapes` names. `body` is the import path of its forward pass.
    """

    builder = "learners.networks.built_in:BuiltIn"
    body: str

    @abstractmethod
    def body_shapes(self, architecture: "Architecture") -> Shapes:
        """The weights below the output layer, in the order of the forward pass."""

    def shapes(self, architecture: "Architecture") -> Shapes:
        features = architecture.features if self.linear else architecture.width
        return self.body_shapes(architecture) | _layers(output=(features, architecture.outputs))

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


class _FlatSpec(StackedSpec):
    flat = True
    physical_batch = 2048
    private_learning_rate: float

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        features = architecture.features
        return PrivateDefaults(
            epochs=20,
            learning_rate=self.private_learning_rate * min(1, 200 / features) ** 0.75,
            clip=max(1, math.sqrt(features) / 3.5),
            averaged=0.5,
        )


class Logistic(_FlatSpec):
    name = "logistic"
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


class Mlp(_FlatSpec):
    name = "mlp"
    body = "learners.networks.built_in:mlp"
    width = 64
    private_learning_rate = 6e-3
    max_teachers = 1_000
    rank_rounds = 2

    def body_shapes(self, architecture: "Architecture") -> Shapes:
        return _layers(hidden=(architecture.features, architecture.width))


class GruD(StackedSpec):
    name = "grud"
    body = "learners.networks.grud:grud"
    width = 67
    physical_batch = 160

    def input_problems(self, architecture: "Architecture") -> list[str]:
        channels = architecture.input_shape[-1]
        if (problems := self._series_problems(architecture)) or (
            0 < 3 * architecture.variables <= channels
        ):
            return problems
        return [f"grud needs `variables`, at most a third of its {channels} channels."]

    def body_shapes(self, architecture: "Architecture") -> Shapes:
        variables, width = architecture.variables, architecture.width
        return {
            "input_decay.weight": (variables,),
            "input_decay.bias": (variables,),
            **_layers(
                state_decay=(variables, width),
                inputs=(architecture.input_shape[1] - variables, 3 * width),
            ),
            "gates.weight": (2 * width, width),
            "candidate.weight": (width, width),
        }

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        return PrivateDefaults(clip=5.0)


class Cnn1d(StackedSpec):
    name = "cnn1d"
    body = "learners.networks.built_in:cnn1d"
    physical_batch = 320

    def input_problems(self, architecture: "Architecture") -> list[str]:
        return self._series_problems(architecture)

    def body_shapes(self, architecture: "Architecture") -> Shapes:
        shapes, width = Shapes(), architecture.width
        inputs = {"first": architecture.input_shape[1], "second": width, "third": width}
        for name, channels in inputs.items():
            shapes |= {f"{name}.weight": (channels, 3, width), f"{name}.bias": (width,)}
        return shapes

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        return PrivateDefaults(clip=5.0)


class Cnn(StackedSpec):
    name = "cnn"
    body = "learners.networks.built_in:cnn"
    physical_batch = 320

    def input_problems(self, architecture: "Architecture") -> list[str]:
        return self._image_problems(architecture, side=16)

    def body_shapes(self, architecture: "Architecture") -> Shapes:
        colours, *sides = architecture.input_shape
        cells = math.prod((side // 2 - 6) // 2 for side in sides)
        return _layers(
            first=(64 * colours, 16), second=(16 * 16, 32), hidden=(32 * cells, architecture.width)
        )

    def plain_defaults(self, architecture: "Architecture", rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=10, learning_rate=2e-3, weight_decay=1e-4)

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        return PrivateDefaults(epochs=25, steps=900)


class DenseNet(ModelSpec):
    """Pretrained, and stored as its torch state."""

    name = "densenet121"
    builder = "learners.networks.densenet:build"
    pretrained = True
    augments = True
    batch_size = 16
    physical_batch = 16
    preset_optimizer = ("adam", 1e-4)

    def input_problems(self, architecture: "Architecture") -> list[str]:
        if (problems := self._image_problems(architecture, side=32)) or (
            architecture.input_shape[0] in (1, 3)
        ):
            return problems
        return ["densenet121 reads grey or RGB images. Convert them to either."]

    def plain_defaults(self, architecture: "Architecture", rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=5, learning_rate=1e-4, weight_decay=0.0, min_steps=30)

    def private_defaults(self, architecture: "Architecture") -> PrivateDefaults:
        # Noising and moving 7 million weights costs as much as several patients' gradients.
        return PrivateDefaults(epochs=5, learning_rate=1e-4, min_batch=16)


class Plugin(ModelSpec):
    """A user's torch module, stored as its state, or estimator, stored by skops."""

    builder = "learners.networks.lookup:build_plugin"
    built_in = False

    def __init__(self, name: str) -> None:
        self.name = name


BUILT_IN_MODELS: dict[str, ModelSpec] = {
    spec.name: spec for spec in (Logistic(), Mlp(), GruD(), Cnn1d(), Cnn(), DenseNet())
}
LINEAR = Logistic.name


def model_spec(name: str) -> ModelSpec:
    """A built-in model's specification, or else a plug-in's, which need not be installed.

    Example:
        >>> model_spec("mlp").flat, model_spec("mlp").linear, model_spec("tree").built_in
        (True, False, False)
    """
    return BUILT_IN_MODELS.get(name) or Plugin(name)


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


def _layers(**sizes: tuple[int, int]) -> Shapes:
    """The weight and bias of linear layers, each given as (inputs, outputs)."""
    shapes: Shapes = {}
    for name, (inputs, outputs) in sizes.items():
        shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    return shapes
