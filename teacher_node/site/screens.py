"""What a privacy officer reads: the approval screen and the ledger."""

import textwrap
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from protocols.errors import InputError
from protocols.outcomes import outcome_kind
from protocols.records.read.headers import folded
from protocols.records.settings import LocalColumn
from protocols.study import plan
from protocols.study.formatting import aim_text, columns_read, counted, release_lines, roster_lines
from teacher_node.kernel.ledger import Ledger
from teacher_node.site.approved import Approved, approved_studies
from teacher_node.site.folder import Site

if TYPE_CHECKING:
    from teacher_node.site.review import Review


def approval_screen(review: "Review") -> str:
    study, config = review.study, review.site.config
    assert study.coordinator and review.spending
    spent, after = review.spending
    epsilon, delta = study.privacy.epsilon, study.delta
    trust = "the certificate in the study" if study.coordinator.authority else "this system's CAs"
    allies = len(study.hospitals) - study.honest_hospitals
    return "\n".join(
        [
            f"Study {study.id}: {aim_text(study)}.",
            f"Your data: {review.dataset.records}",
            f"  {_rows(review)}",
            *_wrapped(outcome_kind(study.outcome).summary(review.cohort.truth)),
            *_reading(review),
            *(f"  Derived: {name!r} = {text!r}" for name, text in study.cohort.derive.items()),
            *(f"  Only rows where {text!r}" for text in study.cohort.require),
            *release_lines(study),
            f"To whom: {study.coordinator.name or 'the coordinator'} at "
            f"{study.coordinator.address}, over TLS checked against {trust}.",
            f"Cost to each {study.unit} in the file: ε = {epsilon:g}, δ = {delta:.3g}, charged now.",
            f"  The most that any of them has spent goes from ε = {spent.epsilon:.4g} to "
            f"{after.epsilon:.4g} of {config.epsilon:g}, and δ to "
            f"{after.delta:.3g} of {config.delta:g}.",
            "Not covered: the fact that this hospital joins, and the size on its card.",
            "The guarantee holds even if the coordinator cheats, provided that:",
            f"  it has the help of at most {counted(allies, 'other hospital')};",
            "  the patient is at one hospital (at two, ε is "
            f"{np.ceil(100 * plan.cost(study.plan, delta, 2)) / 100:g}) and not in the pool;",
            "  each key is its hospital's own. Yours is. On one call, hear all below give this code:",
            *roster_lines(study, review.site.card),
        ]
    )


def ledger_record(site: Site) -> dict[str, Any]:
    """Everything in the ledger but the patients' hashes and the stored replies."""
    with site.ledger(scratch=True) as ledger:
        spent = ledger.spent(delta=site.config.delta)
        return {
            "hospital": site.config.name,
            "lifetime": {"epsilon": site.config.epsilon, "delta": site.config.delta},
            "most_spent": {"epsilon": spent.epsilon, "delta": spent.delta},
            "studies": [_study_record(each, ledger) for each in approved_studies(site, ledger)],
        }


def ledger_screen(record: dict[str, Any]) -> str:
    spent, lifetime = record["most_spent"], record["lifetime"]
    lines = [
        f"{record['hospital']}: the most that any patient has spent is ε = {spent['epsilon']:.4g} "
        f"of {lifetime['epsilon']:g}, δ = {spent['delta']:.3g} of {lifetime['delta']:g}."
    ]
    for study in record["studies"]:
        whom = (
            "every patient" if study["patients"] is None else counted(study["patients"], "patient")
        )
        lines += [
            f"\nStudy {study['id']}, to predict {study['label']!r}: {study['state']}",
            f"  Approved {study['approved']} at ε = {study['epsilon']:g}, "
            f"δ = {study['delta']:.3g}, for {whom}.",
        ]
        for sent in study["releases"]:
            size = "begun" if sent["bytes_sent"] is None else f"{sent['bytes_sent']:,} bytes"
            lines.append(
                f"  {sent['release']:>3}  {sent['what']:<12} {sent['asked']}  "
                f"request {sent['request'][:12]}  {size}"
            )
        if not study["releases"]:
            lines.append("  Nothing was sent.")
    return "\n".join(lines)


def _study_record(approved: Approved, ledger: Ledger) -> dict[str, Any]:
    approval, names = approved.approval, {}
    with suppress(InputError):  # The ledger stays readable without the study's copy.
        names = dict(enumerate(approved.summary().releases))
    return {
        "id": approval.id,
        "label": approval.label,
        "state": approved.state,
        "approved": approval.approved,
        "epsilon": approval.cost.epsilon,
        "delta": approval.cost.delta,
        "patients": None if approval.patients is None else len(approval.patients),
        "releases": [
            {
                "release": sent.place + 1,
                "what": names.get(sent.place, ""),
                "asked": sent.asked,
                "request": sent.request.hex(),
                "bytes_sent": sent.size,
            }
            for sent in ledger.releases(approval.id)
        ],
    }


def _rows(review: "Review") -> str:
    cohort, column = review.cohort, review.study.data.patient
    if not column:
        return (
            f"{counted(cohort.patients, 'row')} and no patient column. The unit is the row: you "
            "have stated that each is a different patient."
        )
    rows = np.bincount(cohort.patient, minlength=1)
    return (
        f"{counted(int(rows.sum()), 'row')} of {counted(cohort.patients, 'patient')}, by column "
        f"{column!r}. Rows a patient: mean {rows.mean():.2f}, most {rows.max():,}."
    )


def _reading(review: "Review") -> list[str]:
    """Every column that the study reads, and how this hospital's own are mapped to them."""
    study, local = review.study, review.dataset.sources.local
    read = columns_read(study)
    lines = _wrapped(f"Columns read: {', '.join(map(repr, read))}.")
    if (events := study.encoding.events) and events.variables:
        lines += _wrapped(
            f"Events read: {', '.join(repr(each.name) for each in events.variables)}."
        )
    if tokens := study.encoding.tokens:
        lines += _wrapped(f"Read as hashed codes or words: {tokens.described}. No name is sent.")
        for pin in tokens.pins:
            lines += _wrapped(
                f"Pretrained network: {tokens.encoder}, with a file of SHA-256 {pin}."
            )
    if images := study.encoding.images:
        lines.append("  Each record's image is read, and none of its file's tags.")
        for name, pin in images.pins.items():
            lines += _wrapped(f"Pretrained network: {name}, with weights of SHA-256 {pin}.")
    if arrays := study.encoding.arrays:
        columns = f", from {', '.join(map(repr, arrays.names))}" if arrays.names else ""
        lines += _wrapped(f"Each record's array of shape {arrays.shape} is read{columns}.")
    for name, column in review.dataset.columns.items():
        if folded(name) in map(folded, read):
            lines += _wrapped(f"Mapped: {name!r} is {_mapping(name, column)}.")
    if local and events:
        lines += _wrapped(f"Events are spelt here as: {local.model_dump_json(exclude_unset=True)}")
    return lines


def _mapping(name: str, column: LocalColumn) -> str:
    parts = [f"your {column.source or name!r}"]
    parts += [f"with {old!r} as {new!r}" for old, new in column.codes.items()]
    parts += [f"with {code!r} as missing" for code in column.missing]
    if column.multiply != 1:
        parts.append(f"times {column.multiply:g}")
    if column.add != 0:
        parts.append(f"plus {column.add:g}")
    return ", ".join(parts)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
