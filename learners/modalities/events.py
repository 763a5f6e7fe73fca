"""Hourly means, which a network reads as sequences."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from learners.modalities.modality import MAX_MADE_UP_VALUES, Modality, Scrutiny, Static
from learners.specs import ModelSpec
from protocols.arrays import Ints, Rows
from protocols.records.encode.study import hourly_of
from protocols.records.events.encoding import EventEncoding
from protocols.records.events.fitting import check_events
from protocols.records.faults import CheckResult
from protocols.records.hourly import Hourly, packed, slot
from protocols.records.records import Records


class Events(Modality):
    @property
    def events(self) -> EventEncoding:
        assert self.encoding.events
        return self.encoding.events

    def check(self, records: Records, scrutiny: Scrutiny) -> CheckResult:
        if not self.events.variables:
            return CheckResult()
        return check_events(self.events, hourly_of(records), records.source)

    def contents(self, records: Records, rows: Ints) -> Iterable[bytes]:
        return self.events.contents(hourly_of(records)[rows])

    def made_up(self, records: Records, generator: np.random.Generator) -> Records:
        events, rows = self.events, len(records)
        names = [each.name for each in events.variables]
        sizes = rows, len(names), int(slot(events.window) - slot(-events.lookback))
        count = min(MAX_MADE_UP_VALUES, rows * len(names) * events.window)
        keys = packed(*(generator.integers(max(size, 1), size=count) for size in sizes))
        return replace(records, hourly=Hourly.of(rows, names, keys, generator.random(count, "f4")))

    def network_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return self.events.window, 3 * len(self.events.variables) + self.encoding.static.size

    def network_inputs(
        self, records: Records, spec: ModelSpec, static: Static, *, lenient: bool
    ) -> Rows:
        return self.events.sequences(hourly_of(records), static())
