"""From a step and its request to the work that reads the records, and bounds what they add.

A handler checks a request against public facts, and refuses it or returns its work. No record is
touched until that is called, and from then on no patient's values can make it fail.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from protocols.arrays import Ints
from protocols.privacy.noise import Entropy
from protocols.study.request import Request
from protocols.study.steps import Step
from protocols.study.study import Hospital, Study
from teacher_node.kernel.clipping import exact_sum
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.parts import Parts, PrivateTeachers


@dataclass(frozen=True)
class Context:
    """One hospital at one release. `trained` holds the weights of its DP-SGD teachers, if any."""

    study: Study
    hospital: Hospital
    cohort: Cohort
    device: str
    entropy: Entropy
    trained: bytes | None = None

    def place(self, rows: Ints) -> Ints:
        """Return the place on the roster of each row's hospital, or one place for them all."""
        return np.array([[each.name for each in self.study.hospitals].index(self.hospital.name)])


@dataclass(frozen=True)
class Result:
    """The exact `total`, in the step's shape, and any `teachers` to keep for later releases."""

    total: Ints
    teachers: bytes | None = None


Work = Callable[[], Parts]
Handler = Callable[[Step, Request, Context], Work]


def bounded_work(
    handler: Handler, step: Step, request: Request, context: Context
) -> Callable[[], Result]:
    """Return the handler's work, with its parts summed as the step is charged."""
    work, cohort = handler(step, request, context), context.cohort

    @np.errstate(all="ignore")  # A warning would tell of a patient's values.
    def bounded() -> Result:
        parts = work()
        total = exact_sum(step, parts, cohort.asked(step), cohort.patient)
        return Result(total, parts.weights if isinstance(parts, PrivateTeachers) else None)

    return bounded
