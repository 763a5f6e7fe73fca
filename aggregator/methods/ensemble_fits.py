"""Fitting a student to the ensemble's noisy votes on pool records."""

import math

import numpy as np

from aggregator.learning import Learning
from learners.model import Model
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.totals import NoisyTotal
from student.training.label_spreading import Clusters, least_certain, typical
from student.training.pool_models import PoolModels
from student.training.ridge import Ridge, applied, nearest_linear

MAX_POOL_ROWS = 20_000
SCORE_SPREAD = 1.3  # the standard deviation of log odds that votes stand for, before calibration

# The prior variance of a linear teacher's logits, and the ridge on the covariance lent to it.
REACH, LENT_RIDGE = 0.2, 0.3

# For images that fall into clusters.
CLUSTER_REACH = 200.0
SHARPNESS = 10.0
GUESSES_PENALTY = 0.1
DOUBTFUL_SHARE = 1 / 3

# For corrections.
SPAN = 1.0  # in log odds
CHANCE_MARGIN = 1.5  # times the variance that chance alone would give the teachers' mean correction


class QueryPool:
    """The pool's records that may be queries, and which have been. A place is an index of `rows`."""

    def __init__(self, learning: Learning) -> None:
        self.study, self.generator = learning.study, learning.generator
        self.inputs, self._encoder = learning.pool.inputs, learning.pool.encoder
        self.teacher = self._encoder.architecture(
            self.study.method.teacher_model, self.study.outcome
        )
        self.student = self._encoder.architecture(self.study.student_model, self.study.outcome)
        size = len(self.inputs(LINEAR))
        kept = min(size, max(MAX_POOL_ROWS, self.study.method.queries_per_round or 0))
        self.rows = np.arange(kept) * size // kept
        self.features = self.inputs(LINEAR)[self.rows]
        self.ridge = Ridge.of(self.features)
        self.asked: Ints = np.zeros(0, int)

    def models(self, prior: Floats) -> PoolModels:
        return PoolModels(self._encoder, self.inputs, self.rows, self.ridge, prior, self.generator)

    def least_asked(self) -> Ints:
        """Return every place, from the least asked about, with ties at random."""
        times = np.bincount(self.asked, minlength=len(self.rows))
        return np.argsort(times + self.generator.random(len(times)))

    def mark_asked(self, rows: Ints) -> Ints:
        """Return the places of these rows of the pool."""
        places = np.searchsorted(self.rows, rows)
        self.asked = np.r_[self.asked, places]
        return places


