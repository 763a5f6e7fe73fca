"""Applying a study's cohort rules. Each patient is judged alone, and no cell can make that fail."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from protocols.arrays import Bools
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.cells import identifiers
from protocols.records.events.settings import ENTRY_TIME, EventSettings
from protocols.records.events.stays import Starts
from protocols.records.faults import Fault
from protocols.records.read.clock import Clock
from protocols.records.read.times import parse_times
from protocols.records.records import Records
from protocols.records.select.cohort import OUTCOME_TIME, CohortRules
from protocols.records.select.formulas import Formula


def with_derived(
    records: Records,
    rules: CohortRules,
    clock: Clock,
    observer: Observer,
    faults: list[Fault] | None = None,
    *,
    partial: bool = False,
) -> Records:
    """Add the derived columns. `partial` passes over those whose sources a pool lacks."""
    for name, text in rules.derive.items():
        formula = Formula(text)
        if records.has(name) and not partial:
            raise InputError(
                f"{records.source} already has a column {name!r}. Derive it under another name."
            )
        if not partial or all(map(records.has, formula.columns)):
            values = formula.values(records.table, clock, records.source, observer, faults)
            records = records.with_columns({name: values})
    return records


def applicable(rules: CohortRules, records: Records, patient: str | None) -> CohortRules:
    """Return the rules without those whose columns these records lack."""
    ordered = records.has(rules.first_stay) and records.has(patient)
    kept = {
        "first_stay": rules.first_stay if ordered else None,
        "require": tuple(t for t in rules.require if all(map(records.has, Formula(t).columns))),
        "outcome_time": rules.outcome_time if records.has(rules.outcome_time) else None,
    }
    return rules.model_copy(update=kept)


def members(
    records: Records,
    rules: CohortRules,
    series: EventSettings,
    *,
    patient: str | None,
    observer: Observer,
    faults: list[Fault] | None = None,
) -> tuple[Bools, str | None]:
    """Return which rows are in the cohort, and a note of how many each rule left out."""
    kept, counts = np.ones(len(records), bool), []
    for reason, passes in _verdicts(records, rules, series, patient, observer, faults):
        if left_out := int((kept & ~passes).sum()):
            counts.append(f"{left_out:,} {reason}")
        kept &= passes
    note = f"{records.source}: of {len(records):,} stays, left out {'; '.join(counts)}."
    return kept, note if counts else None


def _verdicts(
    records: Records,
    rules: CohortRules,
    series: EventSettings,
    patient: str | None,
    observer: Observer,
    faults: list[Fault] | None,
) -> Iterator[tuple[str, Bools]]:
    table, source = records.table, records.source
    if rules.from_events:
        yield "that have no entry event", identifiers(records.column(ENTRY_TIME)).to_numpy() != ""
    if rules.first_stay:
        if patient is None:
            raise InputError("To keep first stays, name the patient column with --patient.")
        order = pd.Series(
            parse_times(records.column(rules.first_stay), series, source, faults).seconds
        )
        rank = order.groupby(identifiers(records.column(patient))).rank("first", na_option="bottom")
        yield "that are not the patient's first", rank.to_numpy() == 1
    for text in rules.require:
        holds = Formula(text).holds(table, series, source, observer, faults)
        yield f"that fail {text!r}", holds != 0
        yield f"where a blank leaves {text!r} open", ~np.isnan(holds)
    if timed := OUTCOME_TIME if rules.from_events else rules.outcome_time:
        outcome = parse_times(records.column(timed), series, source, faults)
        start = Starts(table, series, source).of(np.arange(len(records)), outcome, faults)
        hours = outcome.since(start, f"Column {timed!r} of {source}", faults) / 3600
        earliest = series.closes + rules.gap
        in_time = np.isnan(outcome.seconds) | (hours >= earliest)
        yield f"whose outcome comes before hour {earliest:g}", in_time
