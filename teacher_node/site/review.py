"""Checking a study against a hospital's records, and approving it. Nothing is sent."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from protocols.disk.atomic import write_private
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.outcomes import outcome_kind
from protocols.privacy.secure_sum import Masks
from protocols.records.encode.token_fitting import relative_length
from protocols.records.faults import Fault
from protocols.records.loading import View
from protocols.records.read.headers import folded, matching
from protocols.records.records import Records, patient_numbers
from protocols.records.settings import Sources
from protocols.study.cards import party_problems
from protocols.study.settings import Data, Settings, validated
from protocols.study.study import Study
from protocols.study.study_file import study_text
from protocols.transport.terms import client_context
from teacher_node.data_checks import (
    check_encoding,
    check_records,
    flipped_label,
    leak_faults,
    leaking_columns,
    outcome_mistakes,
    unnamed_patient_ids,
    unrecognised_columns,
)
from teacher_node.kernel import policy
from teacher_node.kernel.budget import Budget, Charge, admit, affordable
from teacher_node.kernel.cohort import Cohort, lifetime_ids
from teacher_node.kernel.ledger import Approval, Ledger
from teacher_node.model_checks import check_models
from teacher_node.site.approved import DATASET, STUDY, approved_studies
from teacher_node.site.dataset import Dataset
from teacher_node.site.folder import Site
from teacher_node.site.refusal import (
    Weighed,
    refusals,
    row_shares,
    tolerance,
    weigh,
    weigh_eventless,
)

CONFIRM = "A hospital confirms a column under `confirm` in site.toml."
EVENTLESS = (
    "{source} has no events, or hardly any: as the study reads {label!r}, nearly every patient has "
    "the same outcome. Check its codes and units, or confirm the column if the outcome is that rare."
)
NEW_PATIENT = np.zeros(1, np.uint64)  # a hash that no ledger holds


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
                policy=_policy(site),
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
    """Raises every problem at once: the study's, the records' and the budget's.

    What the study's settings make of the records counts only as `refusals` weighs it.
    """
    check_encoding(study)
    problems = _study_problems(site, study, device) + _changed_patient_column(site, study, dataset)
    try:
        before = dataset.files_hash()
        view, unnamed = dataset.view(study, observer)
    except InputError as error:
        raise_problems([*problems, str(error)])
        raise
    errors, faults = _data_problems(site, study, view, observer)
    if unnamed:
        text = f"{dataset.records}: column {study.data.patient!r} is blank in {unnamed:,} rows."
        if site.config.patient:  # Then no study chose the column.
            errors.append(f"{text} Fill these in or remove the rows.")
        else:
            faults.append(Weighed(f"{text} They cannot take part.", unnamed, True))
    with site.ledger() as ledger:
        approved = (each for each in approved_studies(site, ledger) if each.displaced)
        moved = next(
            (e.approval for e in approved if e.approval.fingerprint == study.fingerprint), None
        )
        cohort = spending = None
        try:
            if not moved:
                ledger.check_new(study.id)
            if not errors:
                spent = _spent_rows(site, study, view, ledger, moved)
                faults += weigh(
                    [spent], row_shares(view.whole, study.data.patient), tolerance(site)
                )
                left_out = tuple(np.flatnonzero(spent.rows).tolist())
                dataset = dataset.model_copy(update={"left_out": left_out})
                cohort = Cohort(dataset.cohort(view), study, site.secret)
                spending = None if moved else policy.spending(study, cohort, _policy(site), ledger)
        except InputError as error:
            problems.append(str(error))
    pin = dataset.pin(dataset.cohort(view))
    if moved and moved.data != pin:
        problems.append(
            f"The study was approved on other records than {dataset.records}, or on these as read "
            "in another way. A study runs on one dataset: give the approved files."
        )
    if dataset.model_copy(update={"left_out": ()}).files_hash() != before:
        problems.append(f"{dataset.records} changed while it was being read. Try again.")
    if not moved:
        problems += refusals(site, study, pin, faults, observer)
    raise_problems(problems + errors)
    assert cohort is not None
    _point_out_sizes(site, study, cohort, observer)
    return Review(
        site=site, study=study, dataset=dataset, cohort=cohort, pin=pin, spending=spending
    )


def _policy(site: Site) -> policy.Policy:
    config = site.config
    return policy.Policy(
        epsilon=config.epsilon,
        delta=config.delta,
        least_colluding_sites=config.colluding_sites,
        one_row_a_patient=config.one_row_a_patient,
    )


def _spent_rows(
    site: Site, study: Study, view: View, ledger: Ledger, approval: Approval | None
) -> Fault:
    """Return the rows of patients whose budget does not cover the study, or did not at `approval`.

    Raises `InputError` if it would not cover a new patient either.
    """
    config, spent = site.config, np.zeros(len(view.whole), bool)
    if column := study.data.patient:
        ids = lifetime_ids(view.whole, column, site.secret)
        if approval:
            covered = np.isin(ids, ids if approval.patients is None else approval.patients)
        else:
            cost = Budget(study.privacy.epsilon, study.delta)
            terms = partial(policy.divergence, study), _policy(site).lifetime
            admit(ledger.charges(), Charge(cost=cost, patients=NEW_PATIENT), *terms)
            covered = affordable(ledger.charges(), Charge(cost=cost, patients=ids), *terms)
        spent = ~covered[patient_numbers([view.whole], column)]
    text = (
        f"This study would take the patients of {spent.sum():,} rows past their lifetime budget of "
        f"ε = {config.epsilon:g}, δ = {config.delta:g}. They cannot take part, and are not charged."
    )
    return Fault(text, spent, stops=bool(spent.any()))


def _point_out_sizes(site: Site, study: Study, cohort: Cohort, observer: Observer) -> None:
    config = site.config
    if not 0.5 <= cohort.patients / config.patients <= 2:
        observer.notice(
            f"The card declares about {config.patients:,} patients, and the records hold "
            f"{cohort.patients:,}. The guarantee holds, but the teachers will be badly sized. "
            "Correct site.toml, run `fedpate site card`, and have the study drafted again."
        )
    rows, have = len(cohort), "have"
    if tokens := study.encoding.tokens:  # The study says how many tokens a made-up row has.
        rows = round(rows * relative_length(tokens, cohort.records))
        have = "have the codes or words of" if rows > len(cohort) else have
    if rows > 1.5 * max(config.patients * (study.data.most_rows or 1), config.rows or 0):
        observer.notice(
            f"The records {have} {rows:,} rows. Give about that number as `rows` in "
            "site.toml, or replies may be later than their public time."
        )


def _study_problems(site: Site, study: Study, device: str) -> list[str]:
    card = site.card
    found = policy.objections(study, _policy(site), card.key) + party_problems(study)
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
        lambda: check_models(study, device, card.patients),
    ):
        try:
            check()
        except InputError as error:
            found.append(str(error))
    return found


def _data_problems(
    site: Site, study: Study, view: View, observer: Observer
) -> tuple[list[str], list[Weighed]]:
    """Return what the headers and the ids rule out, and the faults in the other cells."""
    records, patient, tolerated = view.cohort, study.data.patient, tolerance(site)
    checked = check_records(records, study, every_image=True)
    for doubt in checked.doubts:
        observer.notice(doubt)
    faults = weigh([*view.faults, *checked.found], row_shares(view.whole, patient), tolerated)
    if checked.errors:
        return checked.errors, faults
    both = study.data.model_copy(update={"confirm": study.data.confirm + site.config.confirm})
    confirmed = study.model_copy(update={"data": both})
    suspects = _other_patient_ids(site, study, records)
    kind = outcome_kind(study.outcome)
    labelled, targets = kind.read(records, study.label)
    records = records.take(np.flatnonzero(labelled))
    shares = row_shares(records, patient)
    for doubt in flipped_label(records, confirmed):
        observer.notice(doubt)
    for leak in outcome_mistakes(view.cohort, confirmed) + leaking_columns(records, confirmed):
        observer.notice(f"{leak} {CONFIRM}")
    found = [*leak_faults(records, confirmed, shares), *unrecognised_columns(records, confirmed)]
    unconfirmed = weigh(found, shares, tolerated)
    if not matching([study.label], both.confirm):
        weights, targets = shares.copy(), targets[labelled]
        if kind.splits_patients:  # Then the rows with the event stand for their whole patient.
            ended = np.flatnonzero(kind.events(targets)[:, 0])
            weights[ended] = row_shares(records.take(ended), patient)
        events = kind.informative(targets, weights)
        text = EVENTLESS.format(source=records.source, label=study.label)
        unconfirmed.append(weigh_eventless(text, shares.sum(), events))
    faults += [replace(each, text=f"{each.text} {CONFIRM}") for each in unconfirmed]
    return [f"{text} {CONFIRM}" for text in suspects], faults


def _other_patient_ids(site: Site, study: Study, records: Records) -> list[str]:
    """Columns that seem to tie several of the study's units together.

    The coordinator chooses the patient column. Were it a visit number, one patient would reach
    several teachers, and would look new to the lifetime budget.

    Only the hospital's own `confirm` list can clear one, since the guarantee rests on it. Nor
    has a formula any say: the search covers the file's own rows and columns.
    """
    made = study.cohort.outcome_columns if study.cohort.from_events else []
    records = (records.unfiltered or records).without(*study.cohort.derive, *made)
    if column := study.data.patient:
        records = records.take(np.flatnonzero(~records.ids(column).duplicated()))
    return unnamed_patient_ids(records, Data(confirm=site.config.confirm))


def _changed_patient_column(site: Site, study: Study, dataset: Dataset) -> list[str]:
    """The ids must come from site.toml's `patient`, or else from where earlier studies' did."""
    if (column := _source(study, dataset)) is None:
        return []
    usual = site.config.patient
    if usual is None:
        with site.ledger() as ledger:
            studies = approved_studies(site, ledger)
        charged = [each for each in studies if each.state not in ("refunded", "missing")]
        earlier = (_source(each.summary().settings, each.dataset()) for each in reversed(charged))
        usual = next(filter(None, earlier), column)
    if folded(column) == folded(usual):
        return []
    return [
        f"The study takes patient ids from column {column!r}, but this hospital's are in "
        f"{usual!r}, so the lifetime budget would not follow its patients. If the same ids now "
        "have a new heading, give it as `patient` in site.toml."
    ]


def _source(study: Settings, dataset: Dataset) -> str | None:
    if (name := study.data.patient) is None:
        return None
    mapped = {folded(key): local.source for key, local in dataset.columns.items()}
    return mapped.get(folded(name)) or name
