"""The specification of each model but the linear one. Nothing here imports torch until it is built."""

import math
from typing import TYPE_CHECKING

from learners.architecture import Architecture
from learners.estimators import TRAINING_SET, Estimator
from learners.specs import (
    FITTED,
    FlatSpec,
    ModelSpec,
    PlainDefaults,
    PrivateDefaults,
    Shapes,
    StackedSpec,
    Weights,
    layer_shapes,
)
from protocols.errors import InputError

if TYPE_CHECKING:
    from learners.networks.network import Network


class Mlp(FlatSpec):
    name = "mlp"
    body = "learners.networks.built_in:mlp"
    width = 64
    private_learning_rate = 6e-3
    max_teachers = 1_000

    def body_shapes(self, architecture: Architecture) -> Shapes:
        return layer_shapes(hidden=(architecture.features, architecture.width))


class GruD(StackedSpec):
    name = "grud"
    body = "learners.networks.grud:grud"
    width = 67
    physical_batch = 160
    voting_width = 640  # Its loop over the hours takes a thousand operations at any width.

    def input_problems(self, architecture: Architecture) -> list[str]:
        channels = architecture.input_shape[-1]
        if (problems := _series_problems(architecture)) or (
            0 < 3 * architecture.variables <= channels
        ):
            return problems
        return [f"grud needs `variables`, at most a third of its {channels} channels."]

    def body_shapes(self, architecture: Architecture) -> Shapes:
        variables, width = architecture.variables, architecture.width
        return {
            "input_decay.weight": (variables,),
            "input_decay.bias": (variables,),
            **layer_shapes(
                state_decay=(variables, width),
                inputs=(architecture.input_shape[1] - variables, 3 * width),
            ),
            "gates.weight": (2 * width, width),
            "candidate.weight": (width, width),
        }

    def private_defaults(self, architecture: Architecture) -> PrivateDefaults:
        return PrivateDefaults(clip=5.0)


class Cnn1d(StackedSpec):
    name = "cnn1d"
    body = "learners.networks.built_in:cnn1d"
    waveforms = True
    physical_batch = 320

    def input_problems(self, architecture: Architecture) -> list[str]:
        return _series_problems(architecture)

    def body_shapes(self, architecture: Architecture) -> Shapes:
        shapes, width = Shapes(), architecture.width
        inputs = {"first": architecture.input_shape[1], "second": width, "third": width}
        for name, channels in inputs.items():
            shapes |= {f"{name}.weight": (channels, 3, width), f"{name}.bias": (width,)}
        return shapes

    def private_defaults(self, architecture: Architecture) -> PrivateDefaults:
        return PrivateDefaults(clip=5.0)


class Cnn(StackedSpec):
    name = "cnn"
    body = "learners.networks.built_in:cnn"
    physical_batch = 320

    def input_problems(self, architecture: Architecture) -> list[str]:
        return _image_problems(architecture, side=16)

    def body_shapes(self, architecture: Architecture) -> Shapes:
        colours, *sides = architecture.input_shape
        cells = math.prod((side // 2 - 6) // 2 for side in sides)
        return layer_shapes(
            first=(64 * colours, 16), second=(16 * 16, 32), hidden=(32 * cells, architecture.width)
        )

    def plain_defaults(self, architecture: Architecture, rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=10, learning_rate=2e-3, weight_decay=1e-4)

    def private_defaults(self, architecture: Architecture) -> PrivateDefaults:
        return PrivateDefaults(epochs=25, steps=900)


class ModuleSpec(ModelSpec):
    """A model whose weights are known only once it is built, which imports torch."""

    def trained_weights(self, architecture: Architecture) -> int:
        return self._built(architecture).trained_weights

    def check(self, architecture: Architecture, weights: Weights) -> None:
        self._built(architecture, weights)

    def _built(
        self, architecture: Architecture, start: Weights | None = None
    ) -> "Network | Estimator":
        from learners.devices import CPU
        from learners.networks.lookup import build

        return build(architecture, CPU, start=start)


class DenseNet(ModuleSpec):
    """Pretrained, and stored as its torch state."""

    name = "densenet121"
    builder = "learners.networks.lookup:build_densenet"
    pretrained = True
    augments = True
    batch_size = 16
    physical_batch = 16
    preset_optimizer = ("adam", 1e-4)

    def input_problems(self, architecture: Architecture) -> list[str]:
        if (problems := _image_problems(architecture, side=32)) or (
            architecture.input_shape[0] in (1, 3)
        ):
            return problems
        return ["densenet121 reads grey or RGB images. Convert them to either."]

    def plain_defaults(self, architecture: Architecture, rows: int) -> PlainDefaults:
        return PlainDefaults(epochs=5, learning_rate=1e-4, weight_decay=0.0, min_steps=30)

    def private_defaults(self, architecture: Architecture) -> PrivateDefaults:
        # Noising and moving 7 million weights costs as much as several patients' gradients.
        return PrivateDefaults(epochs=5, learning_rate=1e-4, min_batch=16)


class Plugin(ModuleSpec):
    """A user's torch module, stored as its state, or estimator, stored by skops."""

    builder = "learners.networks.lookup:build_plugin"
    built_in = False
    private_width = 64

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, architecture: Architecture, weights: Weights) -> None:
        if FITTED in weights:
            raise InputError(
                "A hospital takes no fitted scikit-learn model, since a forged one could read "
                "beyond its record."
            )
        super().check(architecture, weights)

    def holds_rows(self, weights: Weights) -> bool:
        return set(weights) == TRAINING_SET

    def stored(self, architecture: Architecture, weights: Weights) -> Weights:
        if not self.holds_rows(weights):
            return weights
        return Estimator(architecture).stored(weights)


NETWORKS: dict[str, ModelSpec] = {
    spec.name: spec for spec in (Mlp(), GruD(), Cnn1d(), Cnn(), DenseNet())
}


def network_spec(name: str) -> ModelSpec:
    return NETWORKS.get(name) or Plugin(name)


def _series_problems(architecture: Architecture) -> list[str]:
    if len(architecture.input_shape) == 2:
        return []
    return [f"{architecture.name} reads time series. Give events, or choose logistic or mlp."]


def _image_problems(architecture: Architecture, side: int) -> list[str]:
    if len(architecture.input_shape) != 3:
        return [f"{architecture.name} reads images. Give images, or choose logistic or mlp."]
    if min(architecture.input_shape[1:]) < side:
        return [f"{architecture.name} needs images of at least {side}×{side}. Resize them."]
    return []
