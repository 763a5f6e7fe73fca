"""Everything that a simulation does before it spends: reading, splitting, drafting and checking."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from aggregator.planning.drafting import RAREST_GROUP, draft_study
from aggregator.planning.features import feature_columns
from aggregator.results.privacy_record import rounded_up
from aggregator.validated import resolved_subject
from protocols.arrays import Floats
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.outcomes import outcome_kind
from protocols.outcomes.classes import stray_classes
from protocols.outcomes.quantities import NumericKind, quantities
from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import public_key
from protocols.records import cells
from protocols.records.archives import FINDINGS_MARK, LABELS, PATIENT
from protocols.records.check.mistakes import (
    MAX_ROWS_EXAMINED,
    MIN_PER_CLASS,
    against_the_rest,
    other_units,
)
from protocols.records.encode.fitting import fit_category
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.records.events.encoding import STATISTICS
from protocols.records.loading import Events
from protocols.records.read.headers import matching
from protocols.records.records import Records, Source
from protocols.study import plan
from protocols.study.settings import Settings
from protocols.study.study import Hospital, Study, declared_size
from simulations.splitting import Assignment, Given, Split, assign, load_simulation
from teacher_node.data_checks import (
    check_records,
    leaking_columns,
    outcome_mistakes,
    unnamed_patient_ids,
)
from teacher_node.model_checks import check_models

MAX_NOTICES = 8
ROWS_COMPARED, ALL_ROWS_COMPARED = 1_000, 30_000  # at one hospital, and at all


@dataclass(frozen=True)
class Simulation:
    """A study that is ready to run, with its data."""

    study: Study
    data: Split
    entropy: Entropy
    caveats: tuple[str, ...] = ()

    def key(self, hospital: str) -> X25519PrivateKey:
        return _key(self.entropy, hospital)


def prepare(
    settings: Settings,
    observer: Observer,
    *,
    records: Given | None = None,
    pool: Source | None = None,
    test: Source | None = None,
    events: Events | None = None,
) -> Simulation:
    """Tables that are not given are read from the settings' files."""
    settings = resolved_subject(settings, observer).with_death_competing()
    with observer.about_patients():
        tables, pool_records, test_records = load_simulation(
            settings, observer, records=records, pool=pool, test=test, events=events
        )
    for option, name in (("label", LABELS), ("patient", PATIENT)):
        if all((each.pictures or each.arrays) and each.has(name) for each in tables.values()):
            settings = settings.with_options(**{option: getattr(settings.data, option) or name})
    if settings.data.takes_classes:
        settings = _with_classes(settings, tables, observer)
    settings = settings.model_copy(update={"files": settings.files.with_paths(Path.resolve)})
    _check_names(tables, pool_records, settings, observer)
    if settings.method.validate and not pool_records:
        settings = _with_groups(settings, tables)
    entropy = Entropy.for_simulation(settings.running.seed)
    assigned = assign(
        tables, settings, entropy.stream("split"), pool=pool_records, test=test_records
    )
    sizes = {name: share.patients for name, share in assigned.shares.items()}
    study = draft_for_sizes(settings, sizes, assigned.pool, entropy, observer)
    running = study.running.model_copy(update={"device": check_models(study, study.running.device)})
    study = study.model_copy(update={"running": running})
    with observer.about_patients():
        _check_data(tables, assigned, study, observer)
    data = assigned.deal(tables)
    caveats = _caveats(data, study, assigned.most_hospitals, own_pool=pool_records is not None)
    for caveat in caveats:
        observer.notice(caveat)
    return Simulation(study, data, entropy, caveats)


def draft_for_sizes(
    settings: Settings,
    sizes: dict[str, int],
    pool: Records,
    entropy: Entropy,
    observer: Observer,
    encoding: Encoding | None = None,
) -> Study:
    """Return a study of hospitals with so many patients. Their rounded sizes are taken as declared."""
    roster = [
        Hospital(name=name, patients=declared_size(size), key=public_key(_key(entropy, name)))
        for name, size in sizes.items()
    ]
    study_id = entropy.child("study").key[:16].hex()
    return draft_study(
        settings, roster, pool, study_id=study_id, observer=observer, encoding=encoding
    )


