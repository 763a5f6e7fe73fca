"""student.json: everything about a student but its weights."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from learners.architecture import Architecture
from protocols.formats import Kind, Stored
from protocols.frozen import Frozen
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.records.settings import Reading
from student.calibration import Calibration
from student.quality.quality import Quality


class Provenance(Frozen):
    """Where a student came from, as far as its user needs to know."""

    study: str
    hospitals: int
    patients: int
    guarantee: str
    notes: tuple[str, ...] = ()
    quality: tuple[Quality, ...] = ()
    quality_source: str = ""


class Description(Stored):
    """How records become inputs, which model scores them, and how scores become predictions.

    In a file, `weights_sha256` lists the digests of the weights files that belong with it. A
    scikit-learn student has two: its fitted model, and the rows that hospitals fit it to. Students
    that release 0.2 or an earlier one saved have none.
    """

    kind: ClassVar[Kind] = "student"
    label: str
    outcome: Outcome
    calibration: Calibration
    architecture: Architecture
    provenance: Provenance
    reading: Reading = Field(default_factory=lambda: Reading(kind="table"))
    encoding: Encoding
    weights_sha256: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _a_curve_for_each_head(self) -> Self:
        own = self.calibration
        curves = own.centre, own.intercept, own.slope, own.bend, own.threshold
        if set(map(len, curves)) != {len(self.outcome.heads)}:
            raise ValueError("the calibration does not fit the outcome")
        return self
