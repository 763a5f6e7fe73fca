"""Asking for the products of the strongest columns, so that effects need not trust the pool's."""

import math

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released
from protocols.arrays import Floats, Ints
from protocols.limits import MAX_EFFECT_FEATURES
from protocols.records.encode.table import Number
from protocols.study.methods.graded import ColumnProducts
from protocols.study.totals import Payload
from student.effects.correlations import Products

COLUMNS = (8, 32)  # the least and the most
SIGNAL_FOR_A_COLUMN = 125  # patients times μ, which holds the noise on a correlation to about 0.06
UNCLIPPED_SHARE = 0.8
LEAST_DEVIATION = 0.3  # of a number's level, which a narrow pool may understate


def affordable_columns(facts: Facts) -> int:
    affordable = int(np.clip(facts.patients * facts.mu / SIGNAL_FOR_A_COLUMN, *COLUMNS))
    return min(len(facts.encoding.columns), affordable)


def products_step(facts: Facts, sample: float) -> Shared:
    """Return the step and its share of the stage, if the study can have effects that need it."""
    size = affordable_columns(facts)
    has_effects = facts.task.kind.single and facts.features <= MAX_EFFECT_FEATURES
    if size < 2 or not has_effects or facts.encoding.images or not facts.delta:
        return []
    step = ColumnProducts(columns=size, noise=facts.noise, sample=sample)
    return [(facts.copied(step), facts.tuning.products_share)]


def column_scores(learning: Learning, features: Floats, count: int) -> tuple[Ints, Floats]:
    """Return the student's strongest columns, and (features, columns) weights that standardise each."""
    if not count:
        return np.zeros(0, int), features[:0].T
    encoding = learning.pool.encoder.encoding
    weights = learning.model.rows[-len(learning.study.outcome.heads), 1:]
    strengths, scores = [], np.zeros((features.shape[1], len(encoding.columns)))
    for at, (column, own) in enumerate(zip(encoding.columns, encoding.blocks, strict=True)):
        # A number's score is its level, and a category's is what it adds to the student's logit.
        direction = (
            np.eye(1, own.stop - own.start)[0] if isinstance(column, Number) else weights[own]
        )
        deviation = max(
            (features[:, own] @ direction).std(), LEAST_DEVIATION * np.abs(direction).max()
        )
        scores[own, at] = direction / (deviation or 1)
        strengths.append((features[:, own] @ weights[own]).std())
    columns = np.argsort(strengths)[::-1][:count]
    return columns, scores[:, columns]


def column_products(
    learning: Learning, released: Released, features: Floats, mean: Floats
) -> Products | None:
    """Return the release. `features` are the pool's, and `mean` is about the hospitals' mean."""
    if not (steps := learning.study.steps(ColumnProducts)):
        return None

    def request(step: ColumnProducts, place: int) -> Payload:
        columns, scores = column_scores(learning, features, step.columns)
        centred = (features - features.mean(axis=0)) @ scores
        squares = max(np.quantile(np.square(centred).sum(axis=1), UNCLIPPED_SHARE), step.columns)
        queries = np.vstack([-mean @ scores, scores]) / math.sqrt(squares)
        return Payload({"queries": queries.astype(np.float32), "columns": columns})

    for total in released(steps, request):
        sent, part = total.request.content, total.coverage
        queries = sent["queries"].astype(float)
        return Products(sent["columns"], queries, total.values / part, total.variance / part**2)
    return None
