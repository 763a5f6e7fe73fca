"""Two fits side by side: of the outcome on all the terms, and of the exposure on the others.

With r the outcome's residual, w its curvature and e what the other terms leave of the exposure, the
fits solve Σ r x = 0 and Σ w e x = 0. The score Σ e r then depends on their errors only through their
product. docs/exposure.md has the method.

A function is a column of weights: for a constant, the features, the student's logit, the exposure,
and then each hospital. Every `learn` takes its queries from the request, so a journal can be replayed.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from learners.model import Model
from protocols.arrays import Bools, Floats
from protocols.outcomes import OutcomeKind
from protocols.study.methods.exposure import LOGIT_BINS, LOGITS, ExposureRequest, at_logits
from student.baselines import Baselines

DIRECTIONS = 6
"""The queries of a Newton step: a constant, the two fits, their last moves, and e."""

OUTCOME_SHARE = 0.6  # of a row's squared norm in a gradient
TYPICAL_ROWS, DRAWS, LIMIT_QUANTILE = 200, 20, 0.995
RIDGE = 0.15  # times a usual feature's variance, for what the pool may lack
CONSTANT = 0.3  # the constant's part of a row's norm, in the release of the covariance
LEAST_SPREAD, EIGENVALUE_FLOOR = 0.1, 0.6  # of the eigenvalues, relative to their mean
LEAST_SIGNAL = 0.6  # of a gradient's noise variance
HOSPITAL_DEVIATIONS = np.array(
    [0.6, 0.3]
)  # the most that is expected, in the logit and the exposure
# What a fit may be off by, unless its gradient shows more: in the logit, and as a share of e's spread
USUAL_ERRORS = np.array([0.6, 0.6])
FEW_DIMENSIONS = 50  # Below about this many, the product's variance was found to be understated.
UNSETTLED = 0.5  # the share of the last moves' change in the score that may be still to come
LONGEST_STEP = 0.7  # in the logits, as a root mean square
NEWTON_NORM = math.sqrt(1.5 * DIRECTIONS)
NEWTON_FLOOR = 0.1  # of a mean eigenvalue
GUESS_ERROR = 0.3  # of an entry in a Newton step's Hessian, before its release
WIDEST_CURVATURE = 2  # times its root mean square
LOGIT_REACH = 3.5  # standard deviations
SCORE_SCALES, OWN_SCORE_SCALES = np.array([0.94, 0.26, 0.22]), np.array([0.9, 0, 0.43])
TINY = 1e-9


class Noisy(NamedTuple):
    """A release, and the variance of its noise. It covers the share `coverage` of the patients."""

    values: Floats
    variance: float
    coverage: float


@dataclass(frozen=True)
class Start:
    """What is known before the exposure's own fit.

    Attributes:
        student: The linear student.
        weights: Its row for the first head.
        pool: (rows, features), the pool's.
        logits: (rows,), the student's on records like the hospitals'.
        block: The places of the exposure's own features.
        arms: (2, block), their values in each arm.
        counts: (2,), about how many patients each arm has.
        baseline: (1, cells), what the student's residuals were taken against.
        drift: (cells, features). If rows have entries, it starts with the means in each band.
    """

    student: Model
    weights: Floats
    pool: Floats
    logits: Floats
    block: slice
    arms: Floats
    counts: Floats
    baseline: Floats
    drift: Floats
    hospitals: Baselines


class ExposureFit:
    """The state of both fits.

    Attributes:
        logit, unexplained: The functions that give the outcome's logit, and e.
        baseline: What the residuals are taken against.
        counted: Once released, (2, bins) logits in each arm, and the patients at each.
        dispersion: The expected ratio of r² to w.
        hospital_variances: What the errors in each hospital's two intercepts add to the score's.
    """

    def __init__(self, kind: OutcomeKind, start: Start) -> None:
        self._kind, self._start, self.baseline = kind, start, start.baseline
        self._student, self._sizes = start.weights, start.hospitals.sizes
        self._patients, self._exposed = start.counts.sum(), start.counts[1] / start.counts.sum()
        self._spread = math.sqrt(self._exposed * (1 - self._exposed))
        size, hospitals, share = start.pool.shape[1], start.hospitals, self._exposed
        self._terms, self._within = size + 3, slice(1, size + 2)

        held, *in_arms = (self._held(own) for own in (start.arms.mean(axis=0), *start.arms))
        unexposed, exposed = (each[:, -1].mean() for each in in_arms)
        self._whitening = _first_whitening(held)
        self._whitening[start.block] = 0  # They are held constant, so their weights would wander.
        self._norm = math.sqrt(
            max(np.square((held - held.mean(0)) @ self._whitening).sum(1).mean(), 1)
        )
        weights, means = self._student[1 : 1 + size], hospitals.means.copy()
        own = hospitals.offsets[:, 0] - means @ weights - hospitals.intercept(weights[None])[0]
        means[:, start.block] = 0
        self._means = held.mean(axis=0) + np.column_stack([means, means @ weights])
        effect = exposed - unexposed
        self.logit = np.r_[-effect / 2, np.zeros(size), 1, effect, own]
        self.unexplained = np.r_[-share, np.zeros(size + 1), 1, np.zeros(len(own))]
        others, step = start.drift.copy(), start.arms[1] - start.arms[0]
        others[:, start.block] = 0
        arm = start.drift[:, start.block] @ step / (step @ step)
        self._drift = np.column_stack([others, others @ weights, arm])
        self._moves = np.zeros((len(self.logit), 2))
        self._typical = np.quantile(start.logits, (np.arange(TYPICAL_ROWS) + 0.5) / TYPICAL_ROWS)
        self.counted: tuple[Floats, Floats] | None = None
        self._unadjusted = np.ones(len(own))
        self._set_scales()
        # Until a release says more, the exposure may be confounded as far as the errors allow.
        self._product_variance: float = (
            self._information * self._spread * USUAL_ERRORS.prod()
        ) ** 2
        self._newton_variance, self.hospital_variances = 0.0, np.zeros(len(own))

    def _set_scales(self) -> None:
        """Bound the residuals and the curvature by what the student expects of them."""
        kind, logits = self._kind, np.tile(self._typical, DRAWS)[:, None]
        targets = kind.sample(logits, self.baseline, np.random.default_rng(0))
        residuals = kind.residuals(logits, targets, self.baseline)
        self._limit = max(1.0, float(np.quantile(np.abs(residuals), LIMIT_QUANTILE)))
        self._curvature = kind.curvature(LOGITS[:, None], self.baseline)[:, 0]
        usual = at_logits(self._curvature, self._typical) + TINY
        self._usual = math.sqrt(np.mean(usual**2))
        self._steepest = min(WIDEST_CURVATURE * self._usual, float(self._curvature.max()) + TINY)
        self._information: float = float(self._patients * usual.mean())
        self.dispersion = float(np.mean(residuals**2) / usual.mean())

    @property
    def effect(self) -> float:
        """The exposure's weight in the logit so far."""
        return float(self.logit[self._terms - 1])

    @property
    def error_variance(self) -> float:
        """The variance that the product of the two fits' errors adds to the score."""
        return self._product_variance + self._newton_variance + float(self.hospital_variances.sum())

    @property
    def adjusted(self) -> float:
        """The share of any confounding by hospital that their noisy intercepts can remove."""
        return float(1 - self._sizes @ self._unadjusted)

    @property
    def hospital_information(self) -> Floats:
        """About how large Σ w is at each hospital."""
        levels = self._centres @ self._without_exposure(self.logit)
        logits = self._typical + (levels - self._sizes @ levels)[:, None]
        own = at_logits(self._curvature, logits).mean(axis=1) * self._sizes
        return np.asarray(own / own.sum() * self._information + TINY)

    # The features' covariance

    def ask_covariance(self) -> ExposureRequest:
        """Rows are scaled well beyond a norm of 1, so that each adds the square of a unit vector."""
        queries = np.column_stack([CONSTANT * self._constant, self._whitened / self._norm])
        return replace(self._request(2 * queries), curvature=np.ones_like(LOGITS))

    def learn_covariance(self, asked: ExposureRequest, total: Noisy) -> None:
        """Whiten the features further, as far as the eigenvalues stand clear of the noise.

        Noise spreads them over Wigner's semicircle. One that lies beyond its `edge` is inverted as
        in the spiked model, and the others are shrunk towards their mean.
        """
        sums, noise = (total.values + total.values.T) / 2, math.sqrt(total.variance)
        if sums[0, 0] < 3 * noise or np.trace(sums[1:, 1:]) < 3 * noise * math.sqrt(len(sums)):
            return
        queries, constant = asked.weights[self._within, 3:], asked.weights[0, 2]
        moments, noise = sums * constant**2 / sums[0, 0], noise * constant**2 / sums[0, 0]
        shift = moments[0, 1:] / constant
        values, axes = np.linalg.eigh(moments[1:, 1:] - np.outer(shift, shift))
        shift *= max(0, 1 - len(shift) * (noise / constant) ** 2 / 2 / (shift @ shift))
        self._means = self._means + shift @ np.linalg.pinv(queries)
        mean, edge = max(values.mean(), TINY), noise * math.sqrt(2 * len(values))
        excess = values - mean
        signal = max(np.mean(excess**2) - edge**2 / 4, LEAST_SPREAD * mean**2)
        shrunk = np.minimum(excess * signal / (signal + edge**2 / 4), edge / 2)
        spikes = np.sqrt((excess**2 - edge**2).clip(0))
        variances = (mean + np.where(excess > edge, np.maximum(spikes, shrunk), shrunk)).clip(0)
        floored = np.hypot(variances, EIGENVALUE_FLOOR * np.clip(edge, 0.02 * mean, mean))
        self._whitening = queries @ axes / np.sqrt(floored)
        self._norm = math.sqrt(max((variances / floored).sum(), 1))

    # Each hospital's intercepts

    def ask_levels(self) -> ExposureRequest:
        return self._request(self._constant[:, None])

    def learn_levels(self, asked: ExposureRequest, total: Noisy, present: Bools) -> None:
        """Move each hospital's two intercepts by a Newton step, shrunk under a normal prior."""
        information = self.hospital_information[present, None]
        sums, noise = total.values[..., 0] * self._units(asked), self._noise(asked, total)
        scale = np.square(information).mean()
        seen = np.maximum(np.square(sums).mean(axis=0) - noise, LEAST_SIGNAL * noise) / scale
        prior = np.minimum(seen, HOSPITAL_DEVIATIONS**2)
        gains = information**2 * prior / (information**2 * prior + noise)
        steps, places = (
            (gains * sums / information).clip(-1, 1),
            self._terms + np.flatnonzero(present),
        )
        self.logit[places] += steps[:, 0]
        self.unexplained[places] -= steps[:, 1]
        self.hospital_variances[present] = (information * (1 - gains) * prior).prod(axis=1)
        best = np.square(information * HOSPITAL_DEVIATIONS)
        left = (noise / (best + noise)).prod(axis=1)
        self._unadjusted[present] *= left

    # The features' weights

    def ask_gradients(self) -> ExposureRequest:
        return self._request(self._whitened / self._norm)

    def learn_gradients(self, asked: ExposureRequest, total: Noisy) -> None:
        """Move both fits by a quasi-Newton step, shrunk by the share of it that is noise."""
        queries, dimensions = _queries(asked), self._norm**2
        sums, noise = total.values.T * self._units(asked), self._noise(asked, total)
        information = self._information * total.coverage
        seen = (np.square(sums).sum(axis=0) - len(sums) * noise) / dimensions
        clear = seen - 2 * noise * math.sqrt(2 * len(sums)) / dimensions
        usual = np.square(USUAL_ERRORS * [1, self._spread] * information / dimensions)
        signal = np.maximum(clear, np.minimum(np.maximum(seen, LEAST_SIGNAL * noise), usual))
        gains = signal / (signal + noise)
        self._moves = queries @ (gains * sums) * dimensions / information
        self._move(self._moves)
        unsettled = UNSETTLED * (gains * sums).prod(axis=1).sum() * dimensions / information
        left = dimensions**3 * (gains * noise).prod() / information**2
        self._product_variance = left * (1 + FEW_DIMENSIONS / dimensions) + unsettled**2

    # Newton's steps along a few functions, on which the hospitals' own Hessian is cheap

    def ask_newton(self, *, hessian: bool) -> ExposureRequest:
        fits = self._without_exposure(np.column_stack([self.logit, self.unexplained]))
        functions = np.column_stack([fits, self._moves])
        functions[0] -= self._sizes @ self._centres @ functions
        functions /= np.sqrt(self._gram(functions).diagonal() + 1e-6)
        # The symmetric root is the same on any machine, whatever signs the eigenvectors have.
        root = _inverse_root(self._gram(functions), NEWTON_FLOOR)
        unexplained = self.unexplained / max(self._spread, self._largest / 2)
        queries = np.column_stack([self._constant, functions @ root, unexplained]) / NEWTON_NORM
        asked = self._request(queries)
        return replace(asked, curvature=asked.curvature / self._steepest) if hessian else asked

    def learn_newton(self, asked: ExposureRequest, gradients: Noisy, hessian: Noisy) -> None:
        """This sets the scale of each fit and of its last move, and makes e orthogonal to the logit."""
        queries, unit = _queries(asked) * NEWTON_NORM, NEWTON_NORM**2 * self._steepest
        seen = (hessian.values + hessian.values.T) / 2 * unit / hessian.coverage
        noise, scale = (
            math.sqrt(hessian.variance) * unit / hessian.coverage,
            queries[self._terms - 1, -1],
        )
        guess = self._information * np.diag(
            np.r_[np.ones(DIRECTIONS - 1), (self._spread * scale) ** 2]
        )
        trust = 1 / (1 + (noise / (GUESS_ERROR * self._information)) ** 2)
        matrix, floor = guess + trust * (seen - guess), NEWTON_FLOOR * self._information + noise
        sums, variances = gradients.values.T * self._units(asked), self._noise(asked, gradients)
        signal = np.maximum(np.square(sums).mean(axis=0) - variances, variances)
        gains, per_query = signal / (signal + variances), NEWTON_NORM / gradients.coverage
        sums, left = sums * gains * per_query, gains * variances * per_query**2
        self._newton_variance = DIRECTIONS * left.prod() / self._information**2
        root, others = _inverse_root(matrix, floor), _inverse_root(matrix[:-1, :-1], floor)
        outcome = queries @ root @ root @ sums[:, 0]
        exposure = queries[:, :-1] @ others @ others @ sums[:-1, 1]
        self._information = float(np.clip(matrix[0, 0], *self._information * np.array([0.5, 2])))
        spread = math.sqrt(max(matrix[-1, -1], 0) / self._information) / scale
        most = math.sqrt(self._exposed * (1 - self._exposed))
        self._spread = float(np.clip(spread, 0.7 * self._spread, most))
        self._move(np.column_stack([outcome, exposure]))

    # The logits' distribution

    def ask_logits(self) -> ExposureRequest:
        function = self._without_exposure(self.logit)
        function[0] -= self._sizes @ self._centres @ function
        deviation = max(math.sqrt(self._gram(function[:, None]).item()), self._typical.std(), 0.1)
        return self._request(function[:, None] / (LOGIT_REACH * deviation))

    def learn_logits(self, asked: ExposureRequest, total: Noisy) -> None:
        """The baseline so far was the cohort's. A row's own may differ, as its hazard does."""
        query, function = _queries(asked)[:, 0], self._without_exposure(self.logit)
        scale = np.linalg.norm(function[1:]) / max(float(np.linalg.norm(query[1:])), TINY)
        logits = function[0] + scale * ((2 * np.arange(LOGIT_BINS) + 1) / LOGIT_BINS - 1 - query[0])
        counts = np.where(total.values > 1.5 * math.sqrt(total.variance), total.values, 0)
        if counts.any():
            self.counted = np.stack([logits, logits + self.effect]), counts
            both = self.counted[0].reshape(-1, 1)
            self.baseline = self._kind.own_baseline(self._start.baseline, both, counts.ravel())
            self._curvature = self._kind.curvature(LOGITS[:, None], self.baseline)[:, 0]

    # The score

    def ask_score(self, *, by_hospital: bool) -> ExposureRequest:
        scales = OWN_SCORE_SCALES if by_hospital else SCORE_SCALES
        scales = scales * np.array([1, 1, self._limit / self._steepest])
        return replace(self._request(np.zeros((len(self.logit), 0))), scales=scales)

    @staticmethod
    def score_units(asked: ExposureRequest) -> Floats:
        """Return what turns a score's entries into Σ e r, Σ (e r)² and Σ w e²."""
        both, (_, largest) = asked.limits.prod(), asked.limits
        return np.asarray(np.array([both, both**2, both * largest]) / asked.scales.clip(TINY))

    def _held(self, values: Floats) -> Floats:
        """Return the pool's features and the student's logit, with the exposure's features at these."""
        features = self._start.pool.copy()
        features[:, self._start.block] = values
        logits = self._start.student.expansion.design(features) @ self._student
        return np.column_stack([features, logits])

    def _request(self, queries: Floats) -> ExposureRequest:
        functions, start = np.column_stack([self.logit, self.unexplained, queries]), self._start
        scales = np.sqrt([OUTCOME_SHARE, 1 - OUTCOME_SHARE, 0])
        return ExposureRequest(
            student=self._student,
            expansion=start.student.expansion.arrays(),
            fixed=start.arms.mean(axis=0),
            baseline=self.baseline,
            weights=functions[: self._terms],
            offsets=functions[self._terms :],
            curvature=self._curvature,
            drift=self._drift @ self.unexplained[1 : self._terms],
            limits=np.array([self._limit, self._largest]),
            scales=scales / np.array([1, self._usual * self._largest, 1]),
        )

    @property
    def _largest(self) -> float:
        """A size that few rows' e exceeds: that of the rarer arm's, and part of the fit's spread."""
        share = self._exposed
        explained = math.sqrt(max(share * (1 - share) - self._spread**2, 0))
        return min(1, max(share, 1 - share) + 0.05 + 0.5 * explained, 4 * self._spread)

    @property
    def _constant(self) -> Floats:
        return np.eye(1, len(self.logit)).ravel()

    @property
    def _whitened(self) -> Floats:
        """Functions of the features that are about uncorrelated, and centred at each hospital."""
        centre, zeros = self._sizes @ self._means, np.zeros(self._whitening.shape[1])
        offsets = (centre - self._means) @ self._whitening
        return np.vstack([-centre @ self._whitening, self._whitening, zeros, offsets])

    @property
    def _centres(self) -> Floats:
        """(hospitals, weights): the mean of each term at each hospital."""
        ones = np.ones(len(self._means))
        return np.column_stack([ones, self._means, self._exposed * ones, np.diag(ones)])

    def _gram(self, functions: Floats) -> Floats:
        """Return a guess at the mean products of some functions."""
        within = np.linalg.pinv(self._whitening) @ functions[self._within]
        within = np.vstack([within, self._spread * functions[self._terms - 1]])
        between = self._centres @ functions
        return np.asarray(within.T @ within + between.T * self._sizes @ between)

    def _without_exposure(self, functions: Floats) -> Floats:
        others = functions.copy()
        others[self._terms - 1] = 0
        return others

    def _move(self, steps: Floats) -> None:
        length = math.sqrt(self._gram(steps[:, :1]).item())
        self.logit = self.logit + steps[:, 0] / max(1, length / LONGEST_STEP)
        self.unexplained = self.unexplained - steps[:, 1]

    def _units(self, asked: ExposureRequest) -> Floats:
        """Return what turns a gradient's two rows into sums of r and of w e."""
        return np.asarray(np.array([asked.limits[0], 1]) / asked.scales[:2])

    def _noise(self, asked: ExposureRequest, total: Noisy) -> Floats:
        return total.variance * self._units(asked) ** 2


def _queries(asked: ExposureRequest) -> Floats:
    return np.vstack([asked.weights, asked.offsets])[:, 2:]


def _first_whitening(pool: Floats) -> Floats:
    """Return (features, features) that whiten the pool's, with a ridge that grows as it gets smaller."""
    covariance = np.cov(pool.T)
    usual = max(covariance.diagonal()[covariance.diagonal() > TINY].sum(), 0.05) / max(
        (covariance.diagonal() > TINY).sum(), 1
    )
    ridge = RIDGE * usual * (0.1 + min(1, len(covariance) / len(pool)))
    root = linalg.cholesky(covariance + ridge * np.eye(len(covariance)))
    return np.asarray(linalg.solve_triangular(root, np.eye(len(root))))


def _inverse_root(matrix: Floats, floor: float) -> Floats:
    """Return the symmetric inverse square root, with no eigenvalue taken as less than `floor`."""
    values, axes = np.linalg.eigh(matrix)
    return np.asarray(axes / np.sqrt(np.hypot(values.clip(0), floor)) @ axes.T)
