"""Boosting: in each round, new teachers learn what the student so far gets wrong.

A teacher's correction at a query q is about qᵀ K Σ r x, over its own rows x with residuals r, for
some kernel K. It votes on the sign of that. So the counts observe the hospitals' mean gradient g:

    votes for a head at q, less their mean  ≈  rows × gain × qᵀ K g / s(q)

Here s(q) is the standard deviation of one teacher's correction. `Posterior` turns g into weights.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import linalg

from aggregator.learning import Learning
from aggregator.methods.ensemble_pool import CorrectionFit, head_counts
from learners.model import Model
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Votes, VotesRequest
from protocols.study.totals import NoisyTotal
from student.graded.aiming import aimed_queries
from student.graded.fit import most_coordinates
from student.graded.growth import choose_expansion
from student.graded.pool_fit import LEAST_CURVATURE
from student.graded.posterior import Observation, Posterior
from student.graded.prior import Prior
from student.graded.repair import Design, Shift
from student.training.ridge import Ridge, applied

# The gain, as measured on stroke and adult. The sign of a Gaussian would have 0.4.
LINEAR_GAIN, FIRST_GAIN, LATER_GAIN, SHOWN_GAIN = 0.3, 0.25, 0.15, 0.18
KERNEL_RIDGE = 2  # of the mean curvature, in the kernel that stands for a teacher of any model
TEACHER_VARIANCE = 0.04  # of the part of such a teacher's vote that owes nothing to the gradient
MISFIT = (
    0.3  # of the votes' signal: what that kernel gets wrong of a teacher that reads every feature
)
SHOWN_AXES, MOST_BLENDS = 24, 100
BASE_RATE_ERROR = 0.03  # in log odds, between the pool's mean risk and the hospitals'
PRIOR_COUNTS = (2, 3, 1)
PATIENTS_FOR_A_SPLINE, ADDED_FEATURES = 150, (100, 150)
LOGITS_A_SHARE = 4  # the correction that a share of the teachers, beyond an even split, stands for
SCORE_WIDTH = 0.5  # in deviations of the noise: where the influence of one count levels off


class Boosting(CorrectionFit):
    """`baseline` is the released mean of the outcome's counts, which gives the first student."""

    def __init__(self, learning: Learning, baseline: Floats) -> None:
        super().__init__(learning)
        self._kind, self._baseline, self._size = learning.task.kind, baseline, learning.rows
        self._encoding, self._rounds = learning.pool.encoder.encoding, 0
        # A gain that is only roughly known must not be taken for curvature.
        tuning = replace(learning.tuning, secant_deviations=math.inf, prior_counts=PRIOR_COUNTS)
        unmoved = np.zeros(self.linear.features)
        self._tuning, most = tuning, most_coordinates(len(baseline), tuning)
        self._design = Design.of(self.features, Shift(unmoved, 0, unmoved > 0), most, tuning)
        self._heads = [
            Posterior(start, self._prior(), self._design.inflation, tuning)
            for start in self._kind.first_logits(baseline)
        ]
        self._refresh()

    def request(self, step: Votes) -> tuple[Ints, VotesRequest]:
        """Queries are drawn where the student is unsure, as the teachers' rows are."""
        doubt = self._curvatures.mean(axis=1, dtype=float)
        drawn = self.generator.choice(len(doubt), step.queries, False, doubt / doubt.sum())
        places = np.sort(drawn)
        asked = VotesRequest(self.queries(places), base=self.base.weights)
        if not self.teacher.spec.linear:
            return places, replace(asked, start=self.start(), basis=self._shown_axes())
        root = self._aimed_root(step)
        spread = self._response(places, root @ root.T)[1]
        return places, replace(asked, basis=self._design.lift @ root, spread=spread)

    def learn(self, total: NoisyTotal[Votes], places: Ints) -> None:
        step, content = total.step, total.request.content
        teachers = self.study.teachers * total.coverage
        votes, missed, variance = _denoised(total, self._design.pool[places, 1:])
        self.missed = np.r_[self.missed, LOGITS_A_SHARE * missed / teachers]
        if self.teacher.spec.linear:
            root = self._design.lowered(content["basis"].astype(float))
            (response, spread), gain = self._response(places, root @ root.T), LINEAR_GAIN
        else:
            shown: Floats = np.eye(len(self._hessian))[:, 1:]
            axes, gain = shown.shape[1], LATER_GAIN if self._rounds else FIRST_GAIN
            if "basis" in content:
                shown = self._design.lowered(content["basis"].astype(float))
                axes, gain = min(axes, SHOWN_AXES), SHOWN_GAIN
            else:
                fitted = (votes - missed).var(axis=0).mean() * len(places) / axes
                variance += MISFIT * max(fitted - variance, 0)
            response, spread = self._response(places, self._usual_kernel(shown))
            spread = np.sqrt(np.square(spread).mean(axis=0, keepdims=True))
            variance += TEACHER_VARIANCE * teachers * len(places) / axes
        gain *= self._size * total.coverage * math.sqrt(2 / step.answers)
        shortfalls = self._baseline[:, 1] / self._baseline.sum(axis=1) - self._risks.mean(axis=0)
        for at, head in enumerate(self._heads):
            rows = np.column_stack([gain * response / spread[:, at, None], votes[:, at]])
            rows = (rows - rows.mean(axis=0)) / math.sqrt(variance)
            if self._rounds and not self.teacher.spec.linear:
                rows = _without_echo(rows, self._design.pool[places] @ head.weights)
            rows = linalg.qr(rows, mode="r")[0][: min(rows.shape) - 1]
            # Teachers centre their votes, so the intercept's gradient comes from the base rate.
            intercept = np.r_[np.eye(1, len(head.weights))[0], shortfalls[at]]
            rows = np.vstack([rows, intercept / (BASE_RATE_ERROR * head.hessian[0, 0])])
            head.observe(Observation(rows[:, :-1], rows[:, -1], self._size))
        self._rounds += 1
        if self._rounds == 1:
            self._add_splines()
        self._refresh()

    def _refresh(self) -> None:
        """Work out the student, its risks on the pool and the Hessians, at the current weights."""
        weights = np.stack([head.weights for head in self._heads], axis=1)
        design, logits = self._design, self._design.pool @ weights
        self.base = Model.linear(self.linear, (design.lift @ weights).T, design.expansion)
        self._risks = self.linear.link.probabilities(self.base.logits(self.features))
        self._risks = self._risks[:, -len(self._heads) :]
        self._curvatures = self._kind.curvature(logits, self._baseline).clip(LEAST_CURVATURE)
        for head, curvature in zip(self._heads, self._curvatures.T, strict=True):
            head.set_hessian(design.hessian(curvature))
        self._hessian = np.mean([head.hessian for head in self._heads], axis=0)

    def _response(self, places: Ints, kernel: Floats) -> tuple[Floats, Floats]:
        """Return qᵀ K for each centred query, and its (queries, heads) s(q)."""
        queries = self._design.pool[places]
        response = (queries - queries.mean(axis=0)) @ kernel
        variances = [((response @ head.hessian) * response).sum(axis=1) for head in self._heads]
        return response, np.sqrt(np.column_stack(variances) * self._rows_each + 1e-12)

    def _aimed_root(self, step: Votes) -> Floats:
        """Return a root of a linear teacher's prior covariance K, wider where the student knows less.

        The votes then have the information K H K of graded votes that are aimed by water-filling.
        Each teacher has about one degree of freedom.
        """
        H, left = self._hessian, len(self.study.steps(Votes)) - self._rounds
        signal = (self._size * LINEAR_GAIN / step.scale) ** 2 * H[0, 0] / self._rows_each
        axes = aimed_queries(self._heads, signal * step.queries * left, len(H), self._tuning)
        lengths = np.sqrt(((H @ axes) * axes).sum(axis=0))
        return np.asarray(axes / np.sqrt(lengths * lengths.sum() * self._rows_each))

    def _usual_kernel(self, shown: Floats) -> Floats:
        """Return the kernel of a ridge regression on the `shown` axes, with a free intercept."""
        H, centred = self._hessian, shown.copy()
        centred[0] -= H[0] @ shown / H[0, 0]
        curvature = centred.T @ H @ centred
        ridge = KERNEL_RIDGE * curvature.diagonal().mean() * np.eye(len(curvature))
        return np.asarray(centred @ linalg.solve(curvature + ridge, centred.T, assume_a="pos"))

    def _shown_axes(self) -> Floats | None:
        """Return blends of the few axes where the student knows least, or None to show the features.

        A tree on a dozen patients picks among a hundred features nearly at random. Among many blends
        of a few axes, it finds one close to its shard's own direction. The first round still shows
        the features as they are, so that any that stands out is found.
        """
        H, teacher = self._hessian, self.teacher
        flat = teacher.input_shape == self.linear.input_shape
        if not (self._rounds and flat) or teacher.spec.trained_weights(teacher):
            return None
        most = min(SHOWN_AXES, self.linear.features)
        axes = aimed_queries(self._heads, 1, most, self._tuning)
        deviations = np.sqrt(((H @ axes) * axes).sum(axis=0) / H[0, 0])
        size = min(MOST_BLENDS, self.linear.features), axes.shape[1]
        blends = np.linalg.qr(self.generator.standard_normal(size))[0].T
        blends /= np.linalg.norm(blends, axis=0)
        return np.asarray(self._design.lift @ (axes / deviations) @ blends)

    def _add_splines(self) -> None:
        """Linear teachers can be lent the student's splines and pairs, if the votes can support some."""
        steps = self.study.steps(Votes).values()
        signal = self._size * math.sqrt(sum(each.release.count / each.scale**2 for each in steps))
        least, most = ADDED_FEATURES
        size = min(most, int(signal / PATIENTS_FOR_A_SPLINE), len(self.rows) // 2)
        table = self._design.features is not None and not self._encoding.images
        if not (self.teacher.spec.linear and table and size >= least):
            return
        weights = np.stack([(self._design.lift @ head.weights)[1:] for head in self._heads])
        unmoved = np.zeros(self.linear.features)
        added = choose_expansion(
            self._encoding, self.features, weights, size, unmoved, self._tuning
        )
        if added.size:
            self._design = self._design.expanded(added, self.features)
            for head in self._heads:
                head.grow(self._prior())

    def _prior(self) -> Prior:
        return Prior.of(self._design, self._encoding, self._tuning)

    @property
    def _rows_each(self) -> float:
        return self._size / self.study.teachers


def _without_echo(rows: Floats, scores: Floats) -> Floats:
    """Return the centred (responses, votes), less what follows the student's `scores`.

    A small shard seldom has a row at high risk without the event, so its teacher echoes the student
    by about 0.4 of its logits. The calibration finds their scale instead.
    """
    responses = rows[:, :-1]
    echo = responses @ np.linalg.lstsq(responses, scores - scores.mean(), rcond=1e-6)[0]
    return np.asarray(rows - np.outer(echo, echo @ rows) / (echo @ echo + 1e-12))


def _denoised(total: NoisyTotal[Votes], features: Floats) -> tuple[Floats, Floats, float]:
    """Return the `head_counts`, the part of them that `features` miss, and their noise's variance.

    Laplace noise has heavy tails, so bounding each count's residual removes a third of its
    variance. This is the one-step M-estimator (Bickel 1975), with a tanh for its score.
    """
    counts = total.values.reshape(len(features), -1)
    fitted = applied(Ridge.of(features).fit(counts), features)
    residuals, variance = counts - fitted, total.variance
    width = SCORE_WIDTH * math.sqrt(max(variance, np.square(residuals).mean()))
    scores = np.tanh(residuals / width)
    bounded = scores * width / max(1 - np.square(scores).mean(), 1e-3)
    if (kept := np.square(bounded).sum() / (np.square(residuals).sum() + 1e-12)) < 1:
        residuals, variance = bounded, variance * max(kept, 1 / 2)
    fitted, missed = (head_counts(each.reshape(total.step.shape)) for each in (fitted, residuals))
    return fitted + missed, missed, variance * (1 - 1 / total.step.answers)
