"""Teachers vote on real pool records, and the student learns from the whole pool.

A ridge regression spreads the noisy votes from the queries to the rest of the pool. What it
misses at a query is kept, as far as that stands above the noise, for a student that is not linear.
"""

import math
from collections import Counter

import numpy as np
import pandas as pd
from scipy import special

from aggregator.methods.method import Start, Trainer
from learners.model import Model, class_probabilities
from learners.settings import private_optimizer
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload
from student.training.fitting import is_estimator
from student.training.label_spreading import Clusters
from student.training.pool_models import PoolModels
from student.training.query_choice import least_certain, typical
from student.training.ridge import Ridge, applied

RANKS, FINDING = ("lower", "higher"), ("absent", "present")
ONE_CLASS = 0.98
MAX_LEARNING_RATE_SCALE = 4
MAX_POOL_ROWS = 20_000
SCORE_SPREAD = 1.3  # the standard deviation of log odds that votes stand for, before calibration

# The prior variance of a linear teacher's logits, and the ridge on the covariance lent to it.
REACH, LENT_RIDGE = 0.2, 0.3

# For images that fall into clusters.
CLUSTER_REACH = 200.0
SHARPNESS = 10.0
GUESSES_PENALTY = 0.1
DOUBTFUL_SHARE = 1 / 3


