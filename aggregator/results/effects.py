"""effects.csv: each column's adjusted effect, with a 95% interval. It costs no further privacy."""

import math

import numpy as np
import pandas as pd
from scipy import special

from aggregator.learning import Learning
from aggregator.results.adjusting import adjusted_contrasts
from protocols.errors import InputError
from protocols.study.methods.graded import GradedVotes
from student.effects.terms import moves
from student.marginals import Marginal

COLUMNS = ["column", "from", "to", "estimate", "lower", "upper", "note"]
MAX_FEATURES = 1_000
LEAST_ROUNDS = 3
WIDEST = math.log(10)  # half an interval, in the logits
MAX_PRIOR_SHARE = 0.1  # of an effect's prior variance, that may be left
TOO_NOISY = "Cannot be estimated: too few patients for this budget, or other columns say the same."
ONE_VALUE = "Cannot be estimated: the pool has too few different values."


def effects_table(learning: Learning) -> pd.DataFrame | None:
    """Return a row for each move, with a note in place of the figures that cannot be had.

    A study without columns, or without a pool, has no table.
    """
    columns, pool = learning.pool.encoder.encoding.columns, learning.pool.values
    if not (columns and len(pool)):
        return None
    shown = list(pool.T)
    if learning.pool.synthetic is not None:  # The table must not quote a pool that is not shared.
        shown = [Marginal.of(column, np.zeros(0)).values for column in columns]
    asked = [moves(*each) for each in zip(columns, shown, strict=True)]
    count = sum(map(len, asked))
    figures = np.full((count, 3), np.nan)
    try:
        _check_study(learning)
        found, freedom = adjusted_contrasts(learning, asked)
    except InputError as why:
        notes = [f"Cannot be estimated: {why}."] * count
    else:
        half = special.stdtrit(freedom, 0.975) * np.sqrt(found.variances)
        known = (half < WIDEST) & (found.variances < MAX_PRIOR_SHARE * found.prior_variances)
        ends = found.values[known, None] + half[known, None] * [0, -1, 1]
        figures[known] = learning.task.effect_sizes(ends, learning.calibration)
        notes = ["" if each else TOO_NOISY for each in known]
    rows, results = [], zip(figures, notes, strict=True)
    for column, own in zip(columns, asked, strict=True):
        for move, (three, note) in zip(own, results, strict=False):
            rows.append(
                (column.name, move.start, move.end, *(float(f"{x:.5g}") for x in three), note)
            )
        if not own:
            rows.append((column.name, "", "", np.nan, np.nan, np.nan, ONE_VALUE))
    return pd.DataFrame(rows, columns=COLUMNS)


def _check_study(learning: Learning) -> None:
    """Raise the reason, if the study can have no effects at all."""
    study, rounds = learning.study, [each.request.release for each in learning.rounds]
    found = {
        "this kind of outcome has no measure of effect": not learning.task.effect_name,
        "the outcome has several classes or findings. Pick one with --positive": (
            len(study.outcome.heads) > 1
        ),
        "effects cannot be adjusted for images": study.encoding.images,
        "only the default method, graded votes for the linear student, gives effects": not (
            set(rounds) <= study.steps(GradedVotes).keys()
        ),
        f"effects need {LEAST_ROUNDS} rounds or more": len(rounds) < LEAST_ROUNDS,
        "the counts of outcomes were lost": not any(
            each.edges.size for each in learning.count_tables
        ),
        f"the columns make over {MAX_FEATURES:,} features. Choose some with --features": (
            len(study.encoding.names) > MAX_FEATURES
        ),
    }
    for why, met in found.items():
        if met:
            raise InputError(why)
