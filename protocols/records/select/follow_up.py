"""How long each patient was watched for the outcome, and the label that follows from that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats
from protocols.records.read.clock import SECONDS
from protocols.records.read.times import Times, in_zone
from protocols.records.select.cohort import DIED_FIRST

DAY = SECONDS["days"]
#: Labels mislead if their rate is this share, and so many standard errors, from the true risk.
MOST_BIAS, STANDARD_ERRORS = 0.1, 3


class Periods:
    """The spans in which a CDM observes each person. Those that overlap or touch are one."""

    def __init__(self, ids: pd.Series, first: Times, last: Times, zone: str | None) -> None:
        """A period holds the whole of its `first` and `last` days, which are local to the `zone`."""
        start, end = (
            in_zone(Times(days.seconds // DAY * DAY + later, days.kinds), zone).seconds
            for days, later in ((first, 0), (last, DAY))
        )
        spans = pd.DataFrame({"id": ids.array, "start": start, "end": end})
        spans = spans.dropna().sort_values("start", ignore_index=True)
        reach = spans.groupby("id")["end"].cummax().groupby(spans["id"]).shift()
        runs = (~(spans["start"] <= reach)).groupby(spans["id"]).cumsum().rename("run")
        merged = spans.groupby(["id", runs]).agg({"start": "min", "end": "max"})
        self._spans = merged.reset_index("id").sort_values("start")

    def end_around(self, ids: pd.Series, seconds: Floats) -> Floats:
        """Return when the person's period around each time ends, or NaN if they have none then."""
        times = pd.DataFrame({"id": ids.array, "start": seconds}).dropna().sort_values("start")
        ends = np.full(len(ids), np.nan)
        ends[times.index] = pd.merge_asof(times, self._spans, on="start", by="id")["end"]
        return np.where(seconds < ends, ends, np.nan)


@dataclass(frozen=True)
class FollowUp:
    """Each patient's times, in seconds after their window closes. NaN is never.

    Attributes:
        outcome, death: The first of each, even after observation ends.
        end: When observation ends, or if that is not `stated`, the patient's last event.
        horizon: How long an outcome counts.
    """

    outcome: Floats
    death: Floats
    end: Floats
    horizon: float
    stated: bool

    @cached_property
    def observed(self) -> Bools:
        """Who had the outcome while alive and observed. A death's date may have no time of day."""
        return ~(self._unobserved(self.outcome) | (self.outcome >= self.death + DAY))

    @cached_property
    def happened(self) -> Bools:
        return self.observed & (self.outcome < self.horizon)

    @cached_property
    def died(self) -> Bools:
        return ~self._unobserved(self.death) & (self.death < self.horizon)

    @cached_property
    def at_risk(self) -> Floats:
        """The time to the outcome, death, or the end of observation or of the horizon."""
        until = np.select([self.happened, self.died], [self.outcome, self.death], self.end)
        return np.asarray(np.minimum(until, self.horizon))

    @cached_property
    def began(self) -> Bools:
        """Who was still alive and observed as their window closed."""
        return (self.at_risk >= 0) | ~(self.died | self.stated)

    @cached_property
    def lost(self) -> Bools:
        """Whose observation ends before the horizon, other than by death or the outcome.

        Whether they had the outcome before that does not count. If it did, those with it would be
        kept and the others dropped.
        """
        if not (self.stated and np.isfinite(self.horizon)):
            return np.zeros(len(self.end), bool)
        ended_by_it = self.died | (self.happened & (self.end - self.outcome <= DAY))
        return self.began & (self.end < self.horizon) & ~ended_by_it

    def yes_or_no(self) -> Floats:
        """Return 1 or 0 for those whose outcome by the horizon is known, and NaN for the others."""
        return np.where(self.began & ~self.lost, self.happened, np.nan)

    def status(self, *, competing: bool) -> Floats:
        """Return what ended the time at risk: 1 the outcome, 0 censoring, or a `competing` death."""
        status = np.select([self.happened, self.died & competing], [1, DIED_FIRST], 0)
        return np.where(self.began, status, np.nan)

    def misleading(self) -> tuple[float, float] | None:
        """Return the rate of `yes_or_no` and Kaplan and Meier's risk, if the two clearly differ.

        They do where observation tends to end with the outcome. The dead stay at risk, as they do
        for a cumulative incidence.
        """
        if not self.lost.any() or not (known := self.began & ~self.lost).any():
            return None
        times = np.where(self.died & ~self.happened, self.horizon, self.at_risk)[self.began]
        events = self.happened[self.began]
        in_order = events[np.lexsort([~events, times])]
        risk = 1 - float(np.prod(1 - in_order / np.arange(len(times), 0, -1)))
        rate = float(self.happened[known].mean())
        error = np.sqrt(risk * (1 - risk) * (1 / known.sum() - 1 / len(times)))
        clear = abs(rate - risk) > max(MOST_BIAS * risk, STANDARD_ERRORS * error)
        return (rate, risk) if clear else None

    def _unobserved(self, times: Floats) -> Bools:
        return np.asarray(np.isnan(times) | ((times >= self.end) & self.stated))
