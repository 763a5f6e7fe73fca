"""A hospital takes the student and the report from a coordinator that need not be honest."""

import html
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from learners.encoder import Encoder
from learners.specs import FITTED
from protocols.disk.atomic import new_folder
from protocols.disk.storage import storage_errors
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.encode.study import Encoding
from protocols.records.writing import write_csv
from protocols.study.request import RefusedError
from protocols.study.results import PRIVACY, REPORT, TABLES, UNFITTED, unpack_results
from protocols.study.study import Study
from student.evaluation import evaluate
from student.quality.quality import Quality
from student.student import Student
from teacher_node.handlers.checks import checked_student
from teacher_node.kernel.cohort import Cohort
from teacher_node.site.approved import Approved
from teacher_node.site.folder import Site

#: The frame can run no script and send no form, and neither page can fetch anything.
SANDBOX = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta http-equiv="x-dns-prefetch-control" content="off">
<title>The coordinator's report</title>
<iframe sandbox title="The coordinator's report" srcdoc="{}"
  style="position: fixed; inset: 0; width: 100%; height: 100%; border: 0"></iframe>
</html>
"""


def take_results(approved: Approved, message: bytes) -> None:
    """Check and keep a study's results, and close the study. The first that pass are kept."""
    study = approved.study()
    if not approved.results.exists():
        with (
            storage_errors(approved.folder),
            tempfile.TemporaryDirectory(dir=approved.folder) as scratch,
        ):
            unpack_results(message, sent := Path(scratch))
            try:
                student = Student.load(sent)
                privacy = json.dumps(json.loads((sent / PRIVACY).read_bytes()), indent=1)
                report = (sent / REPORT).read_text("utf-8")
                tables = {
                    name: pd.read_csv(sent / name, dtype=str, na_filter=False)
                    for name in TABLES
                    if (sent / name).exists()
                }
            except (ValueError, RecursionError):  # Its text would be the coordinator's to choose.
                raise InputError("The results hold a file that cannot be read.") from None
            _check(student, study)
            with new_folder(approved.results) as draft:
                student.save(draft / "student")
                (draft / PRIVACY).write_text(privacy, "utf-8")
                (draft / REPORT).write_text(SANDBOX.format(html.escape(report)), "utf-8")
                for name, table in tables.items():  # Written afresh, so that no cell is a formula.
                    write_csv(draft / name, [table])
    if approved.state == "open":
        approved.finish()


def score_at_home(
    site: Site, approved: Approved, groups: Sequence[str], observer: Observer
) -> list[Quality]:
    """Return the student's exact quality on this hospital's held-out patients. Nothing is sent."""
    study = approved.study()
    if not approved.results.exists():
        raise InputError(
            f"Study {study.id[:8]} has sent no student yet. If it has finished, get a copy of its "
            "folder and use `fedpate site receive`."
        )
    cohort = Cohort(approved.records(study), study, site.secret)
    records = cohort.records
    if cohort.held_out.any():
        records = records.take(np.flatnonzero(cohort.held_out))
    else:
        observer.notice(
            "No patient here was held out, so these are the patients that the student learnt from, "
            "and the scores may flatter it. A study holds some out with --validation."
        )
    student, groups = Student.load(approved.results), groups or study.method.groups
    return evaluate(student, records, groups=groups, patient=study.data.patient, observer=observer)


def _check(student: Student, study: Study) -> None:
    """Whatever decides which columns are read, or which code is run, must be as approved."""
    found = student.description
    agrees = {
        "id": found.provenance.study == study.id,
        "outcome": (found.label, found.outcome) == (study.label, study.outcome),
        "columns": (found.reading, _inputs(found.encoding))
        == (study.reading, _inputs(study.encoding)),
        "model": found.architecture
        == Encoder(study.encoding).architecture(study.student_model, study.outcome),
    }
    if wrong := [name for name, holds in agrees.items() if not holds]:
        raise InputError(
            f"The student does not fit the approved study: see its {', '.join(wrong)}."
        )
    if FITTED in student.weights:
        raise InputError(
            "A hospital takes no fitted scikit-learn model, since a forged one could read beyond "
            f"its record. Ask for a copy of the run's folder that has {UNFITTED}."
        )
    try:
        model = checked_student(
            student.weights, study.student_model, student.encoder, study.outcome
        )
    except RefusedError:
        raise InputError("The student's weights are not finite, or do not fit its model.") from None
    if model.architecture.spec.holds_rows(model.weights):
        try:
            model.logits(np.zeros((1, *model.architecture.input_shape), np.float32))
        except Exception:  # Its text could be the coordinator's to choose.
            raise InputError(
                f"This hospital's {study.student_model!r} cannot be fitted to the student's rows. "
                "Check that the coordinator has the same plug-in."
            ) from None


def _inputs(encoding: Encoding) -> object:
    """What is read of a record. The study may have moved a number column's knots."""
    names = [column.name for column in encoding.columns]
    return names, encoding.events, encoding.images, encoding.arrays, encoding.tokens
