"""Faults in a hospital's records. They are found before approval, and stay at the hospital."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from learners.encoder import Encoder
from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.limits import MIN_TO_COMPARE
from protocols.outcomes import outcome_kind
from protocols.records.check.drift import unrecognised
from protocols.records.check.mistakes import leaks, plain_leaks, repeated_ids
from protocols.records.encode.table import Category, Number
from protocols.records.faults import CheckResult, Fault
from protocols.records.read.headers import matching, plain
from protocols.records.records import Records
from protocols.study.settings import Data
from protocols.study.study import Study

TRIAL_ROWS = 3


def check_records(records: Records, study: Study, *, every_image: bool = False) -> CheckResult:
    """Return every cell, label, id and column that the study could not use as it stands.

    The faults are those of all the rows, before any cohort rule. What a formula computes or an
    event code selects is the study's own doing, and is at most a doubt.
    """
    result, derived = CheckResult(), set(map(plain, study.cohort.derive))
    cohort, records = records, records.unfiltered or records
    given = tuple(c for c in study.encoding.columns if plain(c.name) not in derived)
    made = study.cohort.from_events

    def cells() -> None:
        encoder = Encoder(study.encoding.model_copy(update={"columns": given}))
        own = encoder.check(records, every_image=every_image)
        # The pool may be of the whole file, or of the cohort.
        if own.doubts and MIN_TO_COMPARE <= len(cohort) < len(records):
            own.doubts = min(own.doubts, encoder.check(cohort).doubts, key=len)
        result.extend(CheckResult([], own.faults + own.doubts) if made else own)

    def labels() -> None:
        own = cohort if made else records  # Then only those who enter the cohort have a label.
        kind = outcome_kind(study.outcome)
        labelled, _ = kind.read(own, study.label)
        result.doubts += [f"{records.source}: {each}" for each in kind.doubts(own, study.label)]
        if not made and derived.isdisjoint(map(plain, [study.label, *study.outcome.columns])):
            strays, some = kind.faults(records, study.label), labelled.any()
            text = f"{records.source} has {'too few rows' if some else 'no row'} with a label."
            result.found += [*strays, Fault(text, ~labelled, labelled, not (some or strays))]
        if not labelled.all():
            result.doubts.append(
                f"{records.source}: {(~labelled).sum():,} rows have no label, and are left out."
            )

    def columns() -> None:
        for name in (*study.encoding.given, *(each.name for each in study.groups)):
            records.column(name)
        if study.data.patient:
            records.ids(study.data.patient)

    for check in (cells, labels, columns):
        try:
            check()
        except InputError as error:
            if str(error) not in "".join(result.errors):
                result.errors.append(str(error))
    return result


def flipped_label(records: Records, study: Study) -> list[str]:
    """A doubt if most records have the event. Nothing public says more of how often it should."""
    if not study.outcome.binary or matching([study.label], study.data.confirm):
        return []
    labelled, truth = outcome_kind(study.outcome).read(records, study.label)
    if labelled.sum() < MIN_TO_COMPARE or (share := truth[labelled].mean()) <= 0.5:
        return []
    no, yes = study.outcome.classes
    return [
        f"{records.source}: {share:.0%} of the records have the event, {study.label} = {yes}. If "
        f"this hospital's label is flipped, swap {no!r} and {yes!r} with `codes` under "
        f"[columns.{study.label}] in site.toml. If it is right, list it under `confirm` there."
    ]


def check_encoding(study: Study) -> None:
    """Try the encoding on made-up rows, so that it cannot fail only once the cohort has a patient."""
    encoder, generator = Encoder(study.encoding), np.random.default_rng(0)
    try:
        records = encoder.made_up(TRIAL_ROWS, generator)
        with np.errstate(all="ignore"):
            study.encoding.encode(study.encoding.table(records))
            list(encoder.contents(records))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(f"The study's encoding cannot be used: {error}") from None


def leaking_columns(records: Records, study: Study) -> list[str]:
    """Return a message for each column that gives the outcome away. All rows must have a label."""
    return leaks(*_suspects(records, study)) if len(records) else []


def outcome_mistakes(records: Records, study: Study) -> list[str]:
    """Return a message for each mistake in the outcome's columns that is not confirmed."""
    features = [each.name for each in study.encoding.static.columns]
    found = outcome_kind(study.outcome).mistakes(records, study.label, features, study.data.patient)
    return [text for name, text in found.items() if not matching([name], study.data.confirm)]


def leak_faults(records: Records, study: Study, shares: Floats) -> Iterable[Fault]:
    """Return `plain_leaks`. Only classes have them: other events may depend on everyone's label."""
    if not (len(records) and outcome_kind(study.outcome).has_classes):
        return []
    return plain_leaks(*_suspects(records, study), shares)


def unrecognised_columns(records: Records, study: Study) -> list[Fault]:
    """Return a fault for each column of categories that is not confirmed, and has unlisted ones."""
    found = (
        unrecognised(column, records.column(column.name))
        for column in study.encoding.static.columns
        if isinstance(column, Category) and not matching([column.name], study.data.confirm)
    )
    return [fault for fault in found if fault]


def _suspects(
    records: Records, study: Study
) -> tuple[list[Number | Category], pd.DataFrame, Bools]:
    """Return the columns that are not confirmed, the records' cells, and their events."""
    kind, encoding = outcome_kind(study.outcome), study.encoding
    # Like an image, a waveform may show the outcome plainly, and be no leak.
    own = encoding.static if encoding.arrays else encoding
    known = [
        *study.data.confirm,
        *filter(None, [study.method.validate]),
    ]  # A good score is no leak.
    columns = [c for c in own.columns if not matching([c.name], known)]
    table = own.select(encoding.table(records), records.source)
    return columns, table, kind.events(kind.read(records, study.label)[1])


def unnamed_patient_ids(records: Records, data: Data) -> list[str]:
    """Ignoring such a column does not help: the rows would still belong to the same patients."""
    if data.patient:
        return []
    others = records.without(data.label, data.site, *data.outcome_columns.values())
    names = [str(name) for name in others.table.columns]
    known = matching(names, data.confirm)
    return repeated_ids(records.table, [name for name in names if name not in known])
