"""One record a patient, made from events alone: when they enter the cohort, and their outcome.

Everyone has a row, whether or not they enter. What is said of a study's codes depends on all the
patients, so it is a notice, or a `Fault` that no record bears out: neither makes a hospital refuse.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.events.codes import CodeSet, paired, plain_code, results_of, values_of
from protocols.records.events.layout import (
    PATIENT_IDS,
    Layout,
    Unread,
    first_of,
    laid_out,
    unread_faults,
)
from protocols.records.events.settings import AGE, ENTRY_TIME, EventSettings
from protocols.records.events.stays import age_in_years
from protocols.records.events.tables import EventTable, event_tables
from protocols.records.faults import Fault, raise_faults
from protocols.records.read import meds, omop
from protocols.records.read.clock import Clock
from protocols.records.read.file_format import FileFormat
from protocols.records.read.files import tables_in
from protocols.records.read.headers import plain
from protocols.records.read.times import BLANK, OFFSET, Times, as_column, parse_times
from protocols.records.records import Records
from protocols.records.select.cohort import DAYS_AT_RISK, DEATHS, OUTCOME_TIME, CohortRules
from protocols.records.select.follow_up import DAY, FollowUp, Periods
from protocols.records.settings import Reading

MAX_PARTS = 32  # summaries of chunks that are held before they are merged
MAX_NAMED = 8
ENOUGH_TO_EXPECT = 200  # patients, of whom at least one should have the study's codes
#: How the times of one patient's events become theirs. `offered` is an entry event in any period.
SUMMARIES = dict.fromkeys(("entry", "offered", "birth", "death", "least_kind"), "min")
SUMMARIES |= {"last": "max", "kind": "max"}


def timeline_records(
    path: Path,
    reading: Reading,
    saved_as: FileFormat,
    *,
    patient: str,
    label: str | None,
    observer: Observer,
    faults: list[Fault],
) -> Records:
    """The patients of an OMOP or MEDS dataset, or of any tables of events.

    Without a `label`, the records have no outcome, and are only of the patients who enter.
    """
    rules, series, paths = reading.cohort, reading.series, tables_in(path)
    if cdm := omop.tables_by_name(paths):
        omop.notice_misnamed(paths, cdm, saved_as, observer)
    tables = event_tables(path, saved_as, id_column=patient, patient=patient, zone=series.timezone)
    codes, unread = _code_sets(reading, cdm, saved_as, observer), Unread()
    periods = _periods(cdm, series, saved_as, unread) if cdm else None
    times = _scan(tables, series, patient, unread, codes, periods, coded=bool(rules.entry_codes))
    if not label:  # Predictions list 2 before 10. A hospital's order is part of what it pinned.
        times = times.iloc[np.argsort(times.index.str.len(), kind="stable")]
    table = pd.DataFrame({patient: times.index})
    if periods:
        table, times = _people(cdm, times, patient, series, saved_as)
        times["last"] = periods.end_around(table[patient], times["entry"].to_numpy())
    faults += unread_faults(unread, times.index)
    faults += _kind_faults(times, path, dated=bool(cdm))
    kinds = np.where(times["least_kind"] == times["kind"], times["kind"], BLANK)
    entry = np.where(kinds == BLANK, np.nan, times["entry"])
    born = [AGE] if cdm or any(each.meds for each in tables) else []
    _check_names([*table.columns, *born, ENTRY_TIME, OUTCOME_TIME, DAYS_AT_RISK, label])
    if born:
        table[AGE] = age_in_years(entry - times["birth"].to_numpy())
    table[ENTRY_TIME] = as_column(Times(entry, kinds))
    if outside := int((times["offered"].notna() & times["entry"].isna()).sum()):
        observer.notice(
            f"{path}: {outside:,} patients have no entry event in an observation period."
        )
    if label is None:
        if not len(entered := np.flatnonzero(~np.isnan(entry))):
            raise_faults(faults)
            raise InputError(f"Nobody in {path} has an event of {', '.join(rules.entry_codes)}.")
        return Records(table, str(path)).take(entered)
    closes, horizon = entry + 3600 * series.closes, 3600 * (rules.follow_up or np.inf)
    outcome, death, last = (
        times[name].to_numpy() - closes for name in ("outcome", "death", "last")
    )
    followed = FollowUp(outcome, death, last, horizon, stated=bool(cdm))
    table[OUTCOME_TIME] = as_column(Times(_where(followed.observed, outcome + closes), kinds))
    table[DAYS_AT_RISK] = np.maximum(followed.at_risk, 0) / DAY
    stops = list(_code_problems(codes, rules, cdm, path, len(table), observer))
    if reading.censored:
        labels = followed.status(competing=reading.competing)
    else:
        labels = followed.yes_or_no()
        stops += _loss_problems(followed, path, observer)
    table[label] = _where(~np.isnan(entry), labels)
    faults += [Fault(text, np.zeros(len(table), bool)) for text in stops]
    return Records(table, str(path))


def _check_names(names: Sequence[str | None]) -> None:
    counts = Counter(map(plain, filter(None, names)))
    if shared := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"Records made from events have a column {shared[0]!r} already. Give the label and "
            "the patient column other names."
        )


def _code_sets(
    reading: Reading, cdm: omop.Tables, saved_as: FileFormat, observer: Observer
) -> dict[str, CodeSet]:
    """Return the events of entry, the outcome, birth and death."""
    rules = reading.cohort
    concepts = set(map(plain_code, (*rules.entry_codes, *rules.outcome_codes)))
    below = omop.descendants(concepts, cdm, saved_as, observer) if cdm else {}

    def spread(pattern: str) -> list[str]:
        concept = plain_code(pattern)
        return [each + pattern.removeprefix(concept) for each in below.get(concept, [concept])]

    patterns = {
        "entry": rules.entry_codes,
        "outcome": rules.outcome_codes,
        "birth": [meds.BIRTH],
        "death": DEATHS,
    }
    return {
        what: CodeSet({each: spread(each) for each in own}, reading.series)
        for what, own in patterns.items()
    }


def _code_problems(
    codes: Mapping[str, CodeSet],
    rules: CohortRules,
    cdm: omop.Tables,
    path: Path,
    patients: int,
    observer: Observer,
) -> Iterator[str]:
    """Yield a problem if no event is an entry, or none an outcome. Lesser doubts are notices."""
    read = ", ".join(name for name in omop.DOMAINS if name in cdm)
    advice = f" Codes are standard concept ids, and the tables that were found are {read}."
    for what, stated in (("entry", rules.entry_codes), ("outcome", rules.outcome_codes)):
        if unclear := sorted(codes[what].unclear):
            observer.notice(
                f"{path}: {', '.join(unclear[:MAX_NAMED])} count as the {what}, whatever those "
                f"results mean. To choose among them, name each, as in --{what}-codes {unclear[0]!r}."
            )
        if not (unmatched := sorted(codes[what].unmatched)):
            continue
        text = f"{path}: no event has the {what} code {', '.join(unmatched[:MAX_NAMED])}."
        text += advice if cdm else " Check how it is spelt."
        if set(unmatched) == set(stated) and patients >= ENOUGH_TO_EXPECT:
            yield text
        else:
            observer.notice(text)


def _loss_problems(followed: FollowUp, path: Path, observer: Observer) -> Iterator[str]:
    """Yield a problem if leaving out the lost distorts the risk. Else the `observer` hears of them."""
    lost = f"{path}: {followed.lost.sum():,} patients are not observed for the whole follow-up"
    advice = f"To censor them, add --duration {DAYS_AT_RISK} --horizon {followed.horizon // DAY:g}."
    if found := followed.misleading():
        yield (
            f"{lost}. Without them, {found[0]:.1%} have the outcome, but its risk is "
            f"{found[1]:.1%}, so a yes-or-no label would mislead. {advice}"
        )
    elif followed.lost.any():
        observer.notice(f"{lost}, so they have no label, with or without the outcome. {advice}")


def _kind_faults(times: pd.DataFrame, path: Path, *, dated: bool) -> list[Fault]:
    """Return the faults of times that are missing, or are not all offsets or all dates."""
    least, most = times["least_kind"].to_numpy(), times["kind"].to_numpy()
    timed, kinds = ~np.isnan(most), set(np.r_[least, most][np.r_[least, most] > BLANK])
    text = (
        f"The times in {path} must all be offsets, or all be dates. If only some dates name their "
        "zone, give the others' with --timezone."
    )
    found = [
        Fault(text, least < most, stops=len(kinds) > 1),
        Fault(f"Hardly anyone in {path} has an event with a time.", ~timed, timed, stops=not kinds),
    ]
    if dated:
        text = f"The dates in {path} are numbers. Give their format, as in --dates %Y%m%d."
        found.append(Fault(text, most == OFFSET, stops=kinds == {OFFSET}))
    return found


def _scan(
    tables: Sequence[EventTable],
    series: EventSettings,
    patient: str,
    unread: Unread,
    codes: Mapping[str, CodeSet],
    periods: Periods | None,
    *,
    coded: bool,
) -> pd.DataFrame:
    """Return each patient's `SUMMARIES` and first `outcome` in seconds, by id. NaN is never.

    Unless entry is `coded`, any event but birth gives it.
    """
    nobody = pd.DataFrame({"id": pd.array([], "str")} | {name: [] for name in SUMMARIES})
    parts, outcomes = [nobody.set_index("id")], [nobody]
    for table in tables:
        for chunk, layout, clock in laid_out(
            table, (), series, record=patient, patient=patient, unread=unread
        ):
            if (usual := first_of(chunk, PATIENT_IDS)) not in (None, layout.record):
                raise InputError(
                    f"{table.name} names its patients in column {usual!r}, so records by "
                    f"{layout.record!r} could split one patient. Use --patient {usual!r}."
                )
            ids = cells.identifiers(chunk[layout.record])
            times = _times(chunk[layout.time or ""], ids, clock, table.name, unread)
            rows = _occurring(chunk, layout, codes, series)
            seconds, kinds = times.seconds, _where(times.kinds != BLANK, times.kinds)
            entry = offered = _where(rows["entry"] if coded else ~rows["birth"], seconds)
            if periods:
                entry = _where(~np.isnan(periods.end_around(ids, offered)), offered)
            own = pd.DataFrame(
                {"id": ids.array, "entry": entry, "offered": offered, "last": seconds}
            )
            own = own.assign(least_kind=kinds, kind=kinds)
            own = own.assign(**{what: _where(rows[what], seconds) for what in ("birth", "death")})
            parts.append(own.groupby("id").agg(SUMMARIES))
            visits = [name for name in omop.VISIT_COLUMNS.values() if periods and name in chunk]
            ends = rows["outcome"]
            outcomes.append(
                own[ends].assign(**{n: cells.identifiers(chunk[n][ends]).array for n in visits})
            )
            if len(parts) > MAX_PARTS:
                parts = [pd.concat(parts).groupby("id").agg(SUMMARIES)]
    # Those whose files could not be read are patients all the same.
    parts += [nobody.set_index("id").reindex(ids) for _, ids in unread]
    found = pd.concat(parts).groupby(level=0).agg(SUMMARIES).drop(index="", errors="ignore")
    ended = _whole_visits(pd.concat(outcomes, ignore_index=True))
    if coded:  # Where the outcome is a second admission, say, the one that gives entry is not it.
        ended = ended[~(ended["offered"] <= found["entry"].reindex(ended["id"]).to_numpy())]
    else:
        found["entry"] = found["entry"].mask(found["kind"] == OFFSET, 0.0)
    return found.assign(outcome=ended.groupby("id")["last"].min())


def _occurring(
    chunk: pd.DataFrame, layout: Layout, codes: Mapping[str, CodeSet], series: EventSettings
) -> dict[str, Bools]:
    """Return which rows are an event of each set of codes."""
    if not layout.variable:
        return {what: each.in_wide(chunk, layout) for what, each in codes.items()}
    values = values_of(chunk, layout, series.not_measured)
    results = results_of(chunk, layout, values, series.not_measured)
    pairs = paired(cells.distinct(chunk[layout.variable], keep_zeros=True), results)
    return {what: each.in_long(*pairs, values) for what, each in codes.items()}


def _whole_visits(events: pd.DataFrame) -> pd.DataFrame:
    """Return the events less the details of any visit among them: a transfer is no readmission."""
    whole, part = omop.VISIT_COLUMNS.values()
    if whole not in events or part not in events:
        return events
    visits = (events["id"] + " " + events[whole].mask(events[whole] == "")).dropna()
    return events[~(events["id"] + " " + events[part]).isin(visits)]


def _times(column: pd.Series, ids: pd.Series, clock: Clock, source: str, unread: Unread) -> Times:
    faults: list[Fault] = []
    times = parse_times(column, clock, source, faults)
    unread += [(fault.text, ids[fault.rows].drop_duplicates()) for fault in faults]
    return times


def _where(rows: Bools, values: np.ndarray) -> Floats:
    return np.where(rows, values, np.nan)


def _periods(cdm: omop.Tables, clock: Clock, saved_as: FileFormat, unread: Unread) -> Periods:
    table = omop.columns_of(cdm, "observation_period", [omop.PERSON, *omop.PERIOD], saved_as)
    ids, local = cells.identifiers(table[omop.PERSON]), clock.model_copy(update={"timezone": None})
    first, last = (
        _times(omop.as_text(table[name], zoned=False), ids, local, "observation_period", unread)
        for name in omop.PERIOD
    )
    if (blank := np.isnan(first.seconds + last.seconds)).any():
        unread.append(
            ("Every row of observation_period needs its start and end dates.", ids[blank])
        )
    return Periods(ids, first, last, clock.timezone)


def _people(
    cdm: omop.Tables, times: pd.DataFrame, patient: str, clock: Clock, saved_as: FileFormat
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return everyone in `person`, and their times in that order.

    Where a birth is known only to its year or month, it is the middle of what that and the entry
    leave possible.
    """
    wanted = [omop.PERSON, *omop.BIRTH, *omop.DEMOGRAPHICS]
    people = omop.columns_of(cdm, "person", wanted, saved_as, optional=omop.BIRTH[1:])
    people[omop.PERSON] = cells.identifiers(people[omop.PERSON])
    people = people.drop_duplicates(omop.PERSON, ignore_index=True)
    times = times.reindex(people[omop.PERSON])
    year, month, day = (cells.numbers(people[name]) for name in omop.BIRTH[:3])
    monthly = (month >= 1) & (month <= 12)
    months = np.nan_to_num(year - 1970).clip(-2000, 8000) * 12 + np.where(monthly, month - 1, 0)
    earliest, latest = (
        each.astype(np.int64).astype("M8[M]").astype("M8[s]").astype(float)
        for each in (months, months + np.where(monthly, 1, 12))
    )
    between = (earliest + np.fmin(latest, times["entry"].to_numpy())) / 2
    birth = np.where(monthly & (day >= 1) & (day <= 31), earliest + DAY * (day - 1), between)
    stamps = omop.as_text(people[omop.BIRTH[3]], zoned=False)
    exact = parse_times(stamps, clock, "person", []).seconds
    # A timestamp in another year is a placeholder. The year is the field that the CDM requires.
    agrees = (earliest - DAY <= exact) & (exact < latest + DAY)
    times["birth"] = _where(~np.isnan(year), np.where(agrees, exact, birth))
    return people.drop(columns=list(omop.BIRTH)).rename(columns={omop.PERSON: patient}), times
