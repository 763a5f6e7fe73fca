"""Which columns move the student's score the most."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from learners.specs import LINEAR
from protocols.arrays import Rows
from protocols.records.encode.table import Category
from student.student import Student

MAX_ROWS = 5_000
RIDGE = 0.001


@dataclass(frozen=True)
class Strength:
    """`spread` is the standard deviation, over the pool, of what a column adds to the log odds.

    `sign` says, in words, what in that column raises the probability of `head` the most.
    """

    column: str
    spread: float
    head: str
    sign: str


def strongest_columns(student: Student, pool: Callable[[str], Rows]) -> list[Strength]:
    """Return them strongest first, from the plain linear model that is nearest to the student."""
    columns, model = student.description.encoding.columns, student.model
    if not columns:
        return []
    inputs = pool(LINEAR)
    rows = np.arange(0, len(inputs), math.ceil(len(inputs) / MAX_ROWS))
    features = inputs[rows] - inputs[rows].mean(axis=0)
    scores = model.scores_of(lambda name: pool(name)[rows]) * student.description.calibration.slope
    gram = features.T @ features + RIDGE * len(rows) * np.eye(features.shape[1])
    weights, found = np.linalg.solve(gram, features.T @ scores), []
    for column, own in zip(columns, student.description.encoding.blocks, strict=True):
        spreads = (features[:, own] @ weights[own]).std(axis=0)
        head = int(spreads.argmax())
        contributions = weights[own, head] * features[:, own].std(axis=0)
        unlisted = ["a value that the pool lacks"] * column.buckets
        if isinstance(column, Category):
            names = [name or "missing" for name in column.categories] + unlisted
            sign = (
                names[contributions.argmax()]
                if contributions.max() > 0
                else f"not {names[contributions.argmin()]}"
            )
        else:
            signs = [("lower", "higher")] + [("typical", "extreme")] * column.bend
            signs += [("measured", "missing")] * column.gap + [(f"not {n}", n) for n in unlisted]
            strongest = int(np.abs(contributions).argmax())
            sign = signs[strongest][bool(contributions[strongest] > 0)]
        found.append(Strength(column.name, float(spreads[head]), student.outcome.heads[head], sign))
    return sorted(found, key=lambda each: -each.spread)
