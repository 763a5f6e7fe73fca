"""One scenario, read once for all the arms that are trained on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from aggregator.pool import Pool
from learners.architecture import Architecture
from learners.encoder import Encoder
from learners.examples import Examples
from learners.model import Model, class_probabilities
from learners.specs import LINEAR
from protocols.arrays import Bools, Floats, Ints, Rows
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.encode.study import Encoding
from protocols.records.records import Records
from protocols.study.settings import Settings
from protocols.study.study import Study
from simulations.comparison.joined import JoinedSplit
from simulations.comparison.scenarios import labelled, patients_of
from simulations.preparing import Simulation, draft_for_sizes
from student.student import Student
from student.tasks import task_of
from student.tasks.task import Targets


@dataclass(eq=False)
class EncodedRecords:
    """Labelled records, in the forms that models and audits read."""

    records: Records
    study: Study
    encoder: Encoder
    _inputs: dict[str, Rows] = field(default_factory=dict)

    @cached_property
    def targets(self) -> Targets:
        return task_of(self.study.outcome).read(self.records, self.study.label)[1]

    @cached_property
    def truth(self) -> Bools:
        return task_of(self.study.outcome).events(self.targets)

    @cached_property
    def patients(self) -> Ints:
        return patients_of(self.records, self.study)

    @property
    def outcome(self) -> Ints | Bools:
        """The truth as the audits take it."""
        if self.study.outcome.multi_label or self.study.outcome.binary:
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

    def examples(self) -> Examples:
        multi_label = self.study.outcome.multi_label
        return Examples(
            inputs=self.inputs(self.study.student_model),
            targets=class_probabilities(self.truth.astype(np.float32), multi_label=multi_label),
            patient=self.patients,
            augment=self.encoder.augmentation(self.study.student_model),
        )

    def take(self, rows: Ints) -> "EncodedRecords":
        arrays = {m: x[rows] for m, x in self._inputs.items() if isinstance(x, np.ndarray)}
        return EncodedRecords(self.records.take(rows), self.study, self.encoder, dict(arrays))


def model_scores(model: Model, part: EncodedRecords) -> Floats:
    return model.scores_of(part.inputs, part.study.running.device)


def student_scores(student: Student, part: EncodedRecords) -> Floats:
    """Return a student's scores. The records are encoded again only if its encoding has changed."""
    if not student.learnt and student.encoder.encoding == part.encoder.encoding:
        return model_scores(student.model, part)
    return student.scores(part.records)


@dataclass(frozen=True, eq=False)
class Trial:
    """A scenario's labelled records, encoded once for all arms.

    `settings` are unresolved, so each arm gets its own defaults for this cohort. An `encoding` that
    they gave on this pool saves fitting it again.
    """

    settings: Settings
    data: JoinedSplit
    entropy: Entropy
    encoding: Encoding | None = None

    @classmethod
    def of(cls, simulation: Simulation, settings: Settings | None = None) -> Self:
        """Return a trial on a simulation's own split, by default with its settings."""
        data = labelled(JoinedSplit.of(simulation.data), simulation.study)
        return cls(settings or simulation.study, data, simulation.entropy)

    @cached_property
    def study(self) -> Study:
        """The study whose encoding and declared sizes the baselines share."""
        return self._drafted(self.settings, self.encoding)

    @cached_property
    def encoder(self) -> Encoder:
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

    def part(self, records: Records) -> EncodedRecords:
        return EncodedRecords(records, self.study, self.encoder)

    def draft(self, settings: Settings) -> Study:
        """Return the study of these records with another budget or method."""
        if settings == self.settings:
            return self.study
        own, other = self.study.method, settings.method
        alike = own.queries == other.queries and own.teacher_model == other.teacher_model
        alike &= own.student_model == (other.student_model or other.teacher_model)
        return self._drafted(settings, reusable_encoding(self.study) if alike else None)

    def simulation(self, settings: Settings) -> Simulation:
        return Simulation(self.draft(settings), self.data.split(), self.entropy)

    def pool(self, study: Study) -> Pool:
        if study.encoding != self.study.encoding:
            return Pool.open(study, self.data.pool)
        return Pool(self.data.pool, self.encoder, study.data.patient)

    def _drafted(self, settings: Settings, encoding: Encoding | None) -> Study:
        patients = self.teachers_patients
        sizes = {name: int(np.ptp(patients[rows])) + 1 for name, rows in self.data.rows.items()}
        return draft_for_sizes(settings, sizes, self.data.pool, self.entropy, Observer(), encoding)


def reusable_encoding(study: Study) -> Encoding | None:
    """Return the encoding, unless drafting it also changed the study's settings."""
    return None if study.method.queries == "synthetic" else study.encoding
