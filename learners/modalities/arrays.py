"""Arrays of one shape, which cnn1d reads as folded waveforms, and a plug-in as they are."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from learners.modalities.modality import (
    DISTINCT_MADE_UP,
    MAX_MADE_UP_VALUES,
    Modality,
    Scrutiny,
    Static,
)
from learners.specs import ModelSpec
from protocols.arrays import Ints, Rows
from protocols.errors import InputError
from protocols.records.arrays import stored
from protocols.records.arrays.encoding import ArrayEncoding
from protocols.records.arrays.fitting import array_faults
from protocols.records.encode.study import arrays_of
from protocols.records.faults import CheckResult
from protocols.records.records import Records


class Arrays(Modality):
    @property
    def arrays(self) -> ArrayEncoding:
        assert self.encoding.arrays
        return self.encoding.arrays

    def check(self, records: Records, scrutiny: Scrutiny) -> CheckResult:
        return CheckResult(array_faults(self.arrays, arrays_of(records), records.source))

    def contents(self, records: Records, rows: Ints) -> Iterable[bytes]:
        return (self.arrays.content(arrays_of(records)[row]) for row in rows[:, None])

    def made_up(self, records: Records, generator: np.random.Generator) -> Records:
        shape = self.arrays.shape
        count = min(DISTINCT_MADE_UP, max(1, MAX_MADE_UP_VALUES // math.prod(shape)))
        stack = self.arrays.unscaled(generator.standard_normal((count, *shape), np.float32))
        return replace(records, arrays=stored.Arrays.repeating(stack, len(records)))

    def network_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        if not spec.built_in:
            return self.arrays.shape
        if not (spec.waveforms and len(self.arrays.sides) == 1):
            raise InputError(
                f"{spec.name} cannot read arrays of shape {self.arrays.shape}. logistic and mlp read "
                "their summaries, cnn1d reads waveforms, and a plug-in gets any shape as it is."
            )
        return self.arrays.folded_shape

    def network_inputs(
        self, records: Records, spec: ModelSpec, static: Static, *, lenient: bool
    ) -> Rows:
        return self.arrays.rows(arrays_of(records), folded=spec.waveforms)
