"""Making the events' encoding from the pool, and comparing other events with what it shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.limits import MIN_TO_COMPARE
from protocols.records.cells import sentinels
from protocols.records.events.encoding import RECORDS_AT_ONCE, EventEncoding, Variable
from protocols.records.events.settings import EventSettings
from protocols.records.faults import CheckResult, Fault
from protocols.records.hourly import Hourly
from protocols.records.read.headers import is_key, matching

SENTINELS = (-1.0, -9.0, -99.0, -999.0, -9999.0, 999.0, 9999.0, 99999.0)
RAREST_SHARE = 0.01
FEW_IDS = 5  # common variables that may be left out as a table's ids
TAIL = 0.001
MOST_CHANGING = 0.02  # of the records, for a constant variable: a stay may span a birthday


def fit_events(pool: Hourly, settings: EventSettings, kept: Sequence[str] = ()) -> EventEncoding:
    """Return the variables that get columns: the commonest that 1% of the pool's records have.

    Where there are more codes than `most_variables`, they are all better learnt as tokens, but for
    those whose columns `kept` names.
    """
    if not len(pool.keys):
        raise InputError(
            "The pool has too few events in its window. Give the pool's events too, and check "
            "their ids and the unit of their times."
        )
    variable, codes = pool.variable, _codes(pool)
    records = np.bincount(variable[pool.series_starts], minlength=len(pool.variables))
    wanted = records >= max(1, RAREST_SHARE * len(pool))
    if codes.sum() > settings.most_variables:
        for at in np.flatnonzero(wanted & codes):
            wanted[at] = bool(matching([f"{pool.variables[at]} (count)"], kept))
    ranked = sorted((-records[at], pool.variables[at]) for at in np.flatnonzero(wanted))
    names = sorted(name for _, name in ranked[: settings.most_variables])
    variables = []
    for name in names:
        number = pool.variables.index(name)
        own = pool.where(variable == number)
        fitted = fit_variable(name, own.means, round(records[number] / len(pool), 3))
        if not _is_id(fitted):
            variables.append(fitted.model_copy(update={"constant": _is_constant(fitted, own)}))
    return EventEncoding(
        window=settings.window,
        lookback=settings.lookback,
        variables=tuple(variables),
        qualified=True,
    )


def has_codes(pool: Hourly, encoding: EventEncoding) -> bool:
    """Return whether the pool has codes, or more variables than have columns."""
    records = np.bincount(pool.variable[pool.series_starts], minlength=len(pool.variables))
    names = [pool.variables[at] for at in np.flatnonzero(records >= RAREST_SHARE * len(pool))]
    left = set(names) - {each.name for each in encoding.variables}
    return bool(_codes(pool).any()) or not encoding.variables or len(left) > FEW_IDS


def _codes(pool: Hourly) -> Bools:
    """Return which variables the pool has, and hardly ever with a number."""
    size = len(pool.variables)
    events = np.bincount(pool.variable, minlength=size)
    return (events > 0) & (
        np.bincount(pool.variable, ~np.isnan(pool.means), size) <= RAREST_SHARE * events
    )


def fit_variable(name: str, means: Floats, measured: float = 0.0) -> Variable:
    """Return a variable's limits and scale, from its hourly `means` in the pool."""
    values = means[~np.isnan(means)].astype(np.float64)
    if len(values) <= RAREST_SHARE * len(means):
        return Variable(name=name, occurs=True, measured=measured)
    suspect, gaps = np.isin(values, SENTINELS), []
    if suspect.any() and np.ptp(values[~suspect] if not suspect.all() else [0]) > 1:
        low, high = np.quantile(values[~suspect], [TAIL, 1 - TAIL])
        gaps = [v for v in np.unique(values[suspect]) if v < 0 <= low or v > max(2 * high, 0)]
    values = values[~np.isin(values, gaps)]
    low, high = np.quantile(values, [TAIL, 1 - TAIL])
    values = values.clip(low, high)
    centre, spread = (values.mean(), values.std()) if high > low else (0.0, abs(high))
    return Variable(
        name=name,
        gaps=tuple(gaps),
        low=low,
        high=high,
        centre=centre,
        spread=spread or 1.0,
        measured=measured,
        usual=tuple(np.quantile(values, [0.025, 0.975])) if len(values) >= 200 else None,
    )


def check_events(encoding: EventEncoding, hourly: Hourly, source: str) -> CheckResult:
    """Return a fault if there are no events, and doubts of codes that need mapping and of units."""
    names = [each.name for each in encoding.variables]
    known, some = np.isin(hourly.variables, names), np.zeros(len(hourly), bool)
    series = replace(hourly, keys=hourly.keys[hourly.series_starts])
    some[series.record[known[series.variable]]] = True
    text = (
        f"{source}: no event of the study's variables falls in its window. Check the ids and codes."
    )
    fault = Fault(text, ~some, some, stops=not some.any() and len(hourly) >= MIN_TO_COMPARE)
    if not some.any():
        return CheckResult([fault], [] if fault.stops else [text])
    sample = hourly[np.arange(0, len(hourly), 1 + len(hourly) // RECORDS_AT_ONCE)].named(names)
    variable, absent, doubts = sample.variable, [], []
    for number, each in enumerate(encoding.variables):
        values = sample.means[variable == number]
        values = values[~np.isnan(values) | each.occurs]
        if not len(values) and each.measured * len(sample) >= MIN_TO_COMPARE:
            absent.append(each.name)
        elif len(values) >= MIN_TO_COMPARE and each.high > each.low:
            doubts += variable_doubts(each, values)
    if absent:
        doubts.append(f"no event is of {', '.join(absent[:20])}. Do their codes need mapping?")
    return CheckResult([fault], [f"{source}: {doubt}" for doubt in doubts])


def variable_doubts(variable: Variable, values: Floats) -> list[str]:
    """A sentinel that the pool lacks, or a median that suggests another unit."""
    values = values[~np.isin(values, variable.gaps)]
    strays = [each for each in sentinels(values) if not variable.low <= each <= variable.high]
    if stray := next((v for v in strays if (values == v).mean() >= RAREST_SHARE), None):
        return [
            f"variable {variable.name!r} holds {stray:g}, apart from its other values. If that "
            f"means unknown, use --not-measured={stray:g}."
        ]
    low, high = variable.usual or (variable.low, variable.high)
    if not len(values) or low <= (middle := np.median(values)) <= high:
        return []
    return [
        f"variable {variable.name!r} has a median of {middle:g}, but the study expects {low:g} to "
        f"{high:g}. Is it in another unit?"
    ]


def _is_constant(variable: Variable, own: Hourly) -> bool:
    """Whether hardly any record has two different values among the variable's `own` events."""
    values = pd.Series(own.means).mask(np.isin(own.means, variable.gaps))
    changing = values.groupby(own.record).nunique() > 1
    return not variable.occurs and bool(changing.mean() <= MOST_CHANGING)


def _is_id(variable: Variable) -> bool:
    """Whether it is a wide table's column of row or stay numbers, and no measurement."""
    serial = variable.name.endswith("id") and max(variable.centre, variable.low) > 10_000
    return not variable.occurs and (serial or is_key(variable.name))
