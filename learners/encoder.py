"""From records to what a model reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np

from learners.architecture import Architecture, Weights
from learners.examples import Augment, Progress, no_progress
from learners.linear.fixed_point import snap_features
from learners.specs import LINEAR, model_spec
from protocols.arrays import Floats, Ints, Rows
from protocols.batches import batches
from protocols.records.check.drift import CheckResult, check_table, unremarkable
from protocols.records.encode.features import FeatureMap, Parsed
from protocols.records.encode.study import Encoding, hourly_of, pictures_of
from protocols.records.encode.table import TableEncoding
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.settings import validated

RECORDS_AT_ONCE = 256
MAX_FAULTS = 5


@dataclass(frozen=True)
class Features:
    """A table's features on the exact grid, made from its `cells` as rows are asked for."""

    features_of: FeatureMap
    cells: Parsed

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.features_of.size

    def __len__(self) -> int:
        return self.cells.length

    def __getitem__(self, rows: Ints, /) -> Floats:
        return snap_features(self.features_of(self.cells, rows))


@dataclass(frozen=True)
class Encoder:
    """The study's encoding, with any arrays that were learnt on the pool.

    Logistic regression and the MLP read one vector a record: the table's features, with summaries
    of its events or features of its image. Any other model reads the sequence or the pixels.
    """

    encoding: Encoding
    learnt: Weights = field(default_factory=dict)
    device: str = "auto"

    @classmethod
    def learn(
        cls, encoding: Encoding, pool: Records | None, *, seed: int = 0, device: str = "auto"
    ) -> Self:
        """Only images need anything learnt."""
        if not (encoding.images and pool):
            return cls(encoding, {}, device)
        from learners.images.vectors import learn_vectors

        images = encoding.images.rows(pictures_of(pool))
        return cls(encoding, learn_vectors(images, seed=seed, device=device), device)

    def accepts_learnt(self) -> bool:
        """Whether `learnt` has the shapes that the encoding fixes, and finite numbers."""
        shapes = {}
        if self.encoding.images:
            from learners.images.vectors import learnt_shapes

            shapes = learnt_shapes(self.encoding.images)
        return shapes == {name: each.shape for name, each in self.learnt.items()} and all(
            each.dtype == np.float32 and np.isfinite(each).all() for each in self.learnt.values()
        )

    def check(self, records: Records, *, files: bool = True, doubts: bool = True) -> CheckResult:
        """`files` opens every image file, which whoever is about to read them all may skip."""
        encoding = self.encoding
        found = check_table(encoding.static, records.table, records.source, doubts=doubts)
        if encoding.events:
            faults, unusual = encoding.events.check(hourly_of(records))
            found.faults += [f"{records.source}: {text}" for text in faults]
            found.doubts += [f"{records.source}: {text}" for text in unusual]
        if encoding.images:
            found.faults += encoding.images.rows(pictures_of(records)).faults(
                MAX_FAULTS, files=files
            )
        return found

    def checked(
        self, records: Records, *, doubts: bool
    ) -> tuple[CheckResult, Callable[[str], Rows]]:
        """Return `check`, and `streamed` for any model. A table of one row is parsed once for both."""
        encoding, streamed = self.encoding, partial(self.streamed, records)
        if encoding.kind != "table" or len(records) != 1:
            return self.check(records, files=False, doubts=doubts), streamed
        row = Features(self.feature_map, encoding.parse(records.table, records.source))
        passed, found = unremarkable(row.cells, self.feature_map), CheckResult()
        if rest := tuple(each for at, each in enumerate(encoding.columns) if at not in passed):
            found = check_table(TableEncoding(columns=rest), records.table, records.source)
        return found, lambda model: row if model_spec(model).linear else streamed(model)

    def inputs(
        self,
        records: Records,
        model: str = LINEAR,
        *,
        lenient: bool = False,
        progress: Progress = no_progress,
    ) -> Rows:
        """One entry a record, in the form that `model` reads. Features lie on the exact grid.

        `lenient` blanks an image that cannot be read, where an error would tell of a patient.
        """
        encoding = self.encoding
        if encoding.images:
            images = encoding.images.rows(pictures_of(records), lenient=lenient)
            if not model_spec(model).flat:
                return images
            from learners.images.vectors import vectors

            own = vectors(images, self.learnt, device=self.device, progress=progress)
            return snap_features(np.hstack([_features(encoding, records), own]))
        if encoding.events and not model_spec(model).flat:
            static = _features(encoding.static, records)
            return encoding.events.sequences(hourly_of(records), static)
        return _features(encoding, Records(encoding.table(records), records.source))

    def streamed(self, records: Records, model: str = LINEAR) -> Rows:
        """As `inputs`, for one pass in batches. A linear model's features are then never held whole."""
        if self.encoding.images or not model_spec(model).linear:
            return self.inputs(records, model)
        cells = self.encoding.parse(self.encoding.table(records), records.source)
        return Features(self.feature_map, cells)

    @cached_property
    def feature_map(self) -> FeatureMap:
        return FeatureMap(self.encoding.columns)

    def contents(self, records: Records) -> Iterator[bytes]:
        """Yield all that any model can read of each record, whatever is learnt or refitted."""
        encoding = self.encoding
        parsed = encoding.static.parse(records.table, records.source).columns
        for rows in batches(len(records), RECORDS_AT_ONCE):
            own = slice(rows[0], rows[-1] + 1)
            static = np.array([np.zeros(len(rows)), *(part[own] for c in parsed for part in c)]).T
            static = np.fmin(static, np.inf, order="C") + 0.0  # one spelling of a gap, and of 0
            rest = [b""] * len(rows)
            if encoding.events:
                rest = encoding.events.contents(hourly_of(records)[rows])
            elif encoding.images:
                images = encoding.images.rows(pictures_of(records), lenient=True)
                rest = [image.tobytes() for image in images[rows]]
            yield from (row.tobytes() + more for row, more in zip(static, rest, strict=True))

    def architecture(self, model: str, outcome: Outcome) -> Architecture:
        events, images, variables = self.encoding.events, self.encoding.images, 0
        shape: tuple[int, ...] = (self.encoding.size + (images.features if images else 0),)
        if images and not model_spec(model).flat:
            shape = images.shape
        elif events and not model_spec(model).flat:
            variables = len(events.variables)
            shape = events.window, 3 * variables + self.encoding.static.size
        fields = {
            "name": model,
            "input_shape": shape,
            "outputs": len(outcome.classes),
            "multi_label": outcome.separate_outputs,
            "variables": variables,
        }
        return validated(Architecture, fields)

    def augmentation(self, model: str) -> Augment | None:
        images = self.encoding.images
        if not images or model_spec(model).flat:
            return None
        from learners.images.augmentation import flip_and_rotate

        wanted = model_spec(model).augments if images.augment is None else images.augment
        return flip_and_rotate if wanted else None


def _features(encoding: TableEncoding, records: Records) -> Floats:
    return snap_features(encoding.encode(records.table, records.source))
