"""The pool as the ensemble uses it, and the interface of what learns from its votes."""

import math
from abc import ABC, abstractmethod

import numpy as np

from aggregator.learning import Learning
from learners.model import BASE, Model
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.request import Content, nested
from protocols.study.totals import NoisyTotal
from student.training.pool_models import PoolModels
from student.training.ridge import Ridge

MAX_POOL_ROWS = 20_000
HELD_OUT_EVERY = 4  # of the queries, on which a student that is not linear must prove itself
CLEAR_GAIN = 2  # standard errors


class Fit(ABC):
    """It chooses each round's queries, and fits a student to the noisy votes on them.

    A *place* is an index of `rows`, the pool's records that may be queries. `learn` relies only on
    a request and its release, so a journal of them can be replayed.
    """

    def __init__(self, learning: Learning) -> None:
        study, pool = learning.study, learning.pool
        self.study, self.inputs, self.generator = study, pool.inputs, learning.generator
        self.teacher, self.wanted, self.linear = (
            pool.encoder.architecture(name, study.outcome)
            for name in (study.method.teacher_model, study.student_model, LINEAR)
        )
        size = len(pool.inputs(LINEAR))
        kept = min(size, max(MAX_POOL_ROWS, study.method.queries_per_round or 0))
        self.rows = np.arange(kept) * size // kept
        self.features = pool.inputs(LINEAR)[self.rows]
        self.ridge = Ridge.of(self.features)
        self.models = PoolModels(pool.encoder, pool.inputs, self.rows, self.ridge, self.generator)
        self.asked: Ints = np.zeros(0, int)

    @abstractmethod
    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        """Return the places to ask about, and what to send."""

    @abstractmethod
    def learn(self, total: NoisyTotal[Votes], places: Ints) -> None:
        """Take in the votes on the `places`, which `asked` already ends with."""

    @abstractmethod
    def student(self) -> Model:
        """Return the model of the kind that the study publishes."""

    def training(self) -> Content:
        """Return what DP-SGD teachers are given beside their optimiser."""
        return {}

    def queries(self, places: Ints) -> Floats:
        return self.inputs(self.teacher.name)[self.rows[places]]

    def least_asked(self) -> Ints:
        """Return every place, from the least asked about, with ties at random."""
        times = np.bincount(self.asked, minlength=len(self.rows))
        return np.argsort(times + self.generator.random(len(times)))

    def start(self) -> Content:
        """Return the weights that plain teachers start from, if they are fedpate's own networks."""
        plain = self.study.method.teachers == "plain"
        start = self.models.head_start(self.teacher) if plain else None
        return start.weights if start else {}


class CorrectionFit(Fit):
    """Teachers learn a correction to `base`, the linear student, and vote on its sign.

    What a linear model misses of their votes is kept for a student of another kind.
    """

    base: Model

    def __init__(self, learning: Learning) -> None:
        super().__init__(learning)
        self.missed: Floats = np.zeros((0, self.linear.link.heads))

    def training(self) -> Content:
        return nested(BASE, self.base.weights)

    def student(self) -> Model:
        """A network adds what was `missed` to `base`, as far as held-out queries bear that out."""
        student, link = self.wanted, self.linear.link
        if student.spec.linear or not len(self.missed):
            return self.base
        places, which, times = np.unique(self.asked, return_inverse=True, return_counts=True)
        missed = np.column_stack([np.bincount(which, each) / times for each in self.missed.T])
        size, held = float(missed.std()) + 1e-9, np.arange(1, len(places) + 1) % HELD_OUT_EVERY == 0
        added = self.models.train(
            student,
            link.probabilities(link.output_moves(missed[~held] / size)),
            places=places[~held],
            weights=times[~held].astype(float),
            start=self.models.head_start(student),
        )
        logits = self.models.logits(added)
        share = _borne_out(self.head_moves(logits[places[held]]), missed[held])
        if student.spec.stacked:
            return added.correcting(self.base, share)
        return self.models.taught(student, self.base.logits(self.features) + share * logits)

    def head_moves(self, logits: Floats) -> Floats:
        """Return the change in each head's log odds, if `logits` are added to equal ones."""
        link = self.linear.link
        return link.head_scores(logits) - link.head_scores(np.zeros((1, link.outputs)))


def head_counts(counts: Floats) -> Floats:
    """Return (queries, heads): the votes for raising each head, less the mean of its answers' counts."""
    centred = counts - counts.mean(axis=2, keepdims=True)
    return np.asarray(centred[..., 1] if counts.shape[2] == 2 else centred[:, 0])


def _borne_out(predicted: Floats, observed: Floats) -> float:
    """Return the slope of `observed` on `predicted`, or 0 unless it is clearly above that."""
    if len(predicted) <= CLEAR_GAIN**2:
        return 0.0
    predicted = predicted - predicted.mean(axis=0)
    products = predicted * observed
    clear = products.sum() > CLEAR_GAIN * math.sqrt(np.square(products).sum())
    return float(products.sum() / np.square(predicted).sum()) if clear else 0.0