def _with_classes(settings: Settings, tables: dict[str, Records], observer: Observer) -> Settings:
    """Return the settings with the values that the label takes, unless they are stated."""
    label = settings.label
    spellings = [
        s for each in tables.values() for s in cells.distinct(each.column(label)).spellings
    ]
    pictured = all(each.pictures or each.arrays for each in tables.values())
    if pictured and not settings.data.findings and any(FINDINGS_MARK in s for s in spellings):
        observer.notice(f"Column {label!r} is read as lists of findings, split by {FINDINGS_MARK}.")
        settings = settings.with_options(findings=FINDINGS_MARK)
    if mark := settings.data.findings:
        spellings = [part.strip() for each in spellings for part in each.split(mark)]
    elif not (settings.data.classes or settings.data.censored) and (
        strays := stray_classes(spellings)
    ):
        raise InputError(
            f"The label {label!r} holds {strays[0]!r}. If that means "
            f"unknown, use --missing '{label}={strays[0]}'. If it is a class, list every class "
            "with --class."
        )
    return settings.with_options(classes=settings.data.classes or _class_names(spellings))


def _with_groups(settings: Settings, tables: dict[str, Records]) -> Settings:
    """Return the settings with each group's common categories, where no pool can show them."""
    columns = dict(settings.data.columns)
    for name in settings.method.groups:
        column = pd.concat(each.column(name) for each in tables.values())
        own = settings.data.setting(name)
        if not own.categories and (group := fit_category(name, column, own, RAREST_GROUP)):
            columns[name] = own.model_copy(update={"categories": group.categories})
    return settings.with_options(columns=columns)


def _class_names(spellings: list[str]) -> list[str]:
    """One spelling of each, in an order that tells nothing of the rows."""
    named = {cells.key(each): each for each in sorted(set(spellings), reverse=True)}
    return sorted(name for key, name in named.items() if key)


