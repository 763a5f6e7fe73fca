"""The Python API. Wherever a table is taken, a DataFrame or a file's path will do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from numpy.typing import ArrayLike, NDArray

from protocols.observer import Warner
from protocols.records.loading import Events
from protocols.records.records import Records, Source
from protocols.study.settings import Settings
from student.student import Student

if TYPE_CHECKING:
    from aggregator.results.run import Run
    from simulations.comparison.results import Results
    from simulations.splitting import Given
    from student.export.checked import Export


def simulate(
    records: "Given | None" = None,
    *,
    pool: Source | None = None,
    test: Source | None = None,
    events: Events | None = None,
    study: Path | str | None = None,
    out: Path | str | None = None,
    **options: Any,
) -> "Run":
    """Run a whole study on this machine, and return its student, labels and privacy record.

    Args:
        records: The labelled records: one table, or a list or dict with one for each hospital.
        pool: Unlabeled records. Without them, some patients are set aside.
        test: Labelled records to score the student on.
        events: Measurements over time: a table, a folder, or a list of them.
        study: A study.toml to take settings from.
        out: A new folder for the run. Without it, nothing is written.
        **options: Any setting in docs/settings.md. They override the `study` file.

    Example:
        >>> run = simulate(records, label="died", patient="patient", epsilon=3)
        >>> run.privacy.epsilon <= 3, run.student
        (True, Student(logistic, label='died'))
    """
    from protocols.disk.atomic import check_free
    from protocols.study.study_file import settings_from
    from simulations.preparing import prepare
    from simulations.running import run_simulation

    if out is not None:
        check_free(Path(out))
    given = events if isinstance(events, list | tuple) else [events]
    if all(isinstance(each, str | Path) for each in given):  # so that study.toml names them
        options["events"] = given
    settings, observer = settings_from(study, **options), Warner()
    run = run_simulation(
        prepare(settings, observer, records=records, pool=pool, test=test, events=events), observer
    )
    if out is not None:
        run.save(out)
    return run


def compare(
    records: "Given | None" = None,
    *,
    pool: Source | None = None,
    test: Source | None = None,
    events: Events | None = None,
    study: Path | str | None = None,
    out: Path | str | None = None,
    **options: Any,
) -> "Results":
    """Train every arm on the same splits, and audit it. The results are not private.

    The arguments are those of `simulate`. `options` also take those of `fedpate compare`, and
    `epsilon` may be a list. With `out`, the report is written there and an interrupted call resumes.
    Jobs run on the active joblib backend.

    Example:
        >>> few = {"seeds": 1, "arms": "fedpate", "skip": ["rarity", "size", "influence", "canary"]}
        >>> results = compare(records, label="died", patient="patient", epsilon=3, jobs=1, **few)
        >>> sorted(results.summary("utility", "auroc").arm)
        ['fedpate', 'pooled']
    """
    from protocols.study.study_file import settings_from
    from simulations.comparison.options import Options
    from simulations.comparison.running import run_comparison

    own, rest = Options.taken_from(options)
    settings, folder = settings_from(study, **rest), None if out is None else Path(out)
    return run_comparison(
        settings, own, Warner(), records=records, pool=pool, test=test, events=events, out=folder
    )


def image_records(images: ArrayLike, **columns: ArrayLike) -> Records:
    """Images in memory as records, with a column for each further array, as in a .npz.

    Args:
        images: Of shape (records, height, width), or with an axis of colours.
        **columns: One value a record, such as `labels` or `patient`.

    Example:
        >>> import numpy as np
        >>> len(image_records(np.zeros((3, 28, 28), np.uint8), labels=[0, 1, 0]))
        3
    """
    return Records.of_arrays({"images": images, **columns}, "The images")


def array_records(arrays: ArrayLike, **columns: ArrayLike) -> Records:
    """Waveforms, volumes or vectors as records, with a column for each further array, as in a .npz.

    Args:
        arrays: Numbers of shape (records, ...), with NaN for a gap. A plug-in gets them as they are.
        **columns: One value a record, such as `labels` or `patient`.

    Example:
        >>> import numpy as np
        >>> len(array_records(np.zeros((3, 12, 500)), labels=[0, 1, 0]))
        3
    """
    return Records.of_arrays({"arrays": arrays, **columns}, "The arrays")


def load_student(
    folder: Path | str, *, site: Path | str | Literal[False] | None = None, **options: Any
) -> Student:
    """Open a student's folder, or the run's folder that holds it.

    With `site`, a hospital's folder, the student reads records through the mappings in its
    site.toml. Where a folder with mappings is at hand, `site` must name it or be False. `options`
    are those of `fedpate predict`, such as `join`, `decimal` and `missing`.

    Example:
        >>> load_student("run/student").predict_proba(new_records).shape
        (50, 2)
    """
    from fedpate.local_student import local_student

    return local_student(Student.load(folder), site=site, **options)


def evaluate(
    student: Student,
    records: Source,
    *,
    label: str | None = None,
    groups: Sequence[str] = (),
    thresholds: Sequence[float] = (),
    patient: str | None = None,
    events: Events | None = None,
) -> pd.DataFrame:
    """Score a student on labelled records: a row for each class, overall and in each group.

    Args:
        student: The student to score.
        records: Labelled records. Nothing about them is sent anywhere.
        label: Their column of outcomes. By default, the one that the student predicts.
        groups: Columns for each of whose categories a row is added.
        thresholds: Risks at each of which sensitivity, specificity, PPV and NPV are added.
        patient: The column of patient ids, so that intervals allow for repeated patients.
        events: The records' measurements over time, if the study had some.

    Example:
        >>> len(evaluate(load_student("run"), records, groups=["sex"]))
        3
    """
    from student import evaluation

    thresholds = Settings().with_options(thresholds=thresholds).method.thresholds
    quality = evaluation.evaluate(
        student,
        student.read(records, role="test", events=events, observer=Warner()),
        label=label,
        groups=groups,
        patient=patient,
        observer=Warner(),
    )
    return pd.DataFrame([each.flat(thresholds) for each in quality])


def recalibrate(
    student: Student, records: Source, *, label: str | None = None, events: Events | None = None
) -> Student:
    """A student with the same ranking, whose risks fit these labelled records.

    The arguments are those of `evaluate`. The new calibration is not differentially private.

    Example:
        >>> recalibrate(load_student("run"), records).save("recalibrated")
    """
    from student import evaluation

    return evaluation.recalibrate(
        student, student.read(records, role="test", events=events, observer=Warner()), label=label
    )


def fit_student(
    run: Path | str,
    *,
    model: str,
    pool: Source | None = None,
    events: Events | None = None,
    device: str = "auto",
    seed: int = 0,
) -> Student:
    """Another student from the labels in a run's folder, at no privacy cost.

    Args:
        run: A run's folder.
        model: The new student's model: a built-in's name, or a plug-in's.
        pool: Unlabeled records to learn on. By default, the run's own.
        events: That pool's measurements over time.
        device: auto, cpu or cuda.
        seed: Fixes the first weights and the order of rows.

    Example:
        >>> fit_student("run", model="mlp")
        Student(mlp, label='died')
    """
    from student.training.fitting import refit

    records = None if pool is None else Student.load(run).read(pool, events=events)
    return refit(Path(run), model=model, pool=records, device=device, seed=seed)


def export(
    student: Student,
    out: Path | str,
    *,
    format: str | None = None,
    dialect: str | None = None,
    keep: Sequence[str] = (),
    check: Source | None = None,
    events: Events | None = None,
) -> "Export":
    """Write a student as SQL or ONNX, after checking that it agrees with `predictions` to 0.001.

    Args:
        student: The student. A hospital's mappings that it was loaded with are exported too.
        out: A new file.
        format: "sql", for one SELECT from a table named `records`, or "onnx". By default, "onnx"
            if `out` ends in .onnx, and otherwise "sql".
        dialect: The database, such as "postgres". By default, the SQL suits SQLite and DuckDB.
        keep: Columns for the SQL to copy, such as an id.
        check: Records to check it on, besides the made-up ones.
        events: Those records' measurements over time.

    Example:
        >>> export(load_student("run"), "risk.sql", keep=["patient"]).outputs
        ('p_0', 'p_1')
    """
    from student.export import checked

    records = None if check is None else _unmapped(student, check, events)
    return checked.export(
        student, Path(out), kind=format, dialect=dialect, keep=keep, records=records
    )


def onnx_inputs(
    student: Student, model: Path | str, records: Source, *, events: Events | None = None
) -> dict[str, NDArray[Any]]:
    """The arrays that onnxruntime needs to run the student's exported `model` on these records."""
    from student.export import checked

    return checked.onnx_inputs(student, Path(model), _unmapped(student, records, events))


def _unmapped(student: Student, records: Source, events: Events | None) -> Records:
    """The records under their own names, codes and units, but for the id that joins their events."""
    patient = student.description.reading.patient
    ids = {name: local for name, local in student.columns.items() if name == patient}
    return replace(student, columns=ids).read(records, events=events)
