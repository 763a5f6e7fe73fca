"""A split's records, joined and encoded once for all the arms that are trained on it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np
import pandas as pd

from aggregator.planning.tokens import reads_tokens
from aggregator.pool import Pool, patient_column
from learners.architecture import Architecture
from learners.encoder import Encoder
from learners.examples import Examples
from learners.model import Model
from learners.specs import LINEAR
from protocols.arrays import Bools, Floats, Ints, Rows
from protocols.observer import Observer
from protocols.outcomes import Targets, outcome_kind
from protocols.privacy.noise import Entropy
from protocols.records.encode.study import Encoding
from protocols.records.records import Records
from protocols.study.settings import Settings
from protocols.study.study import Study
from simulations.comparison.common_tokens import with_common_tokens
from simulations.preparing import Simulation, draft_for_sizes
from simulations.splitting import Split
from student.counts import CountTable
from student.tasks import Task, task_of

NO_NOISE = 1e-6  # the variance that exact counts are given, since fits divide by it

Made = TypeVar("Made")


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedSplit:
    """A split whose hospitals' records are one table, so that work on it is done once for them all.

    `hospital` gives each row of `records` its place in `names`. Rows are in that order.
    """

    records: Records
    hospital: Ints
    names: tuple[str, ...]
    pool: Records
    test: Records | None

    @classmethod
    def of(cls, data: Split) -> Self:
        tables = list(data.hospitals.values())
        return cls(
            records=Records.joined(tables, "The hospitals' records"),
            hospital=np.repeat(np.arange(len(tables)), list(map(len, tables))),
            names=tuple(data.hospitals),
            pool=data.pool,
            test=data.test,
        )

    @cached_property
    def rows(self) -> dict[str, Ints]:
        """Each hospital's rows of `records`."""
        ends = np.searchsorted(self.hospital, np.arange(len(self.names) + 1))
        return {name: np.arange(*ends[at : at + 2]) for at, name in enumerate(self.names)}

    def only(self, kept: Bools) -> Self:
        """Return it with some of the rows. A hospital with none left drops out."""
        present, hospital = np.unique(self.hospital[kept], return_inverse=True)
        names = tuple(self.names[at] for at in present)
        return replace(self, records=rows_of(self.records, kept), hospital=hospital, names=names)

    def split(self) -> Split:
        """Return it with a table for each hospital."""
        tables = {name: self.records.take(rows, name) for name, rows in self.rows.items()}
        return Split(tables, self.pool, self.test)


def rows_of(records: Records, kept: Bools) -> Records:
    return records if kept.all() else records.take(np.flatnonzero(kept))


def labelled(split: Split, study: Study) -> JoinedSplit:
    """Return the split without the rows that have no label."""
    kind, data, test = outcome_kind(study.outcome), JoinedSplit.of(split), split.test
    if test is not None:
        test = rows_of(test, kind.read(test, study.label)[0])
    return replace(data.only(kind.read(data.records, study.label)[0]), test=test)


def truth_of(records: Records, study: Study) -> Bools:
    kind = outcome_kind(study.outcome)
    return kind.events(kind.read(records, study.label)[1])


def patients_of(records: Records, settings: Settings) -> Ints:
    """Return each row's patient, numbered from 0."""
    column = settings.data.patient
    if column and records.has(column):
        return np.asarray(pd.factorize(records.ids(column))[0])
    return np.arange(len(records))


@dataclass(eq=False)
class EncodedRecords:
    """Labelled records, in the forms that models and audits read."""

    records: Records
    study: Study
    encoder: Encoder
    _inputs: dict[str, Rows] = field(default_factory=dict)
    _reread: "EncodedRecords | None" = None

    @cached_property
    def task(self) -> Task:
        return task_of(self.study.outcome)

    @cached_property
    def targets(self) -> Targets:
        return self.task.kind.read(self.records, self.study.label)[1]

    @cached_property
    def truth(self) -> Bools:
        return self.task.kind.events(self.targets)

    @cached_property
    def counts(self) -> CountTable:
        """The outcome's overall counts, without noise."""
        counts = self.task.kind.counts(self.targets).sum(axis=0)
        return CountTable(
            counts[:, None], np.full(counts.shape, NO_NOISE), np.zeros((len(counts), 0))
        )

    @property
    def baseline(self) -> Floats:
        return self.task.baseline(self.counts)

    @cached_property
    def patients(self) -> Ints:
        return patients_of(self.records, self.study)

    @property
    def outcome(self) -> Ints | Bools:
        """The classes as the audits take them."""
        if self.study.outcome.separate_outputs or self.study.outcome.binary:
            return self.truth
        return np.asarray(self.truth.argmax(axis=1))

    @property
    def features(self) -> Floats:
        inputs = self.inputs(LINEAR)
        return inputs if isinstance(inputs, np.ndarray) else inputs[np.arange(len(inputs))]

    def inputs(self, model: str) -> Rows:
        if model not in self._inputs:
            self._inputs[model] = self.encoder.inputs(self.records, model)
        return self._inputs[model]

    def read_by(self, encoder: Encoder) -> "EncodedRecords":
        """Return the records under a student's encoder, which may have learnt from its study."""
        for known in filter(None, (self, self._reread)):
            own = known.encoder
            alike = own.learnt is encoder.learnt or not (own.learnt or encoder.learnt)
            if alike and own.encoding == encoder.encoding:
                return known
        self._reread = EncodedRecords(self.records, self.study, encoder)
        return self._reread

    def scores(self, model: Model) -> Floats:
        return model.scores_of(self.inputs, self.study.running.device)

    def examples(self) -> Examples:
        model = self.study.student_model
        link = self.encoder.architecture(model, self.study.outcome).link
        return Examples(
            inputs=self.inputs(model),
            targets=link.class_probabilities(self.truth.astype(np.float32)),
            patient=self.patients,
            augment=self.encoder.augmentation(model),
        )

    def risks(self, outputs: pd.DataFrame) -> Floats:
        """Return each head's probability, from a model's outputs for an outcome with classes."""
        return outputs.to_numpy()[:, -len(self.study.outcome.heads) :]

    def score(self, outputs: pd.DataFrame, rows: Bools | slice = slice(None)) -> dict[str, float]:
        """Return the outcome's measures of a model's outputs, on some of the rows."""
        columns = {str(name): column.to_numpy()[rows] for name, column in outputs.items()}
        return self.task.score(self.targets[rows], columns)

    def headline(self, outputs: pd.DataFrame, rows: Bools | slice = slice(None)) -> float:
        return self.score(outputs, rows).get(self.task.measures[0].key, math.nan)

    def take(self, rows: Ints) -> "EncodedRecords":
        arrays = {m: x[rows] for m, x in self._inputs.items() if isinstance(x, np.ndarray)}
        return EncodedRecords(self.records.take(rows), self.study, self.encoder, dict(arrays))


