"""Checking a study against a hospital's records, and approving it. Nothing is sent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protocols.disk.atomic import write_private
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.privacy.secure_sum import Masks
from protocols.records.records import Records
from protocols.records.settings import Sources
from protocols.study.cards import party_problems
from protocols.study.settings import validated
from protocols.study.study import Study
from protocols.study.study_file import study_text
from protocols.transport.terms import client_context
from teacher_node.data_checks import (
    check_models,
    check_records,
    flipped_label,
    leaking_columns,
)
from teacher_node.kernel import policy
from teacher_node.kernel.budget import Budget
from teacher_node.kernel.cohort import Cohort
from teacher_node.site.approved import DATASET, STUDY, approved_studies
from teacher_node.site.dataset import Dataset
from teacher_node.site.folder import Site
from teacher_node.site.patient_ids import changed_patient_column, other_patient_ids


@dataclass(frozen=True, kw_only=True)
class Review:
    """A study that this hospital could approve.

    `spending` is the most by any of its patients, before and after. It is None for a study that is
    approved already, and whose files have only moved.
    """

    site: Site
    study: Study
    dataset: Dataset
    cohort: Cohort
    pin: bytes
    spending: tuple[Budget, Budget] | None

    def approve(self) -> None:
        """Charge the study. Its copy is written first, and counts for nothing until then."""
        site, study = self.site, self.study
        with site.ledger() as ledger:
            if self.spending:
                ledger.check_new(study.id)
            folder = site.study_folder(study.id)
            write_private(folder / STUDY, study_text(study).encode())
            write_private(folder / DATASET, self.dataset.model_dump_json(indent=1).encode())
            if not self.spending:
                return
            policy.approve(
                study,
                self.cohort,
                data=self.pin,
                own_key=site.card.key,
                policy=site.config.policy,
                ledger=ledger,
            )


def dataset_of(site: Site, records: Path, **options: Any) -> Dataset:
    """`options` override site.toml's [files], whose paths start from the hospital's folder."""
    fields = dict(site.config.files.with_paths(site.folder.joinpath))
    fields |= {name: value for name, value in options.items() if value is not None}
    sources = validated(Sources, fields).with_paths(Path.absolute)
    return Dataset(records=records.absolute(), sources=sources, columns=site.config.columns)


def review(
    site: Site, study: Study, dataset: Dataset, *, device: str, observer: Observer
) -> Review:
    """Raises every problem at once: the study's, the records' and the budget's."""
    problems = _study_problems(site, study, device) + changed_patient_column(site, study, dataset)
    try:
        before = dataset.files_hash()
        records = dataset.load(study, observer)
    except InputError as error:
        raise_problems([*problems, str(error)])
        raise
    faults = _data_problems(site, study, records, observer)
    cohort = None if faults else Cohort(records, study, site.secret)
    pin, spending = dataset.pin(records), None
    with site.ledger() as ledger:
        moved = [
            each.approval
            for each in approved_studies(site, ledger)
            if each.approval.fingerprint == study.fingerprint and each.displaced
        ]
        try:
            if moved and moved[0].data != pin:
                problems.append(
                    f"The study was approved on other records than {dataset.records}, or on these "
                    "as read in another way. A study runs on one dataset: give the approved files."
                )
            if not moved:
                ledger.check_new(study.id)
            if cohort and not moved:
                spending = policy.spending(study, cohort, site.config.policy, ledger)
        except InputError as error:
            problems.append(str(error))
    if not pin.startswith(before):
        problems.append(f"{dataset.records} changed while it was being read. Try again.")
    raise_problems(problems + faults)
    assert cohort
    if not 0.5 <= cohort.patients / site.config.patients <= 2:
        observer.notice(
            f"The card declares about {site.config.patients:,} patients, and the records hold "
            f"{cohort.patients:,}. The guarantee holds, but the teachers will be badly sized. "
            "Correct site.toml, run `fedpate site card`, and have the study drafted again."
        )
    return Review(
        site=site, study=study, dataset=dataset, cohort=cohort, pin=pin, spending=spending
    )


def _study_problems(site: Site, study: Study, device: str) -> list[str]:
    card = site.card
    found = policy.objections(study, site.config.policy, card.key) + party_problems(study)
    listed = [each for each in study.hospitals if each.key == card.key]
    if listed and listed != [card]:
        found.append(
            "The roster's entry for this hospital is not its current card. Send the coordinator "
            "the card again."
        )
    keys = [each.key for each in study.hospitals]
    for check in (
        lambda: listed and Masks(site.sum_key, keys, study.fingerprint),
        lambda: study.coordinator and client_context(study.coordinator.authority),
        lambda: check_models(study, device),
    ):
        try:
            check()
        except InputError as error:
            found.append(str(error))
    return found


def _data_problems(site: Site, study: Study, records: Records, observer: Observer) -> list[str]:
    findings = check_records(records, study)
    for doubt in findings.doubts:
        observer.notice(doubt)
    if findings.faults:
        return findings.faults
    both = study.data.model_copy(update={"confirm": study.data.confirm + site.config.confirm})
    suspects = other_patient_ids(site, study, records)
    study = study.model_copy(update={"data": both})
    for doubt in flipped_label(records, study):
        observer.notice(doubt)
    leaks = leaking_columns(records, study)
    if study.cohort.can_single_out:  # which could hang a refusal on one patient
        for text in leaks:
            observer.notice(text)
    else:
        suspects += leaks
    return [
        f"{text} A hospital confirms a column under `confirm` in site.toml." for text in suspects
    ]
