"""Scoring and recalibrating a student on one's own labelled records. Nothing here is private."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.outcomes import Targets
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.fitting import fit_category
from protocols.records.faults import raise_faults
from protocols.records.records import Records
from student.quality.quality import Quality, group_names
from student.student import Student

NOT_SHOWN = "do not show that the student is better than chance. Do not use it until some do."
RAREST_GROUP = 0.01


def evaluate(
    student: Student,
    records: Records,
    *,
    label: str | None = None,
    groups: Sequence[str] = (),
    patient: str | None = None,
    observer: Observer | None = None,
) -> list[Quality]:
    """Return each head's quality on everyone, then on each category of the `groups` columns."""
    records, targets, scores = _scored(student, records, label, observer or Observer())
    patients = pd.factorize(records.ids(patient))[0] if patient else np.arange(len(records))
    members: dict[str, Bools] = {"": np.ones(len(records), bool)}
    for name in groups:
        if group := fit_category(name, records.column(name), ColumnSetting(), RAREST_GROUP):
            places = group.places(records.column(name))
            members |= {each: places == at for at, each in enumerate(group_names(group))}
    task, calibration = student.task, student.description.calibration
    return [
        quality.model_copy(update={"group": name})
        for name, rows in members.items()
        if rows.any()
        for quality in task.evaluate(
            targets[rows],
            task.outputs(list(scores[rows].T), calibration),
            patients[rows],
            calibration,
        )
    ]


def no_better_than_chance(student: Student, qualities: Sequence[Quality]) -> bool:
    """Return whether the student was judged on everyone, and no head clearly beat a guess."""
    key = student.task.measures[0].key
    found = [each.estimates.get(key) for each in qualities if not each.group]
    lows = [each.low for each in found if each]
    return bool(lows) and max(lows) <= student.task.chance


def recalibrate(student: Student, records: Records, *, label: str | None = None) -> Student:
    """Return a student with the same ranking, whose predictions are fitted to these records."""
    records, targets, scores = _scored(student, records, label, Observer())
    calibration = student.task.recalibrate(targets, scores, student.description.calibration)
    guarantee = (
        f"{student.description.provenance.guarantee} It was then recalibrated, without noise, on "
        "local records. The guarantee does not cover those."
    )
    return student.with_description(calibration=calibration).with_provenance(
        guarantee=guarantee, quality=(), quality_source=""
    )


def _scored(
    student: Student, records: Records, label: str | None, observer: Observer
) -> tuple[Records, Targets, Floats]:
    kind, label = student.task.kind, label or student.description.label
    raise_faults(kind.faults(records, label))
    for mistake in kind.mistakes(records, label, (), None).values():
        observer.notice(f"{records.source}: {mistake}")
    labelled, targets = kind.read(records, label)
    if not labelled.any():
        raise InputError(f"{records.source} has no row with a label.")
    if not labelled.all():
        observer.notice(f"{records.source}: {(~labelled).sum():,} rows have no label to score.")
        records = records.take(np.flatnonzero(labelled))
    return records, targets[labelled], student.scores(records, observer)
