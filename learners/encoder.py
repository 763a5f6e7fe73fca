"""From records to what a model reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from learners.architecture import Architecture, Weights
from learners.linear.fixed_point import snap_features
from learners.specs import LINEAR, ModelSpec, model_spec
from learners.tokens import NAMES, TokenInputs, TokenModel
from protocols.arrays import Floats, Ints, Rows
from protocols.batches import batches
from protocols.errors import InputError
from protocols.records.arrays.encoding import ArrayEncoding
from protocols.records.encode.features import FeatureMap, Parsed
from protocols.records.encode.study import Encoding, arrays_of, hourly_of, pictures_of
from protocols.records.encode.table import TableEncoding
from protocols.records.encode.token_fitting import token_doubts
from protocols.records.faults import CheckResult
from protocols.records.outcome import Outcome
from protocols.records.read.headers import select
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
        """Only images need anything learnt."""
        if not (encoding.images and pool):
            return cls(encoding, {}, device)
        from learners.images.vectors import learn_vectors

        images = encoding.images.rows(pictures_of(pool))
        return cls(encoding, learn_vectors(images, seed=seed, device=device), device)

    def accepts_learnt(self) -> bool:
        """Whether `learnt` has the shapes that the encoding fixes, and finite numbers."""
        shapes: dict[str, tuple[int, ...]] = {}
        if self.encoding.images:
            from learners.images.vectors import learnt_shapes

            shapes = learnt_shapes(self.encoding.images)
        if self.encoding.tokens:
            try:
                TokenModel.read(self.learnt, self.encoding.tokens)
            except ValueError:
                return False
            shapes |= {name: self.learnt[name].shape for name in NAMES if name in self.learnt}
        return shapes == {name: each.shape for name, each in self.learnt.items()} and all(
            each.dtype == np.float32 and np.isfinite(each).all() for each in self.learnt.values()
        )

    def token_scores(self, records: Records) -> Floats:
        """Return (records, scores): what the learnt weights make of their codes and words."""
        tokens = self.encoding.tokens
        assert tokens
        return TokenModel.read(self.learnt, tokens).scores(
            TokenInputs.of(records, tokens, self.device)
        )

    def scored(self, records: Records) -> tuple["Encoder", Records]:
        """Return an encoder that reads the scores as plain columns, and the records with those."""
        if not self.encoding.tokens:
            return self, records
        scores = pd.DataFrame(self.token_scores(records), records.table.index, self.encoding.scores)
        table = pd.concat([records.without(*self.encoding.scores).table, scores], axis="columns")
        return self.without_tokens, replace(records, table=table)

    @cached_property
    def without_tokens(self) -> "Encoder":
        learnt = {name: each for name, each in self.learnt.items() if name not in NAMES}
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

        encoding, source = self.encoding, records.source
        found = check_table(encoding.static, records.table, source, doubts=doubts, parsed=parsed)
        if encoding.tokens:
            select(records.table, encoding.tokens.columns, source)
            found.doubts += token_doubts(encoding.tokens, records) if doubts else []
        if encoding.events and encoding.events.variables:
            from protocols.records.events.fitting import check_events

            found.extend(check_events(encoding.events, hourly_of(records), source))
        if encoding.arrays:
            from protocols.records.arrays.fitting import array_faults

            found.found += array_faults(encoding.arrays, arrays_of(records), source)
        if encoding.images:
            from protocols.records.images.fitting import cropped_images, image_faults

            pictures = pictures_of(records)
            found.found += image_faults(encoding.images, pictures, files=files, every=every_image)
            found.doubts += cropped_images(encoding.images, pictures, source) if doubts else []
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

    def inputs(self, records: Records, model: str = LINEAR, *, lenient: bool = False) -> Rows:
        """One entry a record, in the form that `model` reads. Features lie on the exact grid.

        `lenient` blanks an image that cannot be read, where an error would tell of a patient.
        """
        encoder, records = self.scored(records)
        encoding = encoder.encoding
        if encoding.images:
            images = encoding.images.rows(pictures_of(records), lenient=lenient)
            if not model_spec(model).flat:
                return images
            from learners.images.vectors import vectors

            own = vectors(images, self.learnt, device=self.device)
            return snap_features(np.hstack([_features(encoding, records), own]))
        if encoding.arrays and not model_spec(model).flat:
            return encoding.arrays.rows(arrays_of(records), folded=model_spec(model).waveforms)
        if encoding.events and not model_spec(model).flat:
            static = _features(encoding.static, records)
            return encoding.events.sequences(hourly_of(records), static)
        return _features(encoding, Records(encoding.table(records), records.source))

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
        encoding = self.encoding
        parsed = encoding.static.parse(records.table, records.source).columns
        for rows in batches(len(records), RECORDS_AT_ONCE):
            own = slice(rows[0], rows[-1] + 1)
            static = np.array([np.zeros(len(rows)), *(part[own] for c in parsed for part in c)]).T
            static = np.fmin(static, np.inf, order="C") + 0.0  # one spelling of a gap, and of 0
            rest: Iterable[bytes] = [b""] * len(rows)
            if encoding.events:
                rest = encoding.events.contents(hourly_of(records)[rows])
            elif encoding.arrays:
                rest = map(
                    encoding.arrays.content, (arrays_of(records)[row] for row in rows[:, None])
                )
            elif encoding.images:
                images = encoding.images.rows(pictures_of(records), lenient=True)
                rest = [image.tobytes() for image in images[rows]]
            if encoding.tokens:
                tokens = encoding.tokens.contents(records.take(rows))
                rest = map(bytes.__add__, rest, tokens)
            yield from (row.tobytes() + more for row, more in zip(static, rest, strict=True))

    def architecture(self, model: str, outcome: Outcome) -> Architecture:
        events, images, variables = self.encoding.events, self.encoding.images, 0
        shape: tuple[int, ...] = (self.encoding.size + (images.features if images else 0),)
        if images and not model_spec(model).flat:
            shape = images.shape
        elif self.encoding.arrays and not model_spec(model).flat:
            shape = _array_shape(self.encoding.arrays, model_spec(model))
        elif events and not model_spec(model).flat:
            variables = len(events.variables)
            shape = events.window, 3 * variables + self.without_tokens.encoding.static.size
        fields = {
            "name": model,
            "input_shape": shape,
            "outputs": len(outcome.classes),
            "multi_label": outcome.separate_outputs,
            "variables": variables,
        }
        return validated(Architecture, fields)

    def augmentation(self, model: str) -> "Augment | None":
        images = self.encoding.images
        if not images or model_spec(model).flat:
            return None
        from learners.images.augmentation import flip_and_rotate

        wanted = model_spec(model).augments if images.augment is None else images.augment
        return flip_and_rotate if wanted else None


def _array_shape(arrays: ArrayEncoding, spec: ModelSpec) -> tuple[int, ...]:
    if not spec.built_in:
        return arrays.shape
    if not (spec.waveforms and len(arrays.sides) == 1):
        raise InputError(
            f"{spec.name} cannot read arrays of shape {arrays.shape}. logistic and mlp read their "
            "summaries, cnn1d reads waveforms, and a plug-in gets any shape as it is."
        )
    return arrays.folded_shape


def _features(encoding: TableEncoding, records: Records) -> Floats:
    return snap_features(encoding.encode(records.table, records.source))
