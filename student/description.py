"""Everything about a student but its weights: student.json, and the model card."""

import re
from typing import ClassVar, Self

from pydantic import Field, model_validator

from learners.architecture import Architecture
from protocols.formats import Kind, Stored
from protocols.frozen import Frozen
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.records.settings import Reading
from student.calibration import Calibration
from student.quality.quality import Quality, quality_table
from student.tasks import task_of


class Provenance(Frozen):
    """Where a student came from, as far as its user needs to know.

    `population` says in words to whom its predictions are calibrated, and `population_notes` which
    of the study's figures cover other hospitals. If the study trained nothing, it only
    `recalibrates` an earlier student or a score.
    """

    study: str
    recalibrates: str = ""
    hospitals: int
    patients: int
    population: str = ""
    population_notes: tuple[str, ...] = ()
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


def model_card(student: Description) -> str:
    """Return MODEL_CARD.md, which says the same for a person to read."""
    origin, task = student.provenance, task_of(student.outcome)
    whom = (
        origin.population or f"about {origin.patients:,} patients at {origin.hospitals} hospitals"
    )
    tokens = student.encoding.tokens
    made, guarantee = "trained it on the noisy votes of teachers", origin.guarantee
    if origin.recalibrates:
        made = f"recalibrated {_text(origin.recalibrates)} to make it"
        guarantee += (
            " This covers the recalibration and the scores, and not how the model was made."
        )
    lines = [
        f"# Model card: {_text(student.label)}",
        "",
        f"A {_text(task.model_text(student.architecture.name))} model that predicts "
        f"{_text(task.outcome_text(student.label))}. fedpate {made}, in study {_text(origin.study)}. "
        f"It describes {_text(whom)}.",
        *map(_text, origin.population_notes),
        "\n## Privacy\n",
        _text(guarantee),
        "\n## Operating point\n",
        _text(task.operating_point(student.calibration)),
        "\n## Quality\n",
        *_quality(student),
        "\n## Inputs\n",
        ", ".join(_text(column.name) for column in student.encoding.columns),
        *([f"\nA score is made from {_text(tokens.described)}."] if tokens else []),
        "\n## Limits\n",
        *(f"- {_text(note)}" for note in origin.notes),
        "- It has learnt associations at these hospitals, not causes. It is not a certified medical "
        "device.",
        "- Privacy noise costs small groups and rare outcomes the most. Before use, score it on your "
        "own patients with `fedpate evaluate --group`, and recalibrate it if the risks are off.",
    ]
    return "\n".join(lines) + "\n"


def _quality(student: Description) -> list[str]:
    if not student.provenance.quality:
        return ["It was not scored on labelled records."]
    table = quality_table(student.provenance.quality)
    rows = [[_text(name) for name in table[0]], ["---"] * len(table[0])]
    rows += [[_text(cell) for cell in row.values()] for row in table]
    source = f"{_text(student.provenance.quality_source)} Brackets hold 95% intervals."
    return [source, "", *(f"| {' | '.join(row)} |" for row in rows)]


def _text(text: str) -> str:
    """Users' text, with everything that Markdown or HTML would act on escaped."""
    return re.sub(r"([\\`*_\[\]<>|&#!~])", r"\\\1", " ".join(text.split()))
