"""A time to an event, with censoring: proportional hazards over public bands of time.

A record's targets are its `FollowUp`. Its counts are a 1 in the band of its event, or else a 1
shared between the two band edges around its censoring. Summed, they are a life table: the events
in each band, and then the censoring at each edge.

Competing events have a second head. Each head's table takes the other's events for censoring, so
its hazards are cause-specific.

With delayed entry, a row also takes a 1 from the edges around its entry, and a last cell counts the
patients. A patient's rows of start and stop times then add up to one follow-up, in the counts and
in the residuals alike, however it was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.outcomes.classes import stray_labels
from protocols.outcomes.kind import ENOUGH_TO_JUDGE, Targets
from protocols.outcomes.life_table import (
    TINY,
    LifeTable,
    band_hazards,
    exact_exp,
    hazard_ratios,
    incidence,
)
from protocols.outcomes.options import SurvivalOptions
from protocols.outcomes.quantities import NumericKind, quantities
from protocols.outcomes.status import (
    CENSORED,
    COMPETING,
    EVENT,
    UNKNOWN,
    blank_as_censored,
    censoring_as_competing,
    declare_status,
    read_status,
)
from protocols.records import cells
from protocols.records.check.mistakes import MAX_ROWS_EXAMINED, copies, overlaps, start_times
from protocols.records.faults import Fault
from protocols.records.outcome import Outcome
from protocols.records.records import Records, patient_numbers

# The bands' ends, in multiples of the longest horizon, and how near in log time a horizon replaces
# one. Entry needs finer bands, since rows in one band are compared as if their times were the same.
# Where age is the time, follow-up lies in the upper half.
BANDS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3), 0.2
BANDS_WITH_ENTRY = (0.1, 0.2, 0.3, 0.4, *(n / 20 for n in range(10, 23)), 1.25, 1.5, 2, 3), 0.02
# Rows that enter within a band count in part, so its events can outnumber the rows at risk.
MOST_ENDED_WITH_ENTRY = 0.9
#: A difference between the censored and the events, in their shares without a time
UNEVENLY_TIMED = 0.25


class FollowUp(NamedTuple):
    """Rows that are at risk from `entry` to `time`. `share` is how much of its patient each is."""

    status: Floats
    time: Floats
    entry: Floats
    share: Floats

    @property
    def event(self) -> Bools:
        return np.asarray(self.status == EVENT)

    @property
    def competing(self) -> Bools:
        return np.asarray(self.status == COMPETING)


class Survival(NumericKind):
    """A head's score is the log of a record's hazard of that cause, relative to the baseline's.

    Attributes:
        duration, entry: The columns. `entry` is None if everyone is at risk from 0.
        horizons: The times by which a risk is predicted. Each ends a band.
        edges: The rising times between the bands, from 0.
        bands: How many bands there are.
    """

    name = "survival"
    Options = SurvivalOptions
    switch = "duration"
    meaning = "the outcome is the time to one event"
    censored = True
    known_at_the_start = ("entry",)

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        ends, self.horizons = (outcome.parameters.get(each, ()) for each in ("bands", "horizons"))
        self.edges, self.bands = np.array([0, *ends], float), len(ends)
        if outcome.separator:
            raise InputError("A time to an event has one event, and no list of findings.")
        whole = len(outcome.classes) == 2 and len(outcome.columns) in (1, 2) and self.horizons
        if not (whole and (np.diff(self.edges) > 0).all() and set(self.horizons) <= set(ends)):
            raise InputError("A time to an event needs a duration, and bands that end at horizons.")
        self.duration, self.entry = outcome.columns[0], next(iter(outcome.columns[1:]), None)
        self._causes = EVENT + np.arange(len(outcome.heads))

    @classmethod
    def declare(cls, label: str, options: SurvivalOptions) -> Outcome:
        multiples, near = BANDS_WITH_ENTRY if options.entry else BANDS
        horizons = sorted(set(options.horizons))
        ends = [float(f"{horizons[-1] * each:.6g}") for each in multiples]
        ends = [end for end in ends if np.abs(np.log(horizons) - np.log(end)).min() > near]
        parameters = {"horizons": tuple(horizons), "bands": tuple(sorted([*ends, *horizons]))}
        columns = tuple(filter(None, [options.duration, options.entry]))
        return declare_status(label, options).model_copy(
            update={"task": cls.name, "columns": columns, "parameters": parameters}
        )

    def options(self) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "classes": () if outcome.competing else outcome.classes,
            "positive": outcome.heads[0],
            "censored": outcome.censored or outcome.classes[:1],
            "duration": self.duration,
            "entry": self.entry,
            "horizons": self.horizons,
        }

    @cached_property
    def single(self) -> "Survival":
        """The event alone, with any competing events taken for censoring."""
        if not self.outcome.competing:
            return self
        alone = {"classes": self.outcome.classes[::-1], "censored": (), "competing": False}
        return Survival(self.outcome.model_copy(update=alone | {"rest": True}))

    # The columns

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        status = read_status(self.outcome, records.column(label))
        time = quantities(records.column(self.duration))
        labelled, columns = (status != UNKNOWN) & (time >= 0), [status.clip(CENSORED), time]
        if self.entry:
            entry = quantities(records.column(self.entry)).clip(0)
            labelled, columns = labelled & (entry <= time), [*columns, entry, np.ones(len(time))]
        return labelled, np.nan_to_num(np.column_stack(columns))

    def follow_up(self, targets: Targets) -> FollowUp:
        if self.entry:
            return FollowUp(*targets.T)
        return FollowUp(targets[:, 0], targets[:, 1], np.zeros(len(targets)), np.ones(len(targets)))

    def until(self, targets: Targets, end: float) -> FollowUp:
        """Return the follow-up, censored at a time."""
        status, time, entry, share = self.follow_up(targets)
        return FollowUp(
            status * (time <= end), np.minimum(time, end), np.minimum(entry, end), share
        )

    @property
    def splits_patients(self) -> bool:
        return bool(self.entry)

    def of_patients(self, targets: Targets, patient: Ints) -> Targets:
        """Rows after a patient's first event are emptied, and the others share the patient."""
        if not self.entry:
            return targets
        rows, end = self.follow_up(targets), np.full(patient.max(initial=0) + 1, np.inf)
        np.minimum.at(end, patient, np.where(rows.status == CENSORED, np.inf, rows.time))
        kept = (rows.entry < end[patient]) | (rows.time <= end[patient])
        shares = 1 / np.bincount(patient, kept)[patient]
        return np.column_stack(rows._replace(share=shares)) * kept[:, None]

    def number_columns(self, label: str) -> Sequence[str]:
        return self.outcome.columns

    def faults(self, records: Records, label: str) -> list[Fault]:
        column = records.column(label)
        blank = cells.is_one_of(column, [""])
        strays = stray_labels(
            records, label, self.outcome, (read_status(self.outcome, column) == UNKNOWN) & ~blank
        )
        return strays + super().faults(records, label)

    def mistakes(
        self, records: Records, label: str, features: Sequence[str], patient: str | None
    ) -> dict[str, str]:
        labelled, targets = self.read(records, label)
        rows, found = self.follow_up(targets), super().mistakes(records, label, features, patient)
        found |= censoring_as_competing(self.outcome, label, records.column(label))
        status, time = (
            read_status(self.outcome, records.column(label)),
            quantities(records.column(self.duration)),
        )
        found |= blank_as_censored(label, status, time >= 0) | self._untimed(status, time)
        # Only events are compared, since a date of recruitment may well fix the time of censoring.
        ended = np.flatnonzero(labelled & (rows.status != CENSORED))[:MAX_ROWS_EXAMINED]
        events = records.take(ended)
        for times in (rows.time - rows.entry, rows.time)[: len(self.outcome.columns)]:
            found |= copies(events, features, self.duration, times[ended], rows.entry[ended])
        patients = patient_numbers([records], patient) if patient else np.arange(len(records))
        if self.entry:
            starts, stops = rows.entry[labelled], rows.time[labelled]
            return found | overlaps(self.entry, starts, stops, patients[labelled])
        return found | start_times(records.without(label, self.duration).table, rows.time, patients)

    def _untimed(self, status: Ints, time: Floats) -> dict[str, str]:
        """Rows without a time are left out, which is unbiased only if that has no tie to the event.

        It comes to the same if every censoring is at 0.
        """
        censored, ended = time[status == CENSORED], time[status > CENSORED]
        if min(len(censored), len(ended)) < ENOUGH_TO_JUDGE:
            return {}
        timed = censored >= 0 if (censored > 0).any() else censored > 0
        of_censored, of_ended = 1 - timed.mean(), 1 - np.mean(ended >= 0)
        if abs(of_censored - of_ended) < UNEVENLY_TIMED:
            return {}
        return {
            self.duration: f"{self.duration!r} gives no follow-up for {of_censored:.0%} of the "
            f"censored rows and {of_ended:.0%} of the events, so the risks would be biased. Give "
            "every row its time to the event or to the last contact. To leave those rows out, use "
            f"--confirm {self.duration!r}."
        }

    def doubts(self, records: Records, label: str) -> list[str]:
        name, (labelled, targets) = self.duration, self.read(records, label)
        found, rows = super().doubts(records, label), self.follow_up(targets[labelled])
        unusable = (read_status(self.outcome, records.column(label)) != UNKNOWN) & ~labelled
        if unusable.any():
            entry = f", or {self.entry!r} is blank or later," if self.entry else ""
            found.append(
                f"{name!r} is blank, negative or not a number{entry} in {unusable.sum():,} rows."
            )
        if len(rows.time) and not (rows.time >= self.horizons[-1]).any():
            found.append(
                f"nobody is followed as far as the horizon of {time_text(self.horizons[-1])}, "
                f"since {name!r} is at most {rows.time.max():g}. Are they in the same unit?"
            )
        elif rows.event.sum() >= ENOUGH_TO_JUDGE and not self.ended(rows)[:, 0].any():
            found.append(f"every event is long after the horizon. Is {name!r} in the same unit?")
        return found

    def events(self, targets: Targets) -> Bools:
        return np.asarray(targets[:, :1] == self._causes)

    def informative(self, targets: Targets, shares: Floats) -> float:
        return float(shares[self.ended(self.follow_up(targets))[:, 0]].sum())

    def summary(self, targets: Targets) -> str:
        median = np.median(targets[:, 1]) if len(targets) else 0
        patients = max(self.follow_up(targets).share.sum(), 1)
        rates = zip(self.events(targets).sum(axis=0) / patients, self.outcome.heads, strict=True)
        named = ", ".join(f"{rate:.1%} {head!r}" for rate, head in rates)
        return f"Event rate: {named}. Median {self.duration!r}: {median:g}."

    # The counts

    @property
    def cells(self) -> int:
        return 2 * self.bands + 1 + bool(self.entry)

    @property
    def censoring(self) -> slice:
        """The cells of the censoring at each edge."""
        return slice(self.bands, 2 * self.bands + 1)

    def extreme(self, targets: Targets) -> Floats:
        rows = self.follow_up(targets)
        return np.asarray(rows.share * np.interp(rows.time, self.edges[1:3], [1, 0][: self.bands]))

    @property
    def largest_norm(self) -> float:
        return float(np.sqrt(len(self._causes) * (3 if self.entry else 1)))

    def counts(self, targets: Targets) -> Floats:
        rows, at = self.follow_up(targets), np.arange(len(targets))
        ended, counts = self.ended(rows), np.zeros((len(at), len(self._causes), self.cells))

        def censor(time: Floats, weights: Floats | Bools | int) -> None:
            band, along = self._band(time)
            counts[at, :, self.bands + band] += weights * (1 - along)
            counts[at, :, self.bands + band + 1] += weights * along

        counts[at, :, self._band(rows.time)[0]] = ended
        censor(rows.time, ~ended)
        if self.entry:
            censor(rows.entry, -1)
            counts[..., -1] = rows.share[:, None]
        return counts

    def at_risk(self, counts: Floats) -> Floats:
        """Return (..., bands) rows at risk, from (..., cells) counts."""
        leaving = counts[..., : self.bands] + counts[..., self.censoring][..., 1:]
        return np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]

    def hazards(self, counts: Floats) -> Floats:
        """Return (..., bands) cumulative hazards over each band, from (..., cells) counts."""
        shares = counts[..., : self.bands] / self.at_risk(counts).clip(TINY)
        return band_hazards(shares.clip(max=MOST_ENDED_WITH_ENTRY) if self.entry else shares)

    def life_table(self, counts: Floats) -> LifeTable:
        """Return the table behind (heads, cells) counts."""
        events = counts[:, : self.bands].clip(0)
        ended, patients = events.sum(axis=0), max(float(counts[0].sum()), TINY)
        at_risk = np.maximum((self.at_risk(counts) + (ended - events) / 2).mean(axis=0), ended)
        through, entries = np.r_[0, (at_risk - ended)[:-1]], patients * np.eye(1, self.bands)[0]
        if self.entry:
            # An entry and a censoring at one edge cancel. Such pairs are spread as those at risk are.
            entries = (at_risk - through).clip(0)
            entries += (
                max(patients - entries.sum(), TINY) * (at_risk + TINY) / (at_risk + TINY).sum()
            )
        losses = (1 - at_risk / (through + entries).clip(TINY)).clip(0, 1) * (through + entries > 0)
        return LifeTable(self.hazards(counts), entries / entries.sum(), losses)

    def baseline_of(self, table: LifeTable) -> Floats:
        """Return (heads, cells): the mean counts of a patient whose logits are 0."""
        chances = self.chances(table, np.zeros((1, len(self._causes))))[0]
        counts = np.tensordot(chances, self.counts(self.ending_in(np.arange(len(chances)))), 1)
        if self.entry:
            counts[:, self.bands : 2 * self.bands] += np.eye(1, self.bands)[0] - table.entries
        return counts

    # The loss

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        return self.martingale(logits, self.follow_up(targets), self.hazards(baseline))

    def martingale(self, logits: Floats, rows: FollowUp, hazards: Floats) -> Floats:
        """Return (rows, heads) events less their expectation, under (heads, bands) `hazards`.

        An event is known only by its band, so ties and durations of 0 are nothing special. With
        entry, its own time counts, since the middle of its band may come before the row does.
        """
        hazards, ratios = hazards.T, hazard_ratios(logits)
        earlier, (band, along) = np.cumsum(hazards, axis=0) - hazards, self._band(rows.time)
        if self.entry:
            first, late = self._band(rows.entry)
            before = earlier[first] + late * hazards[first]
            return self.ended(rows) - (earlier[band] + along * hazards[band] - before) * ratios
        within = hazards[band] * ratios
        found = np.where(self.ended(rows), 1 / special.exprel(within), -along * within)
        return np.asarray(found - earlier[band] * ratios)

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        return np.asarray(self.life_table(baseline).chances(logits)[0].sum(axis=2))

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        table, entry = self.entered(self.life_table(baseline), len(logits), generator)
        through = self.chances(table, logits).cumsum(axis=1)[:, :-1]
        return self.ending_in((through < generator.random((len(logits), 1))).sum(axis=1), entry)

    def entered(
        self, table: LifeTable, rows: int, generator: np.random.Generator
    ) -> tuple[LifeTable, Floats]:
        """Return the table with an entry drawn for each of some rows, and the times of those."""
        if not self.entry:
            return table, np.zeros(rows)
        band = generator.choice(self.bands, rows, p=table.entries)
        return replace(table, entries=np.eye(self.bands)[band]), self.edges[band]

    def chances(self, table: LifeTable, logits: Floats) -> Floats:
        """Return (rows, ends): of each event in each band, and then of censoring at each edge."""
        events, censored = table.chances(logits)
        return np.hstack([events.reshape(len(logits), -1), censored])

    def ending_in(self, ends: Ints, entry: Floats | float = 0.0) -> Targets:
        """Return the targets of rows that have these places among the `chances`."""
        middles = np.tile((self.edges[:-1] + self.edges[1:]) / 2, len(self._causes))
        status = np.r_[self._causes.repeat(self.bands), np.full(self.bands + 1, CENSORED)]
        columns = status[ends], np.r_[middles, self.edges][ends], *[entry, 1.0] * bool(self.entry)
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def incidence(self, logits: Floats, hazards: Floats) -> Floats:
        """Return (rows, times) risks of the event, from (heads, times) cumulative `hazards`."""
        return np.column_stack(incidence(list(hazard_ratios(logits).T), hazards, exact_exp))

    def risk_from(self, logits: Floats, hazards: Floats, times: Floats) -> Floats:
        """Return each row's risk by the last horizon, if it is free of any event at its own time.

        `hazards` are (heads, bands), over each band.
        """
        through = np.pad(hazards.cumsum(axis=1), ((0, 0), (1, 0)))
        passed = np.array([np.interp(times, self.edges, own) for own in through])
        left = through[:, self.edges <= self.horizons[-1], None] - passed[:, None]
        return self.incidence(logits, left.clip(0))[:, -1]

    # For `--exposure`, which asks `single`

    @property
    def cell_targets(self) -> Targets:
        """The cell of the patients has no residual, like a row that is censored at 0."""
        ends = np.arange(self.cells)
        return self.ending_in(np.where(ends > 2 * self.bands, self.bands, ends))

    def own_baseline(self, baseline: Floats, logits: Floats, weights: Floats) -> Floats:
        """With entry, who is at risk when cannot be inferred: the rounds' baseline has measured it."""
        if self.entry:
            return baseline
        return self.baseline_of(self.life_table(baseline).own(logits, weights / weights.sum()))

    def weighted_over_time(
        self, logits: Floats, targets: Targets, baseline: Floats, weights: Floats
    ) -> Floats:
        if not self.entry:
            return super().weighted_over_time(logits, targets, baseline, weights)
        rows, hazards = self.follow_up(targets), self.hazards(baseline) * weights[: self.bands]
        events = (weights[self._band(rows.time)[0], None] - 1) * self.ended(rows)
        return np.asarray(events + self.martingale(logits, rows, hazards))

    def risk_curves(self, baseline: Floats) -> dict[str, Callable[[Floats], Floats]]:
        """With competing events there are none: a risk then needs the effect on those too."""

        def risk(hazard: float, logits: Floats) -> Floats:
            return np.asarray(-np.expm1(-hazard * hazard_ratios(logits)))

        if self.outcome.competing:
            return {}
        hazards = np.interp(self.horizons, self.edges[1:], self.hazards(baseline[0]).cumsum())
        named = zip(self.horizons, hazards, strict=True)
        return {f"risk by {time_text(time)}": partial(risk, hazard) for time, hazard in named}

    def ended(self, rows: FollowUp) -> Bools:
        """Return (rows, heads): which event each row has within the bands."""
        return np.asarray(
            (rows.status[:, None] == self._causes) & (rows.time <= self.edges[-1])[:, None]
        )

    def _band(self, time: Floats) -> tuple[Ints, Floats]:
        """Return each time's band, and as a column how far along that it is."""
        time = np.minimum(time, self.edges[-1])
        band = np.searchsorted(self.edges[1:-1], time)
        return band, ((time - self.edges[band]) / np.diff(self.edges)[band])[:, None]


def time_text(time: float) -> str:
    """Return a time with no exponent and no needless zeros."""
    return np.format_float_positional(time, trim="-")