class VoteFit:
    """A student from class or rank votes alone.

    A ridge regression spreads the noisy votes from the queries to the rest of the pool. What it
    misses at a query is kept, as far as that stands above the noise, for a student that is not linear.
    Without a `baseline`, as in the textbook recipe, teachers get no base rates and no head start.
    """

    def __init__(self, pool: QueryPool, baseline: Floats | None) -> None:
        study, link, outputs = pool.study, pool.teacher.link, pool.teacher.outputs
        self._pool, self._bare = pool, baseline is None
        # Images of several classes fall into clusters, which tables of risk do not.
        several = outputs > 2 and not study.outcome.separate_outputs
        clustered = several and study.method.votes == "class" and bool(study.encoding.images)
        self._clusters = Clusters(pool.features, pool.generator) if clustered else None
        self._prior: Floats = np.zeros(outputs)
        if baseline is not None:
            prevalence = baseline[:, 1] / baseline.sum(axis=1)
            self._prior = link.logits(link.class_probabilities(prevalence[None])[0])
        self._models = pool.models(self._prior)
        self._logits: Floats = np.tile(self._prior, (len(pool.rows), 1))
        self._guesses = self._logits
        self._weights: Floats = np.ones(len(pool.rows))
        self._fractions: Floats = np.zeros((0, outputs))
        self._rounds = 0

    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        """Return the rows of the pool to ask about, and what to send."""
        pool, study = self._pool, self._pool.study
        rows, start = pool.rows[self._choose(step.queries)], self._start()
        queries, ranks = pool.inputs(pool.teacher.name)[rows], step.question == "rank"
        linear = pool.teacher.spec.linear and study.method.teachers == "plain"
        return rows, VotesRequest(
            queries,
            start=start.weights if start else {},
            prior=None if ranks else self._prior,
            reference=start.scores(queries, study.running.device) if start and ranks else None,
            curvature=self._curvature() if linear else None,
        )

    def learn(self, total: NoisyTotal[Votes]) -> None:
        step, counts, rows = total.step, total.values, total.pool_rows
        assert rows is not None
        if total.answered is not None:
            counts, rows = counts[total.answered], rows[total.answered]
        fractions, noise = np.eye(step.answers)[counts.argmax(axis=2)], 0.0
        if not self._bare:
            voters = max(float(counts.sum(axis=2).mean()), 1)
            fractions = (counts - counts.mean(axis=2, keepdims=True)) / voters + 1 / step.answers
            noise = total.variance * (1 - 1 / step.answers) / voters**2
        places = self._pool.mark_asked(rows)
        self._rounds += 1
        if step.question == "rank":
            self._correct(places, fractions[..., 1], noise)
        else:
            self._label(self._pool.teacher.link.answered(fractions), noise)

    def student(self) -> Model:
        if self._bare and not self._clusters:
            return self._models.train(self._pool.student, self._fractions, places=self._pool.asked)
        return self._models.taught(self._pool.student, self._logits, self._weights)

    def _choose(self, count: int) -> Ints:
        """Return the places asked about least: at random, or for images the typical doubtful ones."""
        pool, order = self._pool, self._pool.least_asked()
        if not self._clusters:
            return np.sort(order[:count])
        among = order[: max(count, len(order) - len(np.unique(pool.asked)))]
        if self._rounds:
            doubtful = max(count, round(DOUBTFUL_SHARE * len(among)))
            among = among[least_certain(self._guesses[among], doubtful)]
        return np.sort(among[typical(self._clusters.places[among], count, pool.generator)])

    def _start(self) -> Model | None:
        """Rank votes correct the last student. Class votes start afresh, lest they echo it."""
        teacher, method = self._pool.teacher, self._pool.study.method
        if self._bare or method.teachers == "dp-sgd" or not teacher.spec.trained_weights(teacher):
            return None
        if self._rounds and method.votes == "rank":
            return self._models.taught(teacher, self._logits, self._weights)
        return self._models.head_start(teacher)

    def _label(self, fractions: Floats, noise: float) -> None:
        """Class votes say the same thing in any round, so all are fitted together."""
        self._fractions = np.r_[self._fractions, fractions]
        if self._clusters:  # The student learns the best guess at each record of the pool.
            self._guesses = self._clusters.spread(self._pool.asked, self._fractions, noise)
            best = np.eye(fractions.shape[1])[self._guesses.argmax(axis=1)]
            rows = self._pool.ridge.fit(best, GUESSES_PENALTY)
            self._logits = SHARPNESS * applied(rows, self._pool.features)
        else:
            votes = self._spread(self._pool.asked, self._fractions, noise)
            separate = self._pool.study.outcome.separate_outputs
            spread = votes.std(axis=0) if separate else 2 * votes.std()
            self._logits = self._prior + SCORE_SPREAD * votes / np.maximum(spread, 1e-9)

    def _correct(self, places: Ints, higher: Floats, noise: float) -> None:
        """Rank votes move the last student. Later rounds move it less, and noisy ones least."""
        moves = self._spread(places, higher, noise) / higher.std(axis=0).clip(1e-9)
        moves = self._pool.teacher.link.output_moves(moves)
        self._logits = self._logits + SCORE_SPREAD * moves / self._rounds

    def _spread(self, places: Ints, votes: Floats, noise: float) -> Floats:
        """The centred votes at every pool record. An unasked one weighs what the ridge explains."""
        spread = applied(Ridge.of(self._pool.features[places]).fit(votes), self._pool.features)
        missed = votes - spread[places]
        real = max(float(np.square(missed).mean()) - noise, 0)
        explained = float(spread[places].var(axis=0).mean())
        self._weights = np.full(len(spread), explained / (explained + real + 1e-12))
        self._weights[self._pool.asked] = 1
        times = np.bincount(places)[places, None]
        np.add.at(spread, places, missed * real / (real + noise + 1e-12) / times)
        return np.asarray(spread - spread.mean(axis=0))

    def _curvature(self) -> Floats:
        """A root of a linear teacher's prior covariance, with the intercept first."""
        mean, variances = (
            self._pool.ridge.mean,
            self._pool.ridge.spreads / len(self._pool.features) + 1e-12,
        )
        if self._clusters:  # whose features are whitened already
            root = np.eye(len(mean)) * math.sqrt(CLUSTER_REACH / variances.sum())
        else:
            ridged = (variances + LENT_RIDGE * variances.mean()) * math.sqrt(len(mean))
            root = self._pool.ridge.axes * np.sqrt((1 if self._bare else REACH) / ridged)
        intercept = np.full((1, 1), 2.0 if self._bare and not self._clusters else 0.1)
        return np.block([[intercept, -(mean @ root)[None]], [np.zeros((len(mean), 1)), root]])


