"""`fedpate evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedpate.cli.options import (
    AsGiven,
    FilesFrom,
    SiteFolder,
    StudentFolder,
    named,
    new_record_fields,
    settings_of,
    student_of,
    takes,
)
from fedpate.cli.terminal import Terminal, say

if TYPE_CHECKING:
    from student.quality.quality import Quality


@takes(named("label", "patient", "groups", "thresholds"), new_record_fields)
def evaluate(
    student: StudentFolder,
    records: Annotated[list[Path], Argument(metavar="RECORDS...", help="Labelled records.")],
    *,
    recalibrate: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write a student whose risks fit these records."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    folder: SiteFolder = None,
    as_given: AsGiven = False,
    study: FilesFrom = None,
    **options: Any,
) -> None:
    """Score a student on your own labelled records. Nothing is sent."""
    from protocols.records.loading import Table, load_tables
    from protocols.records.records import Records
    from student import evaluation

    settings = settings_of(None, None, options)
    model = student_of(student, folder, as_given, study, options)
    parts = load_tables(
        [Table(path, "test") for path in records],
        model.description.reading,
        model.sources,
        columns=model.columns,
        observer=Terminal(),
    )
    own, label = Records.joined(parts, ", ".join(map(str, records))), settings.data.label
    quality = evaluation.evaluate(
        model,
        own,
        label=label,
        groups=settings.method.groups,
        patient=settings.data.patient,
        observer=Terminal(),
    )
    show_scores(quality, settings.method.thresholds, as_json=as_json)
    if not as_json and evaluation.no_better_than_chance(model, quality):
        say(f"Warning: These records {evaluation.NOT_SHOWN}", error=True)
    if recalibrate:
        evaluation.recalibrate(model, own, label=label).save(recalibrate)
        say(f"Wrote the recalibrated student to {recalibrate}.", error=as_json)


def show_scores(
    qualities: Sequence["Quality"], thresholds: Sequence[float], *, as_json: bool
) -> None:
    """Print a table of scores, and for everyone together, what each threshold would do."""
    import pandas as pd

    from student.quality.quality import quality_table
    from student.quality.risk_table import decision_rows

    if as_json:
        print(json.dumps([each.flat(thresholds) for each in qualities], indent=1))
        return
    print(pd.DataFrame(quality_table(qualities)).to_string(index=False))
    for each in qualities:
        if thresholds and each.risks and not each.group:
            rows = decision_rows([each.risks.decision(threshold) for threshold in thresholds])
            print(f"\nFor {each.head}:\n{pd.DataFrame(rows).to_string(index=False)}")
