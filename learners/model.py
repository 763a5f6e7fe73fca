"""A model with its weights. A linear one predicts with numpy alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from learners.architecture import Architecture, Weights
from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snapped_weights
from learners.specs import LINEAR
from protocols.arrays import Floats, Rows
from protocols.batches import LEAST_ROWS_AT_ONCE
from protocols.errors import InputError
from protocols.study.request import nested, section
from protocols.threads import threaded_map

BATCH_VALUES = 2**20
BASE, SHARE = "linear", "correction/share"

Inputs = Callable[[str], Rows]
"""Some records' inputs for a model's name."""


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: Weights

    @classmethod
    def linear(
        cls, architecture: Architecture, rows: Floats, expansion: Expansion | None = None
    ) -> Self:
        """Return it from a row for each output, or one for two classes, with the intercept first.

        With an `expansion`, each row goes on with the weights of the features that it adds.
        """
        rows = np.pad(rows, ((architecture.outputs - len(rows), 0), (0, 0))).astype(np.float32)
        weights = {"output.weight": rows[:, 1:], "output.bias": rows[:, 0]}
        return cls(architecture, weights | (expansion.arrays() if expansion else {}))

    def check(self) -> None:
        """Raise unless another party's weights are finite and fit the model, but for any `base`."""
        kind, arrays = self.architecture, self.weights.values()
        if not (arrays and all(a.dtype.kind in "fiub" and np.isfinite(a).all() for a in arrays)):
            raise InputError(f"The weights of this {kind.name} model are not finite numbers.")
        if self.is_linear:
            single = all(each.dtype == np.float32 for each in arrays)
            if not (single and self.expansion.fits(kind.features)):
                raise InputError(f"The splines and pairs of this {kind.name} model do not fit it.")
            kind = kind.model_copy(update={"input_shape": (kind.features + self.expansion.size,)})
        kind.spec.check(kind, self.weights)

    @property
    def is_linear(self) -> bool:
        return self.architecture.spec.linear

    @property
    def rows(self) -> Floats:
        """A linear model's weights: a row for each output, with the intercept first."""
        return np.column_stack([self.weights["output.bias"], self.weights["output.weight"]])

    @cached_property
    def expansion(self) -> Expansion:
        """The features that a linear model adds to those that it reads."""
        return Expansion.from_arrays(self.weights)

    @property
    def base(self) -> "Model | None":
        """The linear student that a network corrects, if it has one."""
        if self.is_linear or not (weights := section(self.weights, BASE)):
            return None
        features = weights["output.weight"].shape[1] - Expansion.from_arrays(weights).size
        linear = {"name": LINEAR, "input_shape": (features,), "variables": 0, "hidden": None}
        return Model(self.architecture.model_copy(update=linear), weights)

    @property
    def share(self) -> float:
        """How much of a network's logits is added to those of its `base`."""
        return float(self.weights[SHARE][0])

    def correcting(self, base: "Model", share: float) -> Self:
        """Return the model whose logits are the linear `base`'s, plus `share` times this one's."""
        kept = {SHARE: np.array([share], np.float32)}
        return replace(self, weights=self.weights | nested(BASE, base.weights) | kept)

    def scores(self, inputs: Rows, device: str = "auto") -> Floats:
        """Return `scores_of` for a model that reads its records in one form only."""
        return self.scores_of(lambda _: inputs, device)

    def scores_of(self, inputs: Inputs, device: str = "auto") -> Floats:
        """Return (records, heads): each head's score before calibration, such as its log odds."""
        logits = self.combined(lambda part: part.logits(inputs(part.architecture.name), device))
        return self.architecture.link.head_scores(logits)

    def combined(self, logits_of: Callable[["Model"], Floats]) -> Floats:
        """Return the whole model's logits, given a way to get those of each part alone."""
        if not (base := self.base):
            return logits_of(self)
        return logits_of(base) + self.share * logits_of(self) if self.share else logits_of(base)

    def logits(self, inputs: Rows, device: str = "auto") -> Floats:
        """Return (records, outputs), without those of any `base`."""
        if self.is_linear:
            rows, design = snapped_weights(self.rows).T, self.expansion.design
            height = max(LEAST_ROWS_AT_ONCE, BATCH_VALUES // len(rows))
            parts = np.array_split(np.arange(len(inputs)), len(inputs) // height + 1)
            return np.concatenate(threaded_map(lambda part: design(inputs[part]) @ rows, parts))
        from learners.devices import choose_device
        from learners.prediction import predict_logits

        return predict_logits(self.architecture, self.weights, inputs, device=choose_device(device))
