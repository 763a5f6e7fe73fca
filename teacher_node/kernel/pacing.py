"""Holding a reply back, so that its time does not tell of the records.

A study's formulas can narrow a cohort to one patient or none, and training on one takes longer than
training on none. So the same work is first timed on made-up rows of the hospital's declared size.
The reply leaves at a power of two of seconds, well after that.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd

from learners.encoder import Encoder
from protocols.arrays import Ints
from protocols.outcomes import outcome_kind
from protocols.privacy.noise import Entropy
from protocols.study.steps import Step
from protocols.study.study import Study
from teacher_node.kernel.cohort import Cohort

log = logging.getLogger(__name__)

Value = TypeVar("Value")

#: The reply waits this many times the rehearsal: for it, and for a cohort of up to twice its size.
MARGIN = 3
MIN_SECONDS = 0.25
MIN_PATIENTS = 32
MAX_ROWS_EACH = 4  # A study cannot make a hospital rehearse more, unless it states its own `rows`.
#: The rows of a few more patients. A network takes a batch for each of these sizes that it meets.
FREQUENT_ATTENDERS = (2, 4, 8, 16)


def paced(work: Callable[[], Value], rehearsal: Callable[[], object]) -> Value:
    """Return `work()`, or raise its error, at a moment set by the time that `rehearsal` takes."""
    started = time.monotonic()
    rehearsal()
    due = max(MIN_SECONDS, MARGIN * (time.monotonic() - started))
    try:
        return work()
    finally:
        taken = time.monotonic() - started
        time.sleep(_power_of_two(max(due, taken)) - taken)
        if taken > _power_of_two(due):
            log.warning(
                "A reply was later than its public time, which tells of the records. If this "
                "machine was not busy, raise `rows` in site.toml, or withdraw from the study."
            )


def _power_of_two(seconds: float) -> float:
    return 2.0 ** math.ceil(math.log2(seconds))


class _MadeUp(Cohort):
    made_up = True

    def asked(self, step: Step) -> Ints:
        """However small a step's sample is, the rehearsal reads some rows."""
        return np.union1d(super().asked(step), np.arange(MIN_PATIENTS))


def made_up_cohort(study: Study, entropy: Entropy, *, patients: int, rows: int) -> Cohort:
    """Return a cohort of at least these sizes, from public facts and a secret `entropy` alone."""
    kind = outcome_kind(study.outcome)
    generator, patients = entropy.stream("made-up rows"), max(patients, MIN_PATIENTS)
    rows = max(rows, patients * min(study.data.most_rows or 1, MAX_ROWS_EACH))
    attenders = patients + np.arange(len(FREQUENT_ATTENDERS))
    ids = np.r_[np.arange(rows) % patients, attenders.repeat(FREQUENT_ATTENDERS)]
    columns = {
        group.name: pd.Series(generator.choice(group.categories, len(ids)))
        for group in study.groups
    }
    if study.data.patient:
        columns[study.data.patient] = pd.Series(ids)
    records = Encoder(study.encoding).made_up(len(ids), generator, columns)
    even = kind.flat_baseline()
    truth = kind.sample(np.tile(kind.first_logits(even), (len(ids), 1)), even, generator)
    return _MadeUp(records, study, entropy, truth=truth)
