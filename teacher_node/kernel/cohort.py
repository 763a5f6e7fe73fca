"""A hospital's labelled records for one study, and the keyed hashes that deal its patients."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from learners.architecture import Weights
from learners.encoder import Encoder, Features
from learners.specs import LINEAR
from protocols.arrays import Bools, Floats, Ints, Rows
from protocols.outcomes import Targets, outcome_kind
from protocols.privacy.noise import Entropy
from protocols.records.encode.features import Parsed
from protocols.records.encode.table import Category
from protocols.records.records import Records, patient_numbers
from protocols.study.steps import Moments, Step
from protocols.study.study import Study

Hashes = NDArray[np.uint64]


class Cohort:
    """Rows without a label are left out. `secret` is the hospital's own, and outlives restarts.

    A patient's teacher, and whether they are held out, follow from their own id alone.
    """

    made_up: ClassVar[bool] = False
    """Whether it is a rehearsal's. No request may make that much quicker than real rows would be."""

    def __init__(
        self, records: Records, study: Study, secret: Entropy, *, truth: Targets | None = None
    ) -> None:
        """With `truth`, every row has those targets in place of its own."""
        labelled = np.ones(len(records), bool)
        if truth is None:
            labelled, truth = outcome_kind(study.outcome).read(records, study.label)
        self.unlabelled = int((~labelled).sum())
        self.records = records.take(np.flatnonzero(labelled)) if self.unlabelled else records
        self._targets: Targets = truth[labelled]
        self._study, self._secret, self._encoder = study, secret, Encoder(study.encoding)
        #: A public number of rows, by which inputs are held or streamed. Their times differ.
        self.room_for = 0
        self._given = records.unfiltered or records
        self._inputs: dict[str, tuple[object, Rows]] = {}
        self._scored: tuple[bytes, Parsed] | None = None
        self.patient: Ints = np.arange(len(self._targets))
        if study.data.patient:
            self.patient = patient_numbers([self.records], study.data.patient)

    def __len__(self) -> int:
        return len(self._targets)

    @cached_property
    def truth(self) -> Targets:
        """Each row's targets."""
        return outcome_kind(self._study.outcome).of_patients(self._targets, self.patient)

    @cached_property
    def shares(self) -> Floats:
        """How much of a record each row is: all of one, unless a patient's rows add up to one."""
        if not outcome_kind(self._study.outcome).splits_patients:
            return np.broadcast_to(1.0, len(self))
        return np.asarray(1 / np.bincount(self.patient)[self.patient])

    @property
    def patients(self) -> int:
        return int(self.patient.max(initial=-1)) + 1

    @cached_property
    def held_out(self) -> Bools:
        """Which rows are kept for validation."""
        if not (share := self._study.method.validation):
            return np.zeros(len(self.patient), bool)
        return self._hashes[:, 1] / 2.0**64 < share

    @cached_property
    def cells(self) -> Parsed:
        """The columns of the study's encoding, with summaries of any events."""
        encoding = self._study.encoding
        return encoding.parse(encoding.table(self.records), self.records.source)

    @cached_property
    def groups(self) -> dict[Category, Ints]:
        """Each row's place in each of the study's groupings."""
        return {each: each.places(self.records.column(each.name)) for each in self._study.groups}

    def asked(self, step: Step) -> Ints:
        """Return the rows that a step reads. A smaller sample is part of every larger one."""
        sample = step.share_asked
        sampled = sample == 1 or self._hashes[:, 0] < np.uint64(sample * 2**64)
        return np.flatnonzero((self.held_out == step.held_out) & sampled)

    def lifetime_ids(self) -> Hashes | None:
        """Names for the patients that are the same in every study, if they have ids.

        They cover the whole file, because a formula reads everyone, whomever it selects.
        """
        if not (column := self._study.data.patient):
            return None
        return lifetime_ids(self._given, column, self._secret)

    def load(self, device: str = "auto") -> None:
        """Parse and hash the records now. Made-up cells could not show how long that takes."""
        _ = self.cells, self.groups, self.truth, self.shares, self._hashes
        if self._study.steps(Moments):
            self.one_row_each()
        for each in Encoder(self._study.encoding, device=device).modalities.values():
            each.load(self.records)

    def taught(self) -> Ints:
        """The rows that teachers learn from, in an order that no other patient can change."""
        rows = np.flatnonzero(~self.held_out)
        return rows[np.argsort(self._hashes[rows, 0], kind="stable")]

    def teacher(self, teachers: int) -> Ints:
        """Each row's teacher."""
        return (self._hashes[:, 0] % np.uint64(teachers)).astype(np.int64)

    def inputs(self, model: str = LINEAR, encoder: Encoder | None = None) -> Rows:
        """Return every row as `model` reads it, by default in the study's first encoding."""
        encoder = encoder or Encoder(self._study.encoding)
        version = encoder.encoding, _digest(encoder.learnt)
        if model not in self._inputs or self._inputs[model][0] != version:
            self._inputs.pop(model, None)
            with np.errstate(all="ignore"):
                own = encoder.inputs(
                    self.records,
                    model,
                    lenient=True,
                    cells=self._cells(encoder),
                    room_for=self.room_for,
                )
            self._inputs[model] = version, own
        return self._inputs[model][1]

    def features(self, encoder: Encoder) -> Rows:
        """As `inputs` for a linear model. A table's are made batch by batch, and never held whole."""
        if encoder.encoding.images:
            return self.inputs(LINEAR, encoder)
        if encoder.encoding.columns != self._encoder.encoding.columns:
            self._encoder = encoder
        return Features(self._encoder.feature_map, self._cells(encoder))

    def _cells(self, encoder: Encoder) -> Parsed:
        """Return `cells`, with the scores that an encoder's weights give any tokens."""
        if not encoder.encoding.tokens:
            return self.cells
        version = _digest(encoder.learnt)
        if self._scored is None or self._scored[0] != version:
            scores = [[own] for own in encoder.token_scores(self.records).T]
            self._scored = (
                version,
                Parsed(len(self), [*self.cells.columns[: -len(scores)], *scores]),
            )
        return self._scored[1]

    def one_row_each(self) -> Ints:
        """Return one row of each patient who is not held out, chosen among their own."""
        rows = np.flatnonzero(~self.held_out)
        if self.patients < len(self.patient):
            rows = rows[np.argsort(self._row_hashes[rows], kind="stable")]
        return np.sort(rows[np.unique(self.patient[rows], return_index=True)[1]])

    @cached_property
    def _hashes(self) -> Hashes:
        """Two keyed hashes of each row's patient: for the shard, and for the hold-out."""
        if self._study.data.patient:
            rows = np.empty(self.patients, int)
            rows[self.patient] = np.arange(len(self.patient))
            ids = self.records.ids(self._study.data.patient).array.take(rows)
            names = pa.array(ids).cast(pa.large_binary()).to_numpy(zero_copy_only=False).tolist()
        else:  # Identical rows are numbered, so that each is a unit of its own.
            rows, content = np.arange(len(self)), self._row_hashes
            copy = pd.Series(content).groupby(content).cumcount().to_numpy(np.uint64)
            names = [row.tobytes() for row in np.column_stack([content, copy])]
        return self._keyed(names, rows, "shards", words=2)[self.patient]

    @cached_property
    def _row_hashes(self) -> Hashes:
        """Of what the study reads in a row, so that the spelling of a file makes no difference."""
        contents = Encoder(self._study.encoding).contents(self.records)
        groups = [self.groups[each] for each in self._study.groups]
        answers = np.column_stack([self.truth, *groups]).astype("<f8") + 0.0
        rows = (content + own.tobytes() for content, own in zip(contents, answers, strict=True))
        return self._keyed(rows, np.arange(len(self)), "rows", words=1)[:, 0]

    def _keyed(self, names: Iterable[bytes], rows: Ints, purpose: str, words: int) -> Hashes:
        """Hash the names of some `rows` under their hospital's key for this study and purpose."""
        return keyed_hashes(names, self._secret.child(purpose, self._study.id), words)


def _digest(learnt: Weights) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(learnt):
        digest.update(name.encode() + learnt[name].tobytes())
    return digest.digest()


def lifetime_ids(records: Records, column: str, secret: Entropy) -> Hashes:
    """Return a keyed hash of each patient's id, in the order of their first rows."""
    names = (name.encode() for name in records.ids(column).unique().tolist())
    return keyed_hashes(names, secret.child("lifetime"))[:, 0]


def keyed_hashes(names: Iterable[bytes], key: Entropy, words: int = 1) -> Hashes:
    fresh, digests = hashlib.blake2b(key=key.key, digest_size=8 * words).copy, bytearray()
    for name in names:
        (state := fresh()).update(name)
        digests += state.digest()
    return np.frombuffer(digests, "<u8").reshape(-1, words)