class EnsembleTrainer(Trainer):
    """Without a baseline, as in the textbook recipe, teachers get no base rates and no head start."""

    def __init__(self, start: Start) -> None:
        study, pool, generator = start.study, start.pool.inputs, start.generator
        self._study, self._pool, self._generator = study, pool, generator
        outcome, encoder = study.outcome, start.pool.encoder
        prevalence = (
            None if start.baseline is None else start.baseline[:, 1] / start.baseline.sum(1)
        )
        self._teacher = encoder.architecture(study.method.teacher_model, outcome)
        self._student = encoder.architecture(study.student_model, outcome)
        # Images of several classes fall into clusters, which tables of risk do not.
        several = len(outcome.classes) > 2 and not outcome.multi_label
        clustered = several and study.method.votes == "class" and bool(study.encoding.images)
        size = len(pool(LINEAR))
        kept = min(size, max(MAX_POOL_ROWS, study.method.queries_per_round or 0))
        self._used = np.arange(kept) * size // kept
        self._features = pool(LINEAR)[self._used]
        self._clusters = Clusters(self._features, generator) if clustered else None
        self._ridge, self._bare = Ridge.of(self._features), prevalence is None
        self._prior: Floats = np.zeros(self._teacher.outputs)
        if prevalence is not None:
            fractions = class_probabilities(prevalence[None], multi_label=outcome.multi_label)[0]
            self._prior = special.logit(fractions) if outcome.multi_label else np.log(fractions)
        self._models = PoolModels(encoder, pool, self._used, self._ridge, self._prior, generator)
        self._logits: Floats = np.tile(self._prior, (kept, 1))
        self._guesses = self._logits
        self._weights: Floats = np.ones(kept)
        self._asked: Ints = np.zeros(0, int)
        self._fractions: Floats = np.zeros((0, self._teacher.outputs))
        self._rounds = 0
        self._winners: list[str] = []

    def request(self, step: Step, place: int) -> Payload:
        if not isinstance(step, Votes):
            return self._optimizer(averaged=self._study.teachers)
        rows, start = self._used[self._choose(step.queries)], self._start()
        queries, ranks = self._pool(self._teacher.name)[rows], step.question == "rank"
        linear = self._teacher.spec.linear and self._study.method.teachers == "plain"
        asked = VotesRequest(
            queries,
            start=start.weights if start else {},
            prior=None if ranks else self._prior,
            reference=start.scores(queries, self._study.running.device)
            if start and ranks
            else None,
            curvature=self._curvature() if linear else None,
        )
        return Payload(asked.content(), rows)

    def update(self, total: NoisyTotal) -> None:
        step, counts, rows = total.step, total.values, total.pool_rows
        if not isinstance(step, Votes) or rows is None:
            return
        if total.answered is not None:
            counts, rows = counts[total.answered], rows[total.answered]
        self._winners += self.labels(total)["label"].tolist()
        fractions, noise = np.eye(step.answers)[counts.argmax(axis=2)], 0.0
        if not self._bare:
            voters = max(float(counts.sum(axis=2).mean()), 1)
            fractions = (counts - counts.mean(axis=2, keepdims=True)) / voters + 1 / step.answers
            noise = total.variance * (1 - 1 / step.answers) / voters**2
        places = np.searchsorted(self._used, rows)
        if step.question == "rank":
            self._correct(places, fractions[..., 1], noise)
        else:
            self._label(
                places, fractions[..., 1] if self._teacher.multi_label else fractions[:, 0], noise
            )

    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        step, outcome = total.step, self._study.outcome
        assert isinstance(step, Votes) and total.pool_rows is not None
        by_head = step.question == "rank" or outcome.multi_label
        answers = RANKS if step.question == "rank" else FINDING if by_head else outcome.classes
        counts = total.values.reshape(-1, step.answers).astype(int)
        columns = {
            "question": step.question,
            "about": np.tile(outcome.heads, step.queries) if by_head else "",
            "pool_row": pd.array(total.pool_rows.repeat(step.heads), "Int64"),
            "label": np.array(answers)[counts.argmax(axis=1)],
        }
        if total.answered is not None:
            return pd.DataFrame(columns)[total.answered]
        return pd.DataFrame(columns | {f"count_{a}": counts[:, at] for at, a in enumerate(answers)})

    def warnings(self) -> list[str]:
        ((label, times),) = Counter(self._winners).most_common(1)
        share = times / len(self._winners)
        return [
            f"{share:.0%} of the released labels are {label!r}, so they say little. For a rare "
            "outcome, use graded or rank votes."
        ] * (share >= ONE_CLASS)

    def _optimizer(self, *, averaged: int) -> Payload:
        """Return how DP-SGD teachers move their weights. It has no bearing on the guarantee.

        Votes average the noise of `averaged` teachers, so each may step further than a lone model.
        """
        study = self._study
        alone = private_optimizer(
            self._teacher,
            patients=round(study.patients / study.teachers),
            epsilon=study.privacy.epsilon,
            delta=study.delta,
        )
        rate = alone.learning_rate * min(math.sqrt(averaged), MAX_LEARNING_RATE_SCALE)
        text = alone.model_copy(update={"learning_rate": rate}).model_dump_json()
        return Payload({"optimizer": np.frombuffer(text.encode(), np.uint8)})

    def student(self) -> Model:
        if self._bare and not self._clusters:
            return self._models.train(self._student, self._fractions, places=self._asked)
        return self._models.taught(self._student, self._logits, self._weights)

    def _choose(self, count: int) -> Ints:
        """Records that were asked about least: at random, or for images the typical doubtful ones."""
        times = np.bincount(self._asked, minlength=len(self._used))
        order = np.argsort(times + self._generator.random(len(times)))
        if not self._clusters:
            return np.sort(order[:count])
        among = order[: max(count, int((times == 0).sum()))]
        if self._rounds:
            doubtful = max(count, round(DOUBTFUL_SHARE * len(among)))
            among = among[least_certain(self._guesses[among], doubtful)]
        return np.sort(among[typical(self._clusters.places[among], count, self._generator)])

    def _start(self) -> Model | None:
        """Rank votes correct the last student. Class votes start afresh, lest they echo it."""
        teacher, method = self._teacher, self._study.method
        if self._bare or method.teachers == "dp-sgd" or is_estimator(teacher):
            return None
        if self._rounds and method.votes == "rank":
            return self._models.taught(teacher, self._logits, self._weights)
        return self._models.head_start(teacher)

    def _label(self, places: Ints, fractions: Floats, noise: float) -> None:
        """Class votes say the same thing in any round, so all are fitted together."""
        self._asked, self._fractions = np.r_[self._asked, places], np.r_[self._fractions, fractions]
        self._rounds += 1
        if self._clusters:  # The student learns the best guess at each record of the pool.
            self._guesses = self._clusters.spread(self._asked, self._fractions, noise)
            best = np.eye(fractions.shape[1])[self._guesses.argmax(axis=1)]
            rows = self._ridge.fit(best, GUESSES_PENALTY)
            self._logits = SHARPNESS * applied(rows, self._features)
        else:
            votes = self._spread(self._asked, self._fractions, noise)
            spread = votes.std(axis=0) if self._teacher.multi_label else 2 * votes.std()
            self._logits = self._prior + SCORE_SPREAD * votes / np.maximum(spread, 1e-9)

    def _correct(self, places: Ints, higher: Floats, noise: float) -> None:
        """Rank votes move the last student. Later rounds move it less, and noisy ones least."""
        self._asked, self._rounds = np.r_[self._asked, places], self._rounds + 1
        moves = self._spread(places, higher, noise) / higher.std(axis=0).clip(1e-9)
        moves = np.c_[-moves, moves] / 2 if self._study.outcome.binary else moves
        self._logits = self._logits + SCORE_SPREAD * moves / self._rounds

    def _spread(self, places: Ints, votes: Floats, noise: float) -> Floats:
        """The centred votes at every pool record. An unasked one weighs what the ridge explains."""
        spread = applied(Ridge.of(self._features[places]).fit(votes), self._features)
        missed = votes - spread[places]
        real = max(float(np.square(missed).mean()) - noise, 0)
        explained = float(spread[places].var(axis=0).mean())
        self._weights = np.full(len(spread), explained / (explained + real + 1e-12))
        self._weights[self._asked] = 1
        times = np.bincount(places)[places, None]
        np.add.at(spread, places, missed * real / (real + noise + 1e-12) / times)
        return np.asarray(spread - spread.mean(axis=0))

    def _curvature(self) -> Floats:
        """A root of a linear teacher's prior covariance, with the intercept first."""
        mean, variances = self._ridge.mean, self._ridge.spreads / len(self._features) + 1e-12
        if self._clusters:  # whose features are whitened already
            root = np.eye(len(mean)) * math.sqrt(CLUSTER_REACH / variances.sum())
        else:
            ridged = (variances + LENT_RIDGE * variances.mean()) * math.sqrt(len(mean))
            root = self._ridge.axes * np.sqrt((1 if self._bare else REACH) / ridged)
        intercept = np.full((1, 1), 2.0 if self._bare and not self._clusters else 0.1)
        return np.block([[intercept, -(mean @ root)[None]], [np.zeros((len(mean), 1)), root]])
