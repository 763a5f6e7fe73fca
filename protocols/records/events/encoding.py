"""A model's view of hourly means. Which variables count, and their scales, come from the pool."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat

from protocols.arrays import Floats
from protocols.batches import LazyRows, batches
from protocols.frozen import Frozen
from protocols.records.events.settings import LONGEST_LOOKBACK, LONGEST_WINDOW
from protocols.records.hourly import LARGEST_VALUE, Hourly, slot

STATISTICS = ("mean", "last", "min", "max", "count")
#: No standardised value is larger, whatever a study states. One that is drafted from a pool stays
#: within it unaided: a thousandth of the values lies at each limit, so sqrt(1000) bounds it.
LARGEST_SCORE = 32.0
RECORDS_AT_ONCE = 4_096


class Variable(Frozen):
    """A variable as the pool shows it. Values are clipped to `low` and `high`.

    One that only `occurs`, such as a diagnosis, has the value 1 whenever it is recorded. `gaps`
    are values that the pool uses for "not measured", such as a weight of -1. `measured` is the
    share of the pool's records that have it, and `usual` the range of 95% of its values. A
    `constant` one, such as an age, does not change within a record, so its mean says it all.
    """

    name: str
    occurs: bool = False
    constant: bool = False
    gaps: tuple[float, ...] = ()
    low: float = 1.0
    high: float = 1.0
    centre: float = 0.0
    spread: PositiveFloat = 1.0
    measured: float = 0.0
    usual: tuple[float, float] | None = None

    @property
    def statistics(self) -> tuple[str, ...]:
        if self.high <= self.low:
            return ("count",)
        return ("mean",) if self.constant else STATISTICS


class EventEncoding(Frozen):
    """Turns hourly means into summary columns, or into the sequences that GRU-D and CNNs read.

    Unless it is `qualified`, its variables were named without their results and units.
    """

    window: int = Field(ge=1, le=LONGEST_WINDOW)
    lookback: int = Field(ge=0, le=LONGEST_LOOKBACK)
    variables: tuple[Variable, ...]
    qualified: bool = False

    @property
    def columns(self) -> list[str]:
        return [f"{each.name} ({what})" for each in self.variables for what in each.statistics]

    def summary(self, hourly: Hourly) -> pd.DataFrame:
        """A row a record, in the variables' own units. `count` counts the hours with a value."""
        wanted = [(v, what) for v, each in enumerate(self.variables) for what in each.statistics]
        places = np.array([v * len(STATISTICS) + STATISTICS.index(what) for v, what in wanted], int)
        table = np.empty((len(hourly), len(wanted)), np.float32, order="F")
        for rows in batches(len(hourly), RECORDS_AT_ONCE):
            table[rows] = self._statistics(self._cleaned(hourly[rows]))[:, places]
        return pd.DataFrame(table, columns=self.columns, copy=False)

    def sequences(self, hourly: Hourly, static: Floats) -> LazyRows:
        """Return (records, hours, channels).

        The channels are each variable's standardised value, filled forward; whether it was
        measured in that hour; the time since it was, as a share of the window; and `static`.
        """
        shape = self.window, 3 * len(self.variables) + static.shape[1]
        return LazyRows(self.channels, (hourly, static), shape)

    def channels(self, hourly: Hourly, static: Floats) -> Floats:
        """Return the sequences of these records. No value is larger than `LARGEST_SCORE`."""
        hourly, width = self._cleaned(hourly), len(self.variables)
        window, variable = self.window, hourly.variable
        centre, spread = self._each("centre")[variable], self._each("spread")[variable]
        with np.errstate(all="ignore"):
            scaled = np.nan_to_num((hourly.means - centre) / spread)
        scaled = scaled.clip(-LARGEST_SCORE, LARGEST_SCORE)
        hour = hourly.hour + slot(-self.lookback)
        # Entries run in time order, so the latest measurement is the one with the highest number.
        latest = np.zeros((window, len(hourly), width), np.int32)
        cell = np.ravel_multi_index((np.maximum(hour, 0), hourly.record, variable), latest.shape)
        np.maximum.at(latest.reshape(-1), cell, np.arange(1, len(cell) + 1, dtype=np.int32))
        for now in range(1, window):
            np.maximum(latest[now], latest[now - 1], out=latest[now])
        latest = latest.transpose(1, 0, 2)
        then = np.r_[-1, hour].astype(np.float32)[latest]
        since = np.arange(window, dtype=np.float32)[:, None] - then
        channels = np.empty((len(hourly), window, 3 * width + static.shape[1]), np.float32)
        channels[..., :width] = np.r_[0, scaled].astype(np.float32)[latest]
        channels[..., width : 2 * width] = since == 0
        channels[..., 2 * width : 3 * width] = np.minimum(since / window, 1)
        channels[..., 3 * width :] = static[:, None]
        return channels

    def contents(self, hourly: Hourly) -> list[bytes]:
        """All that the summary and the sequence can hold of each record."""
        hourly = self._cleaned(hourly)
        entries = np.column_stack([hourly.variable, hourly.hour, hourly.means + 0.0])
        # Variables lie in the order in which the files first named them, for whichever patient.
        entries = entries[np.argsort(hourly.keys)]
        return [own.tobytes() for own in np.split(entries, np.cumsum(hourly.sizes)[:-1])]

    def _each(self, field: str) -> Floats:
        values = np.array([getattr(each, field) for each in self.variables], float)
        return values.clip(-LARGEST_VALUE, LARGEST_VALUE).astype(np.float32)

    def _cleaned(self, hourly: Hourly) -> Hourly:
        hourly = hourly.named([each.name for each in self.variables])
        variable = hourly.variable
        means = np.where(self._each("occurs")[variable], np.float32(1), hourly.means)
        for number, each in enumerate(self.variables):
            for gap in each.gaps:
                means[(means == gap) & (variable == number)] = np.nan
        means = means.clip(self._each("low")[variable], self._each("high")[variable])
        # The events were gathered under the study's settings, whose window may be another.
        inside = hourly.hour + slot(-self.lookback) < self.window
        return replace(hourly, means=means).where(inside & ~np.isnan(means))

    def _statistics(self, hourly: Hourly) -> Floats:
        table = np.full((len(hourly), len(self.variables), len(STATISTICS)), np.nan, np.float32)
        table[..., STATISTICS.index("count")] = 0
        starts, means = hourly.series_starts, hourly.means
        counts = np.diff(starts, append=len(means))
        found = {
            "mean": np.add.reduceat(means, starts, dtype=np.float64) / counts,
            "last": means[starts + counts - 1],
            "min": np.minimum.reduceat(means, starts),
            "max": np.maximum.reduceat(means, starts),
            "count": counts,
        }
        series = hourly.record[starts], hourly.variable[starts]
        table[series] = np.stack([found[what] for what in STATISTICS], 1)
        return table.reshape(len(hourly), len(self.variables) * len(STATISTICS))
