"""What a model is, apart from its weights. Imports no torch."""

import math
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from learners.links import Binary, Link, Sigmoids, Softmax
from learners.specs import ModelSpec, model_spec
from learners.specs import Weights as Weights
from protocols.errors import raise_problems
from protocols.frozen import Frozen

MAX_BATCH_VALUES = 2**22


class Architecture(Frozen):
    """A built-in or plug-in model's name, and the shapes that it works on.

    `input_shape` is one row's: (features,), (hours, channels) or (colours, height, width). The
    channels of a time series are `variables` values, as many measured flags, as many times since
    the last measurement, and then the static features. `outputs` counts the classes, two or more,
    or the findings if `multi_label`.

    Example:
        >>> Architecture(name="grud", input_shape=(48, 3 * 37 + 5), variables=37, outputs=2).width
        67
    """

    name: str
    input_shape: tuple[PositiveInt, ...]
    outputs: PositiveInt
    multi_label: bool = False
    variables: NonNegativeInt = 0
    hidden: PositiveInt | None = None

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.name)

    @property
    def link(self) -> Link:
        """How the outputs combine. Ask it, and never test `multi_label`, which is only stored."""
        if self.multi_label:
            return Sigmoids(self.outputs)
        return Binary(2) if self.outputs == 2 else Softmax(self.outputs)

    @property
    def features(self) -> int:
        """How many numbers a row holds."""
        return math.prod(self.input_shape)

    @property
    def width(self) -> int:
        """The units in a hidden layer."""
        return self.hidden or self.spec.width

    @property
    def physical_batch(self) -> int:
        """How many rows go through the model at once: fewer than usual if they are large."""
        return min(self.spec.physical_batch, max(16, MAX_BATCH_VALUES // self.features))

    @model_validator(mode="after")
    def _suits_its_input(self) -> Self:
        problems = self.spec.input_problems(self)
        if self.outputs < 2 and not self.multi_label:
            problems.append("A model needs at least two classes.")
        raise_problems(problems)
        return self
