"""The model card in a student's folder."""

import re

from student.description import Description
from student.quality.quality import quality_table
from student.tasks import task_of


def model_card(student: Description) -> str:
    origin, task = student.provenance, task_of(student.outcome)
    lines = [
        f"# Model card: {_text(student.label)}",
        "",
        f"A {_text(task.model_text(student.architecture.name))} model that predicts "
        f"{_text(task.outcome_text(student.label))}. fedpate trained it on the noisy votes of "
        f"teachers at {origin.hospitals} hospitals, with about {origin.patients:,} patients, in "
        f"study {_text(origin.study)}.",
        "\n## Privacy\n",
        _text(origin.guarantee),
        "\n## Operating point\n",
        _text(task.operating_point(student.calibration)),
        "\n## Quality\n",
        *_quality(student),
        "\n## Inputs\n",
        ", ".join(_text(column.name) for column in student.encoding.columns),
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