@dataclass(frozen=True, eq=False)
class Trial:
    """A scenario's labelled records, encoded once for all arms.

    `settings` are unresolved, so each arm gets its own defaults for this cohort. An `encoding` that
    they gave on this pool saves fitting it again. A part of a `whole` trial has that one's features.
    """

    settings: Settings
    data: JoinedSplit
    entropy: Entropy
    encoding: Encoding | None = None
    whole: "Trial | None" = None
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, simulation: Simulation, settings: Settings | None = None) -> Self:
        """Return a trial on a simulation's own split, by default with its settings."""
        data = labelled(simulation.data, simulation.study)
        return cls(settings or simulation.study, data, simulation.entropy)

    @cached_property
    def study(self) -> Study:
        """The study whose encoding and declared sizes the baselines share."""
        return self._drafted(self.settings, self.encoding)

    @property
    def task(self) -> Task:
        return self.train.task

    @cached_property
    def encoder(self) -> Encoder:
        """How a record is read without `Features`, which only linear arms have."""
        return with_common_tokens(self._first_encoder, self.data.pool)

    @cached_property
    def _first_encoder(self) -> Encoder:
        running = self.study.running
        return Encoder.learn(
            self.study.encoding, self.data.pool, seed=running.seed or 0, device=running.device
        )

    @cached_property
    def train(self) -> EncodedRecords:
        return self.part(self.data.records)

    @cached_property
    def test(self) -> EncodedRecords:
        assert self.data.test is not None
        return self.part(self.data.test)

    @cached_property
    def teachers_patients(self) -> Ints:
        """Each training row's patient, where one who is at two hospitals counts as two."""
        patients = patients_of(self.data.records, self.settings)
        return np.asarray(pd.factorize(self.data.hospital * len(patients) + patients)[0])

    @property
    def architecture(self) -> Architecture:
        return self.encoder.architecture(self.study.student_model, self.study.outcome)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Return what `make` does, which is kept for the other arms."""
        if key not in self._made:
            self._made[key] = make()
        return cast(Made, self._made[key])

    def part(self, records: Records) -> EncodedRecords:
        return EncodedRecords(records, self.study, self.encoder)

    def draft(self, settings: Settings) -> Study:
        """Return the study of these records with another budget or method."""
        if settings == self.settings:
            return self.study
        own, other = self.study.method, settings.method
        alike = own.queries == other.queries and own.teacher_model == other.teacher_model
        alike &= reads_tokens(own) == reads_tokens(other)
        alike &= own.student_model == (other.student_model or other.teacher_model)
        encoding = reusable_encoding(self.study) if alike else None
        return self.once(settings.model_dump_json(), lambda: self._drafted(settings, encoding))

    def simulation(self, settings: Settings) -> Simulation:
        return Simulation(self.draft(settings), self.data.split(), self.entropy)

    def pool(self, study: Study) -> Pool:
        if study.encoding != self.study.encoding:
            return Pool.open(study, self.data.pool)
        return Pool(self.data.pool, self._first_encoder, patient_column(study.data, study.outcome))

    def _drafted(self, settings: Settings, encoding: Encoding | None) -> Study:
        patients = self.teachers_patients
        sizes = {name: int(np.ptp(patients[rows])) + 1 for name, rows in self.data.rows.items()}
        return draft_for_sizes(settings, sizes, self.data.pool, self.entropy, Observer(), encoding)


def reusable_encoding(study: Study) -> Encoding | None:
    """Return the encoding, unless drafting it also changed the study's settings."""
    return None if study.method.queries == "synthetic" else study.encoding
