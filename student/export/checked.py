"""Exporting a student. What is written has been run, and has agreed with `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from learners.specs import LINEAR
from protocols.disk.atomic import replacing
from protocols.errors import InputError
from protocols.records import cells
from protocols.records.encode.study import hourly_of, pictures_of
from protocols.records.encode.tokens import Codes
from protocols.records.loading import in_terms_of
from protocols.records.read.headers import select
from protocols.records.records import Records
from student.export.computation import (
    ARRAY,
    IMAGE,
    SEQUENCE,
    Computation,
    Inputs,
    computation,
    linear_part,
)
from student.export.dialects import CODE, CODES, DIALECTS, SHARED, TABLE
from student.export.probes import made_up_records
from student.export.sql import to_sql
from student.student import Student

FORMATS = ("sql", "onnx")
TOLERANCE = 1e-3
MAX_CHECKED_ROWS, MAX_CHECKED_IMAGES = 20_000, 64


@dataclass(frozen=True)
class Export:
    """What was written, and how it was checked.

    Attributes:
        inputs: The columns that it reads.
        outputs: The columns that it gives.
        underived: The inputs that the study derives by a formula which the export does not hold.
        records: How many records it was checked on.
        difference: Its largest difference from `predict` on those.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    underived: tuple[str, ...]
    records: int
    difference: float


def export(
    student: Student,
    out: Path,
    *,
    kind: str | None = None,
    dialect: str | None = None,
    keep: Sequence[str] = (),
    records: Records | None = None,
) -> Export:
    """Write the student to a new file, once it agrees with `predict` on made-up records.

    `records` are checked as well. They are as this machine stores them, before any mapping. Whatever
    the `dialect`, the check runs DuckDB's form of the query.
    """
    if kind is None:
        kind = "onnx" if out.suffix.casefold() == ".onnx" else "sql"
    _check_request(student, out, kind, dialect, keep)
    computed = computation(student, joins=kind == "sql")
    if clash := {name.casefold() for name in keep} & {name.casefold() for name in computed.outputs}:
        raise InputError(f"--keep {min(clash)} has the name of a column that the query computes.")
    if kind == "sql":
        written = to_sql(computed, DIALECTS[dialect] if dialect else SHARED, keep).encode()
    else:
        written = _onnx(student, computed)
    encoding = student.description.encoding
    most = MAX_CHECKED_IMAGES if encoding.images or encoding.arrays else MAX_CHECKED_ROWS
    checked = [made_up_records(computed.inputs)]
    checked += [records.take(np.arange(min(len(records), most)))] if records else []
    largest = 0.0
    for given in checked:
        read = in_terms_of(given, student.description.reading, student.columns)
        table = input_table(computed.inputs, given, read)
        if kind == "sql":
            table, codes = _with_codes(table, computed, read)
            found = _run_sql(to_sql(computed, SHARED, keep), table, codes, keep)
        else:
            found = _run_onnx(written, table, _tensors(student, read))
        largest = max(largest, _difference(found[list(computed.outputs)], student, read))
    with replacing(out) as draft:
        draft.write_bytes(written)
    inputs, rows = computed.inputs, sum(map(len, checked))
    return Export((*inputs.columns,), (*computed.outputs,), (*inputs.underived,), rows, largest)


def onnx_inputs(student: Student, model: Path, given: Records) -> dict[str, NDArray[Any]]:
    """Return what an exported `model` reads of the records, which are as this machine has them."""
    read = in_terms_of(given, student.description.reading, student.columns)
    encoding, inputs = student.description.encoding, Inputs(student)
    for column in encoding.columns:
        inputs.features(column, np.zeros(len(column.kinds), bool))
    session = _session(model.read_bytes())
    return _feed(session, input_table(inputs, given, read), _tensors(student, read))


def input_table(inputs: Inputs, given: Records, read: Records) -> pd.DataFrame:
    """Return the export's columns: raw ones from the records as `given`, and the rest as `read`."""
    encoding = inputs.student.description.encoding
    made = {*inputs.underived, *encoding.summaries, *encoding.scores}
    raw = select(given.table, [name for name in inputs.columns if name not in made], given.source)
    whole = inputs.student.encoder.table(read)
    rest = select(whole, [name for name in inputs.columns if name in made], given.source)
    return pd.concat([raw, rest], axis="columns")


