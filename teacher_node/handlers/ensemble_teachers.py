"""A hospital's ensemble of teachers: training them on their shards, and polling them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from safetensors.numpy import load, save

from learners.architecture import Architecture
from learners.devices import choose_device
from learners.encoder import Encoder
from learners.examples import Examples
from learners.linear.expansion import Expansion
from learners.linear.fixed_point import snap_features, snapped_weights
from learners.model import Model
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PrivateTraining, teacher_training
from learners.specs import LINEAR
from learners.teachers.linear import LinearTeachers
from learners.teachers.polling import Poll, poll_teachers
from learners.training import train_private_teachers
from protocols.arrays import Floats, Rows
from protocols.batches import Subset
from protocols.study.methods.ensemble import Training, VotesRequest
from protocols.study.request import nested, section
from teacher_node.kernel.work import Context


@dataclass(frozen=True)
class Teachers:
    """With a `base`, each teacher learns only a correction to that linear student's logits."""

    context: Context
    encoder: Encoder
    architecture: Architecture
    base: Model | None = None

    @property
    def _count(self) -> int:
        return self.context.study.teachers_at(self.context.hospital)

    @property
    def _patients_each(self) -> int:
        return self.context.study.patients_each(self.context.hospital)

    def train_privately(
        self, step: Training, optimizer: OptimizerSettings, basis: Floats | None
    ) -> bytes:
        """Return the weights of every DP-SGD teacher, as safetensors."""
        training = PrivateTraining(
            release=step.release,
            patients=self._patients_each,
            optimizer=optimizer,
            physical_batch=self.architecture.physical_batch,
        )
        start, examples = None, self._examples()
        if basis is not None:
            examples = replace(examples, inputs=_in_basis(_whole(examples.inputs), basis))
        if self.base:  # A correction starts at nothing.
            start = self.architecture.spec.constant_weights(self.architecture, seed=optimizer.seed)
        teachers = train_private_teachers(
            self.architecture,
            examples,
            training,
            teachers=self._count,
            entropy=self.context.entropy,
            start=start,
            device=choose_device(self.context.device),
        )
        arrays = [nested(str(at), weights) for at, weights in enumerate(teachers)]
        return save({k: np.array(v, order="C") for each in arrays for k, v in each.items()})

    def polls(self, asked: VotesRequest, seed: int) -> Iterator[Poll]:
        """Yield the logits of the teachers that do not abstain. `seed` must be public."""
        if self.context.trained is not None:
            queries = (
                asked.queries if asked.basis is None else _in_basis(asked.queries, asked.basis)
            )
            return self._private_polls(self.context.trained, queries)
        if self.architecture.spec.linear and asked.basis is not None:
            return self._linear_polls(asked.queries, asked.basis)
        return self._plain_polls(asked, seed)

    def _linear_polls(self, queries: Floats, basis: Floats) -> Iterator[Poll]:
        """These teachers read the splines and pairs of their `base` too."""
        model, cohort, rows = self.architecture, self.context.cohort, self.context.cohort.taught()
        features = cohort.inputs(model.name, self.encoder)[rows]
        if self.base and self.base.expansion.size:
            design = self.base.expansion.design
            features, queries = (
                np.ascontiguousarray(design(each)[:, 1:], np.float32)
                for each in (features, queries)
            )
        teachers = LinearTeachers(
            features,
            cohort.truth[rows],
            cohort.teacher(self._count)[rows],
            teachers=self._count,
            device=choose_device(self.context.device),
        )
        repeats = 1 + ((self.context.study.data.most_rows or 1) - 1) / 8  # most have far fewer
        return teachers.logits(
            self.base.rows if self.base else np.zeros((model.outputs, len(basis))),
            basis,
            queries,
            usual_rows=round(repeats * self._patients_each),
            link=model.link,
        )

    def _plain_polls(self, asked: VotesRequest, seed: int) -> Iterator[Poll]:
        model, examples, queries = self.architecture, self._examples(), asked.queries
        if asked.basis is not None:
            padding = (0, 0), (0, model.features - asked.basis.shape[1])
            inputs, queries = (
                np.pad(_in_basis(each, asked.basis), padding)
                for each in (_whole(examples.inputs), queries)
            )
            examples = replace(examples, inputs=inputs)
        return poll_teachers(
            model,
            examples,
            teacher_training(
                model, rows=self._patients_each, head_start=bool(asked.start), seed=seed
            ),
            queries,
            teachers=self._count,
            device=choose_device(self.context.device),
            start=asked.start or None,
        )

    def _private_polls(self, trained: bytes, queries: Floats) -> Iterator[Poll]:
        arrays, device = load(trained), choose_device(self.context.device)
        for at in range(self._count):
            weights = section(arrays, str(at))
            logits = predict_logits(self.architecture, weights, queries, device=device)
            yield Poll(np.array([at]), logits[None])

    def _examples(self) -> Examples:
        cohort, model = self.context.cohort, self.architecture
        rows, offsets = cohort.taught(), None
        if self.base:
            offsets = self.base.logits(Subset(cohort.inputs(LINEAR, self.encoder), rows))
            if cohort.made_up:  # At even odds every teacher is fitted, which sets the reply's time.
                offsets[:] = 0
        return Examples(
            inputs=Subset.of(cohort.inputs(model.name, self.encoder), rows),
            targets=model.link.class_probabilities(cohort.truth[rows].astype(np.float32)),
            patient=cohort.teacher(2**62)[rows],
            teacher=cohort.teacher(self._count)[rows],
            augment=self.encoder.augmentation(model.name),
            offsets=offsets,
        )


def _whole(inputs: Rows) -> Floats:
    return inputs[np.arange(len(inputs))]


def _in_basis(features: Floats, basis: Floats) -> Floats:
    """Return a 1 and the features, times `basis`. The product is exact, and goes back on the grid."""
    return snap_features((Expansion().design(features) @ snapped_weights(basis)).astype(np.float32))
