"""Features that let a linear model bend and interact, made from the features that it already has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np

from learners.architecture import Weights
from learners.linear.fixed_point import on_grid, snapped_weights
from protocols.arrays import Floats, Ints
from protocols.knots import Knots

LARGEST_SCORE = 3.0
PAIR_SCALE = 0.5


@dataclass(frozen=True)
class Expansion:
    """Linear splines of single features, and products of pairs of scores.

    Attributes:
        splines: Rising knots for some features, by the feature's place. Each knot adds a feature
            that is 1 at that knot and falls to 0 at its neighbours.
        scores: (scores, 1 + features) weights, with the intercept first. Each pair of scores,
            limited to ±3, adds half its product as a feature, in the order of `np.triu_indices`.
    """

    splines: dict[int, Floats] = field(default_factory=dict)
    scores: Floats = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    @classmethod
    def from_arrays(cls, arrays: Weights) -> Self:
        """Read it from among a model's weights. Without its arrays, it adds nothing."""
        found = (re.fullmatch(r"spline\.([0-9]{1,6})", name) for name in arrays)
        names = sorted((int(match[1]), match[0]) for match in found if match)
        splines = {place: arrays[name] for place, name in names}
        return cls(splines, arrays["pairs"]) if "pairs" in arrays else cls(splines)

    def arrays(self) -> Weights:
        splines = {f"spline.{place}": knots for place, knots in self.splines.items()}
        return splines | ({"pairs": self.scores} if self.pairs else {})

    @property
    def pairs(self) -> int:
        return len(self.scores) * (len(self.scores) - 1) // 2

    @property
    def size(self) -> int:
        """How many features it adds."""
        return sum(map(len, self.splines.values())) + self.pairs

    def names(self, features: Sequence[str]) -> list[str]:
        """Return a name for each added feature, given those of the features before them."""
        near = [f"{features[at]} near {k:.3f}" for at, knots in self.splines.items() for k in knots]
        leading = (
            [features[at] for at in np.abs(self.scores[:, 1:]).argmax(1)] if self.pairs else []
        )
        return near + [f"{one} × {other}" for one, other in combinations(leading, 2)]

    def fits(self, features: int) -> bool:
        """Whether it is well formed, for rows of that many features."""
        return all(
            0 <= place < features
            and knots.ndim == 1
            and len(knots) > 1
            and (knots[1:] > knots[:-1]).all()
            for place, knots in self.splines.items()
        ) and (self.scores.shape == (0, 0) or self.scores.shape[1:] == (features + 1,))

    def design(self, features: Floats) -> Floats:
        """Return float64 rows of a 1, the `features` and the added ones, all on the exact grid.

        They are in column-major order, and are made fastest from features that are too.
        """
        rows, first = len(features), 1 + features.shape[1]
        design = np.empty((first + self.size, rows))
        design[0], design[1:first], design[first : len(design) - self.pairs] = 1, features.T, 0
        if self.splines:
            along, knots = design[1 + np.array(list(self.splines))], self._knots.flat
            cells = self._knots.locate(along)
            along -= knots.take(cells, mode="wrap")
            along /= np.diff(knots).take(cells, mode="wrap")
            on_grid(along)
            cells *= rows
            cells += first * rows + np.arange(rows)
            design.ravel()[cells], design.ravel()[cells + rows] = 1 - along, along
        if self.pairs:
            read, weights = self._scoring
            scores = weights @ design[read]
            scores.clip(-LARGEST_SCORE, LARGEST_SCORE, out=scores)
            pairs, done = design[-self.pairs :], 0
            for at, score in enumerate(PAIR_SCALE * scores[:-1], 1):
                np.multiply(score, scores[at:], out=pairs[done : (done := done + len(scores) - at)])
            on_grid(pairs)
        return design.T

    @cached_property
    def _scoring(self) -> tuple[Ints, Floats]:
        """The few places in a row that the scores read, and their weights on the exact grid."""
        read = np.flatnonzero(self.scores.any(axis=0))
        return read, snapped_weights(self.scores[:, read])

    @cached_property
    def _knots(self) -> Knots:
        return Knots(list(self.splines.values()))
