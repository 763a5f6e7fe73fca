"""The features that all linear arms share: those of the student that graded votes teach.

Choosing its splines and pairs is part of fedpate's ε. The other arms get them free of charge.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from aggregator.learning import Learning
from aggregator.methods.graded_rounds import asked_in
from learners.model import Model
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints, Rows
from protocols.study.methods.graded import GradedVotes
from protocols.study.settings import DEFAULT_EPSILON, MethodSettings, Settings
from simulations.comparison.direct import direct_learning
from simulations.comparison.ridge import evidence_ridge
from simulations.comparison.trial import EncodedRecords, Trial

ROWS_AT_ONCE, MAX_POOL_ROWS = 4096, 10_000
LARGEST_EPSILON = 1000  # that a study can have


class Whitening(NamedTuple):
    """A basis, each coordinate's mean square in the pool, and the precision of its weight's prior."""

    basis: Floats
    squares: Floats
    precisions: Floats


@dataclass(frozen=True, eq=False)
class Features:
    """A *design* has a 1, the encoding's features, and the splines and pairs of `learning`'s student.

    A *basis* is a matrix B of other coordinates: weights w on design @ B are B @ w on the design.
    """

    trial: Trial
    learning: Learning
    _last: list[Floats] = field(default_factory=list)

    @classmethod
    def of(cls, trial: Trial, epsilon: float = math.inf) -> "Features":
        """Return those at a budget.

        Without privacy they are the audits', or the default budget's if that is larger. But a score
        of codes or words is itself a model, so that is learnt almost without noise.
        """
        if math.isinf(epsilon):
            usual = max(trial.settings.privacy.epsilon, DEFAULT_EPSILON)
            epsilon = LARGEST_EPSILON if trial.study.encoding.tokens else usual
        whole = trial.whole or trial
        learning = direct_learning(whole, graded_settings(whole, epsilon))
        return trial.once(("features", epsilon), partial(cls, trial, learning))

    def read(self, part: EncodedRecords) -> EncodedRecords:
        """Return the records under the student's encoding, which has any ranges that the pool lacks."""
        return part.read_by(self.learning.pool.encoder)

    def design(self, part: EncodedRecords) -> Floats:
        return self._expanded(self.read(part).inputs(LINEAR))

    @cached_property
    def train(self) -> Floats:
        return self.design(self.trial.train)

    def train_in(self, basis: Floats) -> Floats:
        """Return the training records' coordinates. Those of the last basis are kept."""
        if not (self._last and np.array_equal(self._last[0], basis)):
            self._last[:] = basis, self.train @ basis.astype(np.float32)
        return self._last[1]

    @cached_property
    def pooled(self) -> tuple[Floats, Floats, float]:
        """`evidence_ridge` on all the training records, in the `smooth_basis`."""
        train, design = self.trial.train, self.train_in(self.smooth_basis())
        columns = self.learning.pool.encoder.encoding.columns
        kinds = np.minimum(self.groups, 2) + (self.groups == len(self._blocks) - 1)
        # The features of one column share a scale. Those of an image are in no column.
        own = [at for at, column in enumerate(columns) for _ in column.kinds]
        by_column = self.groups + len(columns)
        by_column[1 : 1 + len(own)] = own
        levels = [np.minimum(self.groups, 1), kinds, by_column]
        return evidence_ridge(train.task.kind, design, train.targets, train.baseline, levels)

    def model(self, weights: Floats) -> Model:
        """Return the model with these (design, heads) weights."""
        student = self.learning.model
        return Model.linear(student.architecture, weights.T, student.expansion)

    def scores(self, model: Model, part: EncodedRecords) -> Floats:
        return self.read(part).scores(model)

    @cached_property
    def groups(self) -> Ints:
        """Each column's group: 0 for the 1, 1 for the encoding's, then each spline, and the pairs."""
        sizes = [len(block) for block in self._blocks]
        return np.repeat(np.arange(len(sizes)), sizes)

    def smooth_basis(self, added: float = 1) -> Floats:
        """Return coordinates, centred on the pool, in which a ridge is the student's first prior.

        That makes a spline's neighbouring knots alike. `added` scales the splines and pairs, and at 0
        leaves them out.
        """
        basis = linalg.block_diag(*self._blocks) * np.where(self.groups > 1, added, 1)
        basis[0, 1:] = -self._pool.mean(axis=0) @ basis[:, 1:]
        return np.asarray(basis[:, basis.any(axis=0)])

    def whitening(self, added: float, damping: float) -> Whitening:
        """Return the pool's principal axes, and a prior under which logits vary by about 1.

        An axis of variance v is scaled by 1 / √(v + `damping` × a plain feature's mean variance). So
        strong axes are evened out, and weak ones, which would gather the noise, stay weak. An
        infinite `damping` scales none.
        """
        basis = self.smooth_basis(added)
        pool = self._pool @ basis[:, 1:].astype(np.float32)
        variances, axes = np.linalg.eigh((pool.T @ pool / len(pool)).astype(float))
        usual = self._pool[:, self.groups == 1].var(axis=0).mean() or 1
        variances = variances.clip(0)
        damped = np.ones_like(variances) if math.isinf(damping) else variances + damping * usual
        basis[:, 1:] = basis[:, 1:] @ axes / np.sqrt(damped)
        return Whitening(basis, np.r_[1, variances / damped], np.r_[0, variances.sum() / damped])

    def last_queries(self) -> Floats:
        """Return the basis in which the last round of graded votes clipped each gradient to 1."""
        total = self.learning.rounds[-1]
        step = self.learning.study.steps(GradedVotes)[total.request.release]
        return asked_in(self.learning, total.request, step).queries.full

    @cached_property
    def _pool(self) -> Floats:
        inputs = self.learning.pool.inputs(LINEAR)
        return self._expanded(inputs[np.arange(0, len(inputs), 1 + len(inputs) // MAX_POOL_ROWS)])

    @cached_property
    def _blocks(self) -> list[Floats]:
        student, tuning = self.learning.model, self.learning.tuning
        blocks: list[Floats] = [np.eye(1), np.eye(student.architecture.features)]
        for knots in student.expansion.splines.values():
            rises = np.minimum.outer(*[np.arange(len(knots))] * 2)
            covariance = tuning.knot_variance * np.eye(len(knots)) + tuning.rise_variance * rises
            blocks.append(np.linalg.cholesky(covariance))
        return [*blocks, math.sqrt(tuning.pair_variance) * np.eye(student.expansion.pairs)]

    def _expanded(self, inputs: Rows) -> Floats:
        expansion = self.learning.model.expansion
        parts = np.array_split(np.arange(len(inputs)), 1 + len(inputs) // ROWS_AT_ONCE)
        return np.vstack([expansion.design(inputs[rows]).astype(np.float32, "C") for rows in parts])


def graded_settings(trial: Trial, epsilon: float) -> Settings:
    """Return the user's settings if they ask for a linear student of graded votes, or else its own."""
    settings, method = trial.settings.with_options(epsilon=epsilon), trial.study.method
    if method.votes == "graded" and method.teacher_model == trial.study.student_model == LINEAR:
        return settings
    return settings.model_copy(update={"method": MethodSettings()})
