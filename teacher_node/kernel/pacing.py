"""Holding a reply back, so that its time does not tell whom a study has selected.

A study's formulas can narrow a cohort to one patient or none, and training on one takes longer than
training on none. So the same work is first timed on the hospital's whole file, or on the sample of it
that the step asks. No formula can change that, and no cohort exceeds it. The reply leaves at a power
of two of seconds, well after that.
"""

import math
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

#: The reply waits this many times the rehearsal: for it, for the real work, and for a busy machine.
MARGIN = 2.5
MIN_SECONDS = 0.25


def paced(work: Callable[[], Result], rehearsal: Callable[[], object]) -> Result:
    """Return `work()`, or raise its error, at a moment set by the time that `rehearsal` takes."""
    started = time.monotonic()
    rehearsal()
    due = max(MIN_SECONDS, MARGIN * (time.monotonic() - started))
    try:
        return work()
    finally:
        taken = time.monotonic() - started
        time.sleep(2 ** math.ceil(math.log2(max(due, taken))) - taken)