def _check_request(
    student: Student, out: Path, kind: str, dialect: str | None, keep: Sequence[str]
) -> None:
    description = student.description
    if kind not in FORMATS:
        raise InputError(f"There is no format {kind!r}. Choose {' or '.join(FORMATS)}.")
    if dialect and kind != "sql":
        raise InputError("--dialect is for --format sql.")
    if dialect and dialect not in DIALECTS:
        raise InputError(f"There is no dialect {dialect!r}. Choose from {', '.join(DIALECTS)}.")
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out; nothing was changed.")
    dense = description.encoding.images or description.encoding.arrays
    if kind == "sql" and (dense or not linear_part(student.model)):
        what = description.encoding.kind if dense else description.architecture.name
        raise InputError(
            f"SQL is for a {LINEAR} student on a table, and not for {what}. Use --format onnx."
        )
    if kind == "sql" and (tokens := description.encoding.tokens) and tokens.texts:
        raise InputError("SQL cannot read notes as the student does. Use `fedpate predict`.")
    if kind == "onnx" and keep:
        raise InputError(
            "--keep is for SQL. An ONNX model gives its rows in the order of its input."
        )
    if kind == "onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("ONNX needs an optional extra: pip install 'fedpate[onnx]'")


def _onnx(student: Student, computed: Computation) -> bytes:
    from student.export.onnx_model import to_onnx

    description = student.description
    metadata = {
        "label": description.label,
        "study": description.provenance.study,
        "privacy": description.provenance.guarantee,
        "operating_point": student.task.operating_point(description.calibration),
    }
    return to_onnx(computed, metadata)


def _tensors(student: Student, records: Records) -> dict[str, NDArray[np.float32]]:
    encoding, rows = student.description.encoding, np.arange(len(records))
    if encoding.images:
        return {IMAGE: encoding.images.rows(pictures_of(records))[rows]}
    if encoding.arrays and not student.description.architecture.spec.flat:
        return {ARRAY: student.encoder.inputs(records, student.description.architecture.name)[rows]}
    if encoding.events and not student.description.architecture.spec.flat:
        return {SEQUENCE: encoding.events.channels(hourly_of(records), np.zeros((len(rows), 0)))}
    return {}


def _with_codes(
    table: pd.DataFrame, computed: Computation, records: Records
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table with an id for each row, and the table of their codes, if SQL reads one."""
    tokens, record = computed.inputs.student.description.encoding.tokens, computed.record
    for source in tokens.sources if tokens else ():
        if isinstance(source, Codes):
            (named,) = Codes().named(records)
            rows, places = named.weights.nonzero()
            names = pd.Series(named.names, dtype="str").str.removeprefix(source.start)
            codes = pd.DataFrame({record: rows, CODE: names.array.take(places)})
            return table.assign(**{record: np.arange(len(table))}), codes
    return table, pd.DataFrame(columns=[CODE])


def _run_sql(
    query: str, table: pd.DataFrame, codes: pd.DataFrame, keep: Sequence[str]
) -> pd.DataFrame:
    import duckdb

    present = {name.casefold() for name in table.columns}
    table = table.assign(**{name: 0 for name in keep if name.casefold() not in present})
    try:
        with duckdb.connect() as database:
            # On a wide table, planning takes far longer than running the few rows does.
            database.execute("PRAGMA disable_optimizer").fetchall()
            return database.register(TABLE, table).register(CODES, codes).execute(query).df()
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The SQL does not run, so nothing was written: {cause}") from None


def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _feed(
    session: Any, table: pd.DataFrame, tensors: dict[str, NDArray[np.float32]]
) -> dict[str, NDArray[Any]]:
    def values(entry: Any) -> NDArray[Any]:
        name = entry.name if entry.name in table else entry.name.removesuffix(" (input)")
        if len(entry.shape) > 1:
            return tensors[name]
        if entry.type == "tensor(string)":
            return np.array(table[name].astype("str").fillna(""), object)
        return cells.numbers_or_truths(table[name])

    return {entry.name: values(entry) for entry in session.get_inputs()}


def _run_onnx(
    model: bytes, table: pd.DataFrame, tensors: dict[str, NDArray[np.float32]]
) -> pd.DataFrame:
    session = _session(model)
    found = session.run(None, _feed(session, table, tensors))
    return pd.DataFrame({e.name: own for e, own in zip(session.get_outputs(), found, strict=True)})


def _difference(found: pd.DataFrame, student: Student, records: Records) -> float:
    """Return the largest difference from `predict`, or raise if it is past the tolerance."""
    scores = student.model.scores_of(partial(student.encoder.inputs, records))
    expected = student.task.predictions(scores, student.description.calibration)[found.columns]
    ours, wanted = found.to_numpy(float), expected.to_numpy(float)
    differences = np.nan_to_num(np.abs(ours - wanted), nan=np.inf)
    row, column = np.unravel_index(differences.argmax(), differences.shape)
    if differences[row, column] > TOLERANCE:
        raise InputError(
            f"{records.source}: for record {row + 1:,} the export gives {found.columns[column]} = "
            f"{ours[row, column]:.6g}, but `predict` gives {wanted[row, column]:.6g}. "
            "Nothing was written. docs/export.md lists the spellings that an export cannot read."
        )
    return float(differences.max())
