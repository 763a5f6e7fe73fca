"""Fitting a student to teachers that are not boosted: to their labels, or to their mean."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from aggregator.learning import Learning
from aggregator.methods.ensemble_pool import CorrectionFit, Fit, head_counts
from learners.model import Model
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.request import Content
from protocols.study.totals import NoisyTotal
from student.training.label_spreading import Clusters, clustered, least_certain, typical
from student.training.ridge import Ridge, applied

# The prior variance of a linear teacher's logits, and the ridge on the covariance lent to it.
REACH, LENT_RIDGE = 60, 2
DOUBTFUL_SHARE = 1 / 3

# For images that fall into clusters.
CLUSTER_REACH = 200.0
SHARPNESS = 10.0
GUESSES_PENALTY = 0.1

# For the teachers' mean.
SPAN = 1.0  # in log odds
LEAST_SLOPE = 0.1  # of the one that teachers who all agree would have
NOISE_PENALTY = 0.1  # on a whole mean, whose minor axes hold mostly DP-SGD's noise
CHANCE_MARGIN = 1.5  # times the variance that chance alone would give the teachers' mean correction
WHITENING_RIDGE = 4  # times the features' mean variance
WHITENED_SCALE = 0.45  # at which the clip shortens only the gradients of surprising outcomes
MAX_WHITENED = 2_000


class Labelling(Fit):
    """Teachers name each query's likeliest class, and the student learns those labels, as published.

    Later rounds ask about the records of which the student is least certain.
    """

    def __init__(self, learning: Learning) -> None:
        super().__init__(learning)
        spreads = clustered(self.study.outcome, self.study.encoding)
        self._clusters = Clusters(self.features, self.generator) if spreads else None
        self._counted = learning.baseline is not None
        self._fractions: Floats = np.zeros((0, self.teacher.outputs))
        self._guesses: Floats = self._fractions

    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        order = self.least_asked()
        among = order[: max(step.queries, len(order) - len(np.unique(self.asked)))]
        if len(self._guesses):
            doubtful = max(step.queries, round(DOUBTFUL_SHARE * len(among)))
            among = self.generator.permutation(among[least_certain(self._guesses[among], doubtful)])
        if self._clusters:
            among = among[typical(self._clusters.places[among], step.queries, self.generator)]
        places = np.sort(among[: step.queries])
        linear = self.teacher.spec.linear and self.study.method.teachers == "plain"
        start = self.start() if self._counted else {}
        return places, VotesRequest(
            self.queries(places), start=start, basis=self._prior_root() if linear else None
        )

    def learn(self, total: NoisyTotal[Votes], places: Ints) -> None:
        counts, answers = total.values, total.step.answers
        counts = counts if total.answered is None else counts[total.answered]
        fractions, noise = np.eye(answers)[counts.argmax(axis=2)], 0.0
        if self._counted:
            voters = max(float(counts.sum(axis=2).mean()), 1)
            fractions = (counts - counts.mean(axis=2, keepdims=True)) / voters + 1 / answers
            noise = total.variance * (1 - 1 / answers) / voters**2
        self._fractions = np.r_[self._fractions, self.teacher.link.answered(fractions)]
        if self._clusters:
            self._guesses = self._clusters.spread(self.asked, self._fractions, noise)
        elif not self.study.outcome.separate_outputs:
            rows = Ridge.of(self.features[self.asked]).fit(self._fractions)
            self._guesses = applied(rows, self.features)

    def student(self) -> Model:
        if not self._clusters:
            return self.models.train(self.wanted, self._fractions, places=self.asked)
        # The student learns the best guess at each record of the pool.
        best = np.eye(self.teacher.outputs)[self._guesses.argmax(axis=1)]
        rows = self.ridge.fit(best, GUESSES_PENALTY)
        return self.models.taught(self.wanted, SHARPNESS * applied(rows, self.features))

    def _prior_root(self) -> Floats:
        """Return a root of a linear teacher's prior covariance, with the intercept first."""
        mean, variances = self.ridge.mean, self.ridge.spreads / len(self.features) + 1e-12
        if self._clusters:  # whose features are whitened already
            root = np.eye(len(mean)) * math.sqrt(CLUSTER_REACH / variances.sum())
        else:
            ridged = (variances + LENT_RIDGE * variances.mean()) * math.sqrt(len(mean))
            root = self.ridge.axes * np.sqrt(REACH / ridged)
        intercept = np.full((1, 1), 0.1 if self._clusters else 2.0)
        return np.block([[intercept, -(mean @ root)[None]], [np.zeros((len(mean), 1)), root]])


