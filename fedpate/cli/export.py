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
    out: Annotated[Path, Option(metavar="FILE", help="A new file.")],
    kind: Annotated[
        str | None,
        Option("--format", metavar="sql|onnx", help="Default: onnx for a .onnx file, or else sql."),
    ] = None,
    dialect: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The database: sqlite, duckdb, postgres, mysql, tsql, oracle, snowflake or "
            "bigquery. By default, the SQL suits the first two.",
        ),
    ] = None,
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
    done = api.export(model, out, format=kind, dialect=dialect, keep=keep or (), check=check)
    say(
        f"Wrote {out}, which gives {', '.join(done.outputs)}. On {done.records:,} records"
        f"{', in its form for DuckDB,' if dialect else ''} it differs from `fedpate predict` by at "
        f"most {done.difference:.0e}."
    )
    if done.underived:
        say(f"It cannot compute these derived columns, so give them: {', '.join(done.underived)}.")
