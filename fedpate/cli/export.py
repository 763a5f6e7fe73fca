"""`fedpate export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import (
    AsGiven,
    FilesFrom,
    SiteFolder,
    StudentFolder,
    new_record_fields,
    student_of,
    takes,
)
from fedpate.cli.terminal import say


@takes(new_record_fields)
def export(
    student: StudentFolder,
    *,
    kind: Annotated[str, Option("--format", metavar="sql|onnx", help="What to write.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new file.")],
    keep: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column for the SQL to copy, such as an id. Repeatable."),
    ] = None,
    check: Annotated[
        Path | None, Option(metavar="RECORDS", help="Your own records, to check the export on too.")
    ] = None,
    folder: SiteFolder = None,
    as_given: AsGiven = False,
    study: FilesFrom = None,
    **options: Any,
) -> None:
    """Write a student as SQL or ONNX. Its encoding and calibration are inside."""
    from fedpate import api

    model = student_of(student, folder, as_given, study, options)
    done = api.export(model, out, format=kind, keep=keep or (), check=check)
    say(
        f"Wrote {out}, which gives {', '.join(done.outputs)}. On {done.records:,} records it "
        f"differs from `fedpate predict` by at most {done.difference:.0e}."
    )
    if done.underived:
        say(f"It cannot compute these derived columns, so give them: {', '.join(done.underived)}.")
