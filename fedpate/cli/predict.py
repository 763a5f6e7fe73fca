"""`fedpate predict`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpate.cli.options import (
    AsGiven,
    FilesFrom,
    SiteFolder,
    StudentFolder,
    new_record_fields,
    student_of,
    takes,
)
from fedpate.cli.terminal import Terminal, say
from protocols.errors import InputError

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