def _key(entropy: Entropy, hospital: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(entropy.child("key", hospital).key)


def _check_names(
    tables: dict[str, Records], pool: Records | None, settings: Settings, observer: Observer
) -> None:
    """A misspelt --ignore would let a leak in, and an unnamed id would weaken the guarantee."""
    data = settings.data
    names = [name for each in [*tables.values(), pool] if each for name in each.table.columns]
    lists = [name for each in tables.values() if each.arrays for name in each.arrays.names]
    named = [*names, *lists, *_event_names(tables)]
    problems = [
        f"--{option} {pattern!r} matches no column."
        for option in ("ignore", "confirm", "category", "number", "columns")
        for pattern in getattr(data, option)
        if not matching(named, [pattern])
    ]
    problems += [text for each in tables.values() for text in unnamed_patient_ids(each, data)]
    raise_problems(list(dict.fromkeys(problems)))
    features = feature_columns(
        list(dict.fromkeys(names)), settings, images=any(each.pictures for each in tables.values())
    )
    for where, holders in (
        ("the pool", [pool] if pool else []),
        ("some hospital", [] if pool else tables.values()),
    ):
        if absent := [name for name in features if not all(each.has(name) for each in holders)]:
            observer.notice(f"Left out, because {where} lacks them: {', '.join(absent[:20])}.")


def _event_names(tables: dict[str, Records]) -> list[str]:
    """Every variable, ignored ones too, and the summaries that would be made of it."""
    seen = {name for each in tables.values() if each.hourly for name in each.hourly.variables}
    return [*seen, *(f"{name} ({what})" for name in seen for what in STATISTICS)]


def _check_data(
    tables: dict[str, Records], assigned: Assignment, study: Study, observer: Observer
) -> None:
    given = list(tables.values())
    findings = [check_records(each, study) for each in given if each]
    raise_problems([fault for each in findings for fault in each.faults][:20])
    if assigned.test:  # One that was set aside would only repeat those faults.
        raise_problems(check_records(assigned.test, study).faults[:20])
    raise_problems(list(dict.fromkeys(m for each in given for m in outcome_mistakes(each, study))))
    kind = outcome_kind(study.outcome)
    labelled = [np.flatnonzero(kind.read(each, study.label)[0]) for each in given]
    stride = max(1, math.ceil(sum(map(len, labelled)) / MAX_ROWS_EXAMINED))
    examined = [each.take(rows[::stride]) for each, rows in zip(given, labelled, strict=True)]
    # Joining unpacks the columns, whose cells would then be parsed afresh.
    whole = Records.joined(examined, given[0].source) if examined[1:] else examined[0]
    raise_problems(leaking_columns(whole, study))
    doubts = [doubt for each in findings for doubt in each.doubts]
    if study.data.site or len(tables) > 1:
        doubts = _odd_hospitals(tables, assigned, study) + doubts
    for doubt in doubts[:MAX_NOTICES]:
        observer.notice(doubt)
    if doubts[MAX_NOTICES:]:
        observer.notice(
            f"There are {len(doubts) - MAX_NOTICES} more such differences from the pool."
        )


def _odd_hospitals(tables: dict[str, Records], assigned: Assignment, study: Study) -> list[str]:
    """Hospitals that seem to code the label the other way round, or a number in another unit."""
    kind, encoding = outcome_kind(study.outcome), study.encoding
    if not (kind.single and encoding.columns):
        return []
    measures = [each for each in encoding.static.columns if isinstance(each, Number)]
    own_columns = kind.number_columns(study.label) if isinstance(kind, NumericKind) else ()
    numbers: dict[str, dict[str, Floats]] = {}
    samples, most = {}, min(ROWS_COMPARED, ALL_ROWS_COMPARED // len(assigned.shares))
    for name, records in tables.items():
        chosen = {
            site: share.rows[:: 1 + len(share.rows) // most]
            for site, share in assigned.shares.items()
            if share.table == name and len(share.rows) >= 2 * MIN_PER_CLASS
        }
        if chosen:
            sample = records.take(np.concatenate(list(chosen.values())))
            labelled, targets = kind.read(sample, study.label)
            truth, features = kind.events(targets), encoding.encode(encoding.table(sample))
            values = {each: quantities(sample.column(each)) for each in own_columns} | {
                each.name: cells.numbers(sample.column(each.name), each.missing)
                for each in measures
            }
            ends = np.cumsum([len(rows) for rows in chosen.values()])
            for site, own in zip(chosen, np.split(np.arange(ends[-1]), ends[:-1]), strict=True):
                samples[site] = features[own[labelled[own]]], truth[own[labelled[own]], 0]
                for column, found in values.items():
                    numbers.setdefault(column, {})[site] = found[own]
    return [
        f"At {name}, what raises the risk at the other hospitals lowers it. Is its label "
        f"{study.label!r} flipped?"
        for name in against_the_rest(samples)
    ] + [
        doubt
        for column, own in numbers.items()
        if not matching([column], study.data.confirm)
        for doubt in other_units(column, own)
    ]


def _caveats(data: Split, study: Study, most: int, *, own_pool: bool) -> tuple[str, ...]:
    """Where the simulation's own data breaks what the guarantee assumes.

    `most` hospitals hold one patient. Caveats are stored with the student, so they give no counts.
    """
    column, found = study.data.patient, []
    if not column:
        return ()
    if most > 1:
        found.append(
            f"Some patient ids occur at more than one hospital, and at up to {most}. "
            "If they are the same people, the stated ε does not hold for them: theirs is up to "
            f"{rounded_up(plan.cost(study.plan, study.delta, most))}."
        )
    if own_pool and data.pool.has(column) and _shares_ids(data, column):
        found.append(
            "Some patient ids occur in the pool as well as at a hospital. If they are the same "
            "people, the guarantee does not cover their records in the pool."
        )
    return tuple(found)


def _shares_ids(data: Split, column: str) -> bool:
    held = pd.concat(each.ids(column) for each in data.hospitals.values())
    return bool(held.isin(cells.identifiers(data.pool.column(column))).any())
