"""An array as a few hundred numbers, for the models that read one vector a record.

Some say what lies where: the mean of each cell of a grid. The rest say what occurs anywhere, at
each scale of a pyramid (Burt and Adelson 1983): the highest and lowest value, and the size of the
detail that the next scale loses. Operations are elementwise, or run along one record's own
contiguous values, so a record's summaries have the same bits beside any others.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from protocols.arrays import Floats

STATISTICS = ("highest", "lowest", "detail")
MAX_GROUPS = 16  # With more channels, neighbours share their summaries.
MAX_SCALES = 7
SHORTEST_SIDE = 4  # A shorter one is not halved.


@dataclass(frozen=True)
class Summaries:
    """Maps (records, `channels`, *`sides`) scores to (records, `names`)."""

    channels: int
    sides: tuple[int, ...]
    cells: tuple[int, ...]

    @cached_property
    def names(self) -> list[str]:
        """Channels and places count from 1. A scale of 4 looks at one place in four."""
        groups = _spans("channel", self.channels, self._groups) if self.channels > 1 else ["array"]
        spans = (
            _spans("", side, cells) for side, cells in zip(self.sides, self.cells, strict=True)
        )
        places = [",".join(each) for each in product(*spans)]
        means = [f"{group} (at{place})" for group in groups for place in places]
        if self.channels > 1:
            groups = [*groups, "all channels"]
        return means + [
            f"{group} ({what} at scale {2**scale})"
            for scale, what, group in product(range(self._scales), STATISTICS, groups)
        ]

    def __call__(self, scores: Floats) -> Floats:
        means = _means(scores, 1, self._groups)
        for axis, cells in enumerate(self.cells, 2):
            means = _means(means, axis, cells)
        found = [means.reshape(len(scores), -1)]
        if self.channels > 1:
            scores = np.concatenate([scores, _means(scores, 1, 1)], 1)
        for _ in range(self._scales):
            smooth, halved = scores, [slice(None)] * scores.ndim
            for axis in range(2, scores.ndim):
                if scores.shape[axis] >= SHORTEST_SIDE:
                    smooth, halved[axis] = _blurred(smooth, axis), slice(None, None, 2)
            flat = (*scores.shape[:2], math.prod(scores.shape[2:]))
            values = np.ascontiguousarray(scores).reshape(flat)
            detail = np.subtract(scores, smooth, order="C").reshape(flat)
            size = np.sqrt(np.square(detail, out=detail).sum(2) / np.float32(flat[2]))
            for each in (values.max(2), values.min(2), size):
                found += [
                    _means(each[:, : self.channels], 1, self._groups),
                    each[:, self.channels :],
                ]
            scores = np.ascontiguousarray(smooth[tuple(halved)])
        return np.concatenate(found, 1)

    @property
    def _groups(self) -> int:
        return min(self.channels, MAX_GROUPS)

    @property
    def _scales(self) -> int:
        return min(MAX_SCALES, (max(self.sides) // SHORTEST_SIDE).bit_length())


def _edges(length: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * length // parts


def _spans(word: str, length: int, parts: int) -> list[str]:
    edges = _edges(length, parts)
    return [
        f"{word} {last}" if first + 1 == last else f"{word} {first + 1}-{last}"
        for first, last in pairwise(edges)
    ]


def _means(values: Floats, axis: int, parts: int) -> Floats:
    """Return the mean of each of `parts` nearly equal runs along an axis, added in one fixed order."""
    if parts == values.shape[axis]:
        return values
    edges, values = _edges(values.shape[axis], parts), np.moveaxis(values, axis, -1)
    lengths = np.diff(edges)
    total = values[..., edges[:-1]]
    for step in range(1, lengths.max()):
        total += values[..., np.minimum(edges[:-1] + step, edges[1:] - 1)] * (step < lengths)
    total /= lengths.astype(np.float32)
    return np.moveaxis(total, -1, axis)


def _blurred(values: Floats, axis: int) -> Floats:
    """Return the binomial average (1, 2, 1) / 4 along an axis, whose ends are repeated."""
    values = np.moveaxis(values, axis, -1)
    total = values + values
    total[..., 1:] += values[..., :-1]
    total[..., :-1] += values[..., 1:]
    total[..., 0] += values[..., 0]
    total[..., -1] += values[..., -1]
    total *= 0.25
    return np.moveaxis(total, -1, axis)
