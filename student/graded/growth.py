"""Choosing the splines and pairs that a student adds, once its strongest columns are known."""

import math

import numpy as np

from learners.linear.expansion import LARGEST_SCORE, Expansion
from protocols.arrays import Floats
from protocols.records.encode.table import Number, TableEncoding
from student.tuning import Tuning

LEAST_KNOTS = 4
RECORDS_FOR_A_KNOT = 10
CATEGORY_RANGE = 3  # the most that a category's score may span


def choose_expansion(
    encoding: TableEncoding, pool: Floats, weights: Floats, size: int, shift: Floats, tuning: Tuning
) -> Expansion:
    """Return at most `size` new features, for the columns that move the log odds most.

    Args:
        pool: (rows, features).
        weights: (heads, features), the student so far.
        shift: (features,), how far the pool was moved to reach the hospitals' means.
    """
    blocks = encoding.blocks
    spreads = np.array([(pool[:, own] @ weights[:, own].T).std(axis=0) for own in blocks])
    order = [at for at in np.argsort(-spreads.max(axis=1), kind="stable") if spreads[at].any()]
    numbers = [at for at in order if isinstance(encoding.columns[at], Number)]

    # The most columns k for which the k (k − 1) / 2 pairs fit their share.
    paired = order[: (1 + math.isqrt(1 + int(8 * tuning.pairs_share * size))) // 2]
    scores = np.zeros((len(paired), 1 + pool.shape[1]))
    for score, at in zip(scores, paired, strict=True):
        own = blocks[at]
        if at in numbers and pool[:, own.start].std() > 0:
            score[1 + own.start] = 1
        else:
            score[1:][own] = weights[spreads[at].argmax(), own]
        values = pool @ score[1:]
        score[0] = -values.mean()
        span = 2 * LARGEST_SCORE if at in numbers else CATEGORY_RANGE
        score /= max(values.std(), np.ptp(values) / span)

    room, splines = size - math.comb(len(paired), 2), {}
    for done, at in enumerate(numbers):
        allowed = int(np.clip(room // (len(numbers) - done), *tuning.knots))
        most, level = min(allowed, room, len(pool) // RECORDS_FOR_A_KNOT), blocks[at].start
        if most < LEAST_KNOTS:
            break
        if len(knots := _knots(pool[:, level], most, shift[level], tuning)) >= LEAST_KNOTS:
            splines[level], room = knots, room - len(knots)
    splines = dict(sorted(splines.items()))
    return Expansion(splines, scores.astype(np.float32)) if paired[1:] else Expansion(splines)


def _knots(levels: Floats, most: int, shift: float, tuning: Tuning) -> Floats:
    """Return quantiles, in which a value that very many records share counts only once.

    Such a value, as for a gap, lies where it did before the pool's `shift` at the hospitals. A knot
    just beside it would hold few of the pool's records and many of theirs, and a step would overshoot.
    """
    values, counts = np.unique(levels, return_counts=True)
    knots, shares = values, counts / len(levels)
    if len(values) > most:
        dominant = shares > tuning.dominant_share
        places = np.linspace(0, 1, max(most - dominant.sum(), 0))
        spaced = np.quantile(
            values[~dominant], places, weights=counts[~dominant], method="inverted_cdf"
        )
        knots = np.union1d(spaced, values[dominant])
    multiple, widest = tuning.clearance
    clearance = min(multiple * abs(shift), widest)
    for common in values[np.argsort(-shares)[: np.count_nonzero(shares > tuning.common_share)]]:
        if common in knots:
            knots = knots[(knots == common) | (np.abs(knots - common) > clearance)]
    return knots.astype(np.float32)
