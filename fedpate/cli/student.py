"""The commands that take a student: `predict`, `evaluate`, `export` and `student fit`."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedpate.cli.options import (
    AsGiven,
    AsJson,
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
from protocols.errors import InputError

if TYPE_CHECKING:
    from student.quality.quality import Quality

LAST_COLUMN = re.compile(r"prediction|upper|risk_[\d.]+")


@takes(new_record_fields)
def predict(
    student: StudentFolder,
    records: Annotated[Path, Argument(metavar="RECORDS", help="The records to predict for.")],
    *,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to copy, such as an id. Repeatable.")
    ] = None,
    folder: SiteFolder = None,
    as_given: AsGiven = False,
    study: FilesFrom = None,
    **options: Any,
) -> None:
    """Write a prediction for each record. It is a risk for each class or horizon, or a number."""
    import pandas as pd

    from protocols.disk.atomic import replacing
    from protocols.records.read.files import read_chunks
    from protocols.records.read.headers import select
    from protocols.records.writing import beside, write_csv

    model = student_of(student, folder, as_given, study, options)
    terminal = Terminal()
    sizes = list[int]()
    _check_replaceable(out, records)
    # A plain table goes piece by piece. Events and images are streamed as they are read.
    plain = model.description.encoding.kind == "table" and not model.sources.join
    patient = model.description.reading.patient
    parts = read_chunks(records, model.sources, id_column=patient) if plain else [records]

    def chunks() -> Iterator[pd.DataFrame]:
        for given in parts:
            part = model.read(given, name=str(records), observer=terminal)
            kept = select(part.table, keep or [], str(records))
            # One piece's warnings will do.
            scores = model.scores(part, None if sizes else terminal)
            yield beside(kept, model.task.predictions(scores, model.description.calibration))
            sizes.append(len(part))

    with replacing(out) as draft:
        write_csv(draft, chunks())
    say(f"Wrote {sum(sizes):,} predictions to {out}.")


def _check_replaceable(out: Path, records: Path) -> None:
    """Earlier predictions may be replaced. Nothing else may."""
    from protocols.records.read.files import read_chunks

    if out.name.lower().endswith((".parquet", ".xlsx")):
        raise InputError("Predictions are written as CSV. Give --out a name that ends in .csv.")
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    try:
        earlier = not out.samefile(records) and LAST_COLUMN.fullmatch(
            next(read_chunks(out)).columns[-1]
        )
    except InputError:
        earlier = False
    if not earlier or out.name == "labelled_pool.csv":
        raise InputError(f"{out} already exists. Choose another --out; nothing was changed.")


@takes(named("label", "patient", "groups", "thresholds"), new_record_fields)
def evaluate(
    student: StudentFolder,
    records: Annotated[list[Path], Argument(metavar="RECORDS...", help="Labelled records.")],
    *,
    recalibrate: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write a student whose risks fit these records."),
    ] = None,
    as_json: AsJson = False,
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


@takes(named("device", "seed"), new_record_fields, seed="Fixes the first weights. Default: 0.")
def fit(
    run: Annotated[Path, Argument(metavar="DIR", help="A run's folder.")],
    *,
    model: Annotated[
        str, Option("--student-model", "--model", metavar="NAME", help="The new student's model.")
    ] = "logistic",
    pool: Annotated[
        Path | None, Option(metavar="FILE", help="Unlabeled records. Default: the run's pool.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder. Default: DIR/student-NAME.")
    ] = None,
    **options: Any,
) -> None:
    """Teach another kind of model to give a run's risks. It costs no privacy."""
    from protocols.disk.atomic import check_free
    from student.training.fitting import refit

    settings, out = settings_of(None, None, options), out or run / f"student-{model}"
    check_free(out)
    records = student_of(run, None, True, None, options).read(pool) if pool else None
    running = settings.running
    refit(run, model=model, pool=records, device=running.device, seed=running.seed or 0).save(out)
    say(f"Wrote the student to {out}. It cost no privacy, and has the run's guarantee.")
