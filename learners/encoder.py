"""From records to what a model reads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from learners.architecture import Architecture, Weights
from learners.linear.fixed_point import snap_features
from learners.modalities import MODALITIES
from learners.modalities.modality import Modality, Scrutiny
from learners.specs import LINEAR, Shapes, model_spec
from protocols.arrays import Floats, Ints, Rows
from protocols.batches import LazyRows, batches
from protocols.records.encode.features import FeatureMap, Parsed
from protocols.records.encode.study import Encoding
from protocols.records.faults import CheckResult
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.settings import validated

if TYPE_CHECKING:
    from learners.examples import Augment

RECORDS_AT_ONCE = 256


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
    of its events or its array, or features of its image. Any other model reads the sequence, the
    array or the pixels.
    """

    encoding: Encoding
    learnt: Weights = field(default_factory=dict)
    device: str = "auto"

    @classmethod
    def learn(
        cls, encoding: Encoding, pool: Records | None, *, seed: int = 0, device: str = "auto"
    ) -> Self:
        """Return an encoder with whatever the encoding needs to have learnt on the pool."""
        learnt: Weights = {}
        for each in cls(encoding, {}, device).modalities.values():
            learnt |= each.learn(pool, seed) if pool else {}
        return cls(encoding, learnt, device)

    @cached_property
    def modalities(self) -> dict[str, Modality]:
        """What the study reads beside the table's cells. One at most is the encoding's `kind`."""
        names = [name for name in MODALITIES if getattr(self.encoding, name)]
        return {name: MODALITIES[name](self.encoding, self.learnt, self.device) for name in names}

    def accepts_learnt(self) -> bool:
        """Whether `learnt` has the shapes that the encoding fixes, and finite numbers."""
        shapes: Shapes = {}
        try:
            for modality in self.modalities.values():
                shapes |= modality.learnt_shapes()
        except ValueError:
            return False
        return shapes == {name: each.shape for name, each in self.learnt.items()} and all(
            each.dtype == np.float32 and np.isfinite(each).all() for each in self.learnt.values()
        )

    def token_scores(self, records: Records) -> Floats:
        """Return (records, scores): what the learnt weights make of their codes and words."""
        return self.modalities["tokens"].learnt_features(records)

    def scored(self, records: Records) -> tuple["Encoder", Records]:
        """Return an encoder that reads the scores as plain columns, and the records with those."""
        if not self.encoding.tokens:
            return self, records
        scores = pd.DataFrame(self.token_scores(records), records.table.index, self.encoding.scores)
        table = pd.concat([records.without(*self.encoding.scores).table, scores], axis="columns")
        return self.without_tokens, replace(records, table=table)

    @cached_property
    def without_tokens(self) -> "Encoder":
        if not (tokens := self.modalities.get("tokens")):
            return self
        learnt = {n: each for n, each in self.learnt.items() if n not in tokens.learnt_names}
        return Encoder(self.encoding.model_copy(update={"tokens": None}), learnt, self.device)

    def table(self, records: Records) -> pd.DataFrame:
        """Return `Encoding.table`, with the tokens' scores."""
        encoder, records = self.scored(records)
        return encoder.encoding.table(records)

    def check(
        self,
        records: Records,
        *,
        files: bool = True,
        every_image: bool = False,
        doubts: bool = True,
        parsed: Parsed | None = None,
    ) -> CheckResult:
        """Compare records with the encoding.

        Args:
            files: Open every image file, which whoever is about to read them all may skip.
            every_image: Judge the pixels of all the images, and not of a sample.
            doubts: Also look for what only a person can judge.
            parsed: The static columns, if the caller has parsed them.
        """
        from protocols.records.check.drift import check_table

        static, source = self.encoding.static, records.source
        found = check_table(static, records.table, source, doubts=doubts, parsed=parsed)
        for each in self.modalities.values():
            found.extend(each.check(records, Scrutiny(files, every_image, doubts)))
        return found

    def checked(
        self, records: Records, *, doubts: bool
    ) -> tuple[CheckResult, Callable[[str], Rows]]:
        """Return `check`, and `streamed` for any model. A table is parsed once for both."""
        if self.encoding.kind != "table" or self.encoding.tokens:
            return self.check(records, files=False, doubts=doubts), partial(self.streamed, records)
        table = Features(self.feature_map, self.encoding.parse(records.table, records.source))
        found = self.check(records, doubts=doubts, parsed=table.cells)
        return (
            found,
            lambda model: table if model_spec(model).linear else self.inputs(records, model),
        )

    def inputs(
        self,
        records: Records,
        model: str = LINEAR,
        *,
        lenient: bool = False,
        cells: Parsed | None = None,
        room_for: int = 0,
    ) -> Rows:
        """One entry a record, in the form that `model` reads. Features lie on the exact grid.

        Args:
            lenient: Blank an image that cannot be read, where an error would tell of a patient.
            cells: The encoding's columns with the tokens' scores, if the caller has parsed them.
            room_for: Hold sequences or arrays in memory only if this many records would fit too.
        """
        if attached := self._read_whole_by(model):
            static = partial(self._static_features, records, cells)
            rows = attached.network_inputs(records, model_spec(model), static, lenient=lenient)
            return rows.held(room_for) if isinstance(rows, LazyRows) else rows
        cells = cells or self.encoding.parse(self.table(records), records.source)
        features = self.encoding.features(cells)
        if images := self.modalities.get("images"):
            features = np.hstack([features, images.learnt_features(records, lenient=lenient)])
        return snap_features(features)

    def streamed(self, records: Records, model: str = LINEAR) -> Rows:
        """As `inputs`, for one pass in batches. A linear model's features are then never held whole."""
        if self.encoding.images or not model_spec(model).linear:
            return self.inputs(records, model)
        cells = self.encoding.parse(self.table(records), records.source)
        return Features(self.feature_map, cells)

    @cached_property
    def feature_map(self) -> FeatureMap:
        return FeatureMap(self.encoding.columns)

    def contents(self, records: Records) -> Iterator[bytes]:
        """Yield all that any model can read of each record, whatever is learnt or refitted."""
        parsed = self.encoding.static.parse(records.table, records.source).columns
        for rows in batches(len(records), RECORDS_AT_ONCE):
            own = slice(rows[0], rows[-1] + 1)
            static = np.array([np.zeros(len(rows)), *(part[own] for c in parsed for part in c)]).T
            static = np.fmin(static, np.inf, order="C") + 0.0  # one spelling of a gap, and of 0
            rest = [each.contents(records, rows) for each in self.modalities.values()]
            yield from map(b"".join, zip(map(np.ndarray.tobytes, static), *rest, strict=True))

    def made_up(
        self, rows: int, generator: np.random.Generator, more: Mapping[str, pd.Series] = {}
    ) -> Records:
        """Return records that are made up from the encoding alone, with some `more` columns."""
        cells = {each.name: each.made_up(rows, generator) for each in self.encoding.static.columns}
        table = pd.DataFrame(cells, range(rows))
        records = Records(table, "The made-up records").with_columns(more)
        for each in self.modalities.values():
            records = each.made_up(records, generator)
        return records

    def architecture(self, model: str, outcome: Outcome) -> Architecture:
        events, images = self.encoding.events, self.encoding.images
        shape: tuple[int, ...] = (self.encoding.size + (images.features if images else 0),)
        if attached := self._read_whole_by(model):
            shape = attached.network_shape(model_spec(model))
        fields = {
            "name": model,
            "input_shape": shape,
            "outputs": len(outcome.classes),
            "multi_label": outcome.separate_outputs,
            "variables": len(events.variables) if events and attached else 0,
        }
        return validated(Architecture, fields)

    def augmentation(self, model: str) -> "Augment | None":
        attached = self._read_whole_by(model)
        return attached.augmentation(model_spec(model)) if attached else None

    def _static_features(self, records: Records, cells: Parsed | None) -> Floats:
        """Return the features of all the columns but the summaries."""
        static = self.without_tokens.encoding.static
        if cells is None:
            return snap_features(static.encode(self.scored(records)[1].table, records.source))
        names, parsed = (
            {c.name for c in static.columns},
            zip(self.encoding.columns, cells.columns, strict=True),
        )
        kept = [own for column, own in parsed if column.name in names]
        return snap_features(static.features(Parsed(cells.length, kept)))

    def _read_whole_by(self, model: str) -> Modality | None:
        """Return the events, images or arrays, unless the model reads one vector a record."""
        if model_spec(model).flat:
            return None
        return self.without_tokens.modalities.get(self.encoding.kind)