class Averaging(CorrectionFit):
    """The student takes the mean correction of teachers that stay the same in every round.

    Each query's reference is the estimate so far, plus a shift that is drawn evenly from ±`SPAN`.
    How the votes fall with that shift turns them into logits. A student that is `warm` takes only as
    much of the mean as the teachers' disagreement cannot explain.
    """

    def __init__(self, learning: Learning, first: Model, *, warm: bool) -> None:
        super().__init__(learning)
        self._first = self.base = first
        self._warm, self._rounds = warm, 0
        self._mean: Floats = np.zeros((len(self.rows), self.linear.link.heads))
        self._measured = self._mean[:0]

    def training(self) -> Content:
        basis = self._whitening
        return super().training() | ({} if basis is None else {"basis": basis})

    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        places = np.sort(self.least_asked()[: step.queries])
        reference = self._mean[places] + self.generator.uniform(
            -SPAN, SPAN, self._mean[places].shape
        )
        asked = VotesRequest(self.queries(places), reference=reference, basis=self._whitening)
        if self.study.method.teachers == "dp-sgd":
            return places, asked
        return places, replace(asked, base=self._first.weights, start=self.start())

    def learn(self, total: NoisyTotal[Votes], places: Ints) -> None:
        reference = total.request.content["reference"]
        voters = max(float(total.values.sum(axis=2).mean()), 1)
        leads, shifts = head_counts(total.values) / voters, reference - self._mean[places]
        slope = -np.mean(leads * shifts) / np.mean(np.square(shifts))
        # Over even shifts, the lead of teachers that all agree is their distance over 2 × SPAN.
        gain = np.clip(slope, LEAST_SLOPE / (total.step.answers * SPAN), 1 / (2 * SPAN))
        measured = self._mean[places] + (leads + slope * shifts) / gain
        self._measured, self._rounds = np.r_[self._measured, measured], self._rounds + 1
        # The first round's references were far off, so later rounds replace it.
        later = slice(len(places) if self._rounds > 1 else 0, None)
        penalty = None if self._warm else NOISE_PENALTY
        rows = Ridge.of(self.features[self.asked[later]]).fit(self._measured[later], penalty)
        self._mean = applied(rows, self.features)
        kept = 1.0
        if self._warm:
            split = 1 - 4 * np.square(leads).mean() + 2 * total.variance / voters**2
            rows, kept = self._beyond_chance(split, total.coverage)
        self.missed = kept * (self._measured - self._mean[self.asked])
        added = self.linear.link.output_moves(rows.T).T
        added = np.pad(added, ((0, 0), (0, self._first.expansion.size)))
        self.base = Model.linear(
            self.linear, self._first.rows + kept * added, self._first.expansion
        )

    def _beyond_chance(self, split: float, coverage: float) -> tuple[Floats, float]:
        """Return the weights of the mean correction, and the share of it that chance cannot explain.

        Two teachers fall on opposite sides of a reference as often as they are far apart, which
        `split` measures. Clipping makes all shift and stretch the scores alike, and that is left to
        the calibration.
        """
        moves, logits = self._mean.copy(), self._first.logits(self.features)
        for own, scores in zip(moves.T, self.linear.link.head_logits(logits).T, strict=True):
            design = np.column_stack([np.ones(len(scores)), scores])
            own -= design @ np.linalg.lstsq(design, own)[0]
        teachers = max(2, round(self.study.teachers * coverage))
        apart = SPAN * max(split, 0) * teachers / (teachers - 1)
        chance = math.pi / 4 * apart**2 / teachers if self.study.teachers > 1 else math.inf
        return self.ridge.fit(moves), max(0, 1 - CHANCE_MARGIN * chance / (moves.var() + 1e-12))

    @cached_property
    def _whitening(self) -> Floats | None:
        """The basis in which linear DP-SGD teachers learn, with a row for the intercept.

        It centres the features and shrinks their leading axes, which would take up the whole clip.
        """
        private = self.teacher.spec.linear and self.study.method.teachers == "dp-sgd"
        if not private or self.linear.features > MAX_WHITENED:
            return None
        axes, variances = self.ridge.axes, self.ridge.spreads / len(self.features) + 1e-6
        gains = 1 / (variances + WHITENING_RIDGE * variances.mean())
        matrix = WHITENED_SCALE * (axes * np.sqrt(gains / np.mean(gains * variances))) @ axes.T
        return np.vstack([-self.ridge.mean @ matrix, matrix]).astype(np.float32)
