"""Faults in a hospital's records. They are found before approval, and stay at the hospital."""

import numpy as np

from learners.encoder import Encoder
from learners.specs import StackedSpec, model_spec
from protocols.errors import InputError
from protocols.limits import MIN_TO_COMPARE
from protocols.records.check.drift import CheckResult
from protocols.records.check.mistakes import leaks, repeated_ids
from protocols.records.images.backbones import PRETRAINED
from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.study.settings import Data
from protocols.study.study import Study
from student.tasks import task_of


def check_records(records: Records, study: Study) -> CheckResult:
    """Every cell, label, id and column that the study could not use as it stands.

    Nothing that a formula computes or selects is a fault, or a refusal could answer a question.
    """
    found, derived = CheckResult(), list(study.cohort.derive)
    cohort, records = records, records.unfiltered or records
    given = tuple(c for c in study.encoding.columns if not matching([c.name], derived))

    def cells() -> None:
        own = Encoder(study.encoding.model_copy(update={"columns": given})).check(records)
        # Records made from events hold only what the study's codes have selected.
        (found.doubts if study.cohort.from_events else found.faults).extend(own.faults)
        found.doubts += own.doubts

    def labels() -> None:
        made = study.cohort.from_events  # Then only those who enter the cohort have a label.
        task, own = task_of(study.outcome), cohort if made else records
        labelled, _ = task.read(own, study.label)
        found.doubts += [f"{records.source}: {each}" for each in task.doubts(own, study.label)]
        computed = made or matching([study.label, *study.outcome.columns], derived)
        if not labelled.any() and not computed:
            found.faults.append(f"{records.source} has no row with a label.")
        elif not labelled.all():
            found.doubts.append(
                f"{records.source}: {(~labelled).sum():,} rows have no label, and are left out."
            )

    def columns() -> None:
        for group in study.groups:
            records.column(group.name)
        if study.data.patient:
            records.ids(study.data.patient)

    for check in (cells, labels, columns):
        try:
            check()
        except InputError as error:
            found.faults.append(str(error))
    return found


def flipped_label(records: Records, study: Study) -> list[str]:
    """A doubt if most records have the event. Nothing public says more of how often it should."""
    if not study.outcome.binary or matching([study.label], study.data.confirm):
        return []
    labelled, truth = task_of(study.outcome).read(records, study.label)
    if labelled.sum() < MIN_TO_COMPARE or (share := truth[labelled].mean()) <= 0.5:
        return []
    no, yes = study.outcome.classes
    return [
        f"{records.source}: {share:.0%} of the records have the event, {study.label} = {yes}. If "
        f"this hospital's label is flipped, swap {no!r} and {yes!r} with `codes` under "
        f"[columns.{study.label}] in site.toml. If it is right, list it under `confirm` there."
    ]


def check_models(study: Study, device: str) -> None:
    """Try the study's models on made-up rows. After approval, one that fails must do so in silence."""
    models = {
        study.student_model: False,
        study.method.teacher_model: study.method.teachers == "dp-sgd",
    }
    untried = [name for name in models if not isinstance(model_spec(name), StackedSpec)]
    images = study.encoding.images
    pretrained = sorted({images.backbone, *images.pins} & set(PRETRAINED)) if images else []
    if not (untried or pretrained or device == "cuda"):
        return  # without importing torch
    from learners.devices import choose_device
    from learners.images.backbones import frozen_backbone
    from learners.training import check_model

    where, encoder = choose_device(device), Encoder(study.encoding)
    for name in pretrained:
        frozen_backbone(name, images.pins.get(name) if images else None, where)
    for name in untried:
        check_model(encoder.architecture(name, study.outcome), private=models[name], device=where)


def leaking_columns(records: Records, study: Study) -> list[str]:
    """For records that `check_records` has passed."""
    labelled, truth = task_of(study.outcome).read(records, study.label)
    if not labelled.any():
        return []
    table = study.encoding.select(study.encoding.table(records), records.source)
    suspects = [c for c in study.encoding.columns if not matching([c.name], study.data.confirm)]
    events = task_of(study.outcome).events(truth[labelled])
    return leaks(
        suspects, table if labelled.all() else table.iloc[np.flatnonzero(labelled)], events
    )


def unnamed_patient_ids(records: Records, data: Data) -> list[str]:
    """Ignoring such a column does not help: the rows would still belong to the same patients."""
    if data.patient:
        return []
    names = [
        str(name) for name in records.without(data.label, data.duration, data.site).table.columns
    ]
    known = matching(names, data.confirm)
    return repeated_ids(records.table, [name for name in names if name not in known])