class CorrectionFit:
    """A student from rank votes, where each teacher learnt a correction to the same linear `base`.

    Each query's reference is drawn evenly from ±`SPAN`. So the share of teachers above it is an unbiased
    measure of their mean correction, and how evenly they split shows how far they disagree. The student
    takes as much of the mean as their disagreement cannot explain.
    """

    def __init__(self, pool: QueryPool, base: Model) -> None:
        self._pool, self._base, nothing = pool, base, np.zeros(pool.teacher.outputs)
        self._models = pool.models(nothing)
        self._unmoved = pool.teacher.link.head_scores(nothing[None])
        self._moves: Floats = np.zeros((0, self._unmoved.shape[1]))
        self._chance: list[float] = []

    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        """Return the rows of the pool to ask about, and what to send."""
        pool = self._pool
        rows = pool.rows[np.sort(pool.least_asked()[: step.queries])]
        plain = pool.study.method.teachers == "plain"
        start = self._models.head_start(pool.teacher) if plain else None
        return rows, VotesRequest(
            pool.inputs(pool.teacher.name)[rows],
            start=start.weights if start else {},
            reference=self._unmoved + pool.generator.uniform(-SPAN, SPAN, step.shape[:2]),
        )

    def learn(self, total: NoisyTotal[Votes]) -> None:
        assert total.pool_rows is not None
        self._pool.mark_asked(total.pool_rows)
        voters = max(float(total.values.sum(axis=2).mean()), 1)
        leads = np.diff(total.values, axis=2)[..., 0] / voters
        # What the references alone explain is known, so it need not be left as noise.
        references = total.request.content["reference"] - self._unmoved
        moves = SPAN * leads + references * np.mean(-SPAN * leads * references) * 3 / SPAN**2
        self._moves = np.r_[self._moves, moves]
        # Two teachers fall on opposite sides of a reference as often as they are far apart.
        split = 1 - np.square(leads).mean() + 2 * total.variance / voters**2
        teachers = max(2, round(self._pool.study.teachers * total.coverage))
        apart = SPAN * max(split, 0) * teachers / (teachers - 1)
        self._chance.append(
            math.pi / 4 * apart**2 / teachers if self._pool.study.teachers > 1 else np.inf
        )

    def student(self) -> Model:
        correction, student = self._correction(), self._pool.student
        size = float(correction.std())
        if student.spec.linear or not student.spec.stacked:
            return (
                nearest_linear(self._base, self._pool.features, correction) if size else self._base
            )
        if not size:
            return self._models.constant(student).correcting(self._base, 0)
        network = self._models.taught(student, correction / size, np.ones(len(correction)))
        return network.correcting(self._base, size)

    def _correction(self) -> Floats:
        """Return (pool rows, outputs): what to add to the linear student's logits."""
        link = self._pool.teacher.link
        if not self._chance:
            return np.zeros((len(self._pool.features), link.outputs))
        moves = applied(
            Ridge.of(self._pool.features[self._pool.asked]).fit(self._moves), self._pool.features
        )
        # Clipping makes all teachers shift and stretch the scores alike. That is calibration's job.
        logits = link.head_logits(self._base.logits(self._pool.features))
        for own, scores in zip(moves.T, logits.T, strict=True):
            design = np.column_stack([np.ones(len(scores)), scores])
            own -= design @ np.linalg.lstsq(design, own)[0]
        kept = max(0, 1 - CHANCE_MARGIN * np.mean(self._chance) / (moves.var() + 1e-12))
        return np.asarray(kept * link.output_moves(moves))
