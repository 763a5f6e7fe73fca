"""What the votes so far say about one head's weights.

A Kalman filter tracks the hospitals' mean gradient of the log likelihood at the current weights.
The pool's Hessian turns that into evidence on the best weights, and a prior shrinks it as far as
the noise calls for. The pool is trusted only over short steps: the filter forgets in proportion to
each, and curvature that the next votes reveal is added.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from protocols.arrays import Floats
from student.graded.prior import Prior

PRIOR_STEPS = 2
FIRST_INTERCEPT_VARIANCE = 0.05
UNKNOWN = 100.0  # the variance of a gradient before any vote, as a multiple of the Hessian
FORGETTING = 0.1
DAMPING = 0.5
LEAST_LOG_BAYES_FACTOR = 3.0
LONGEST_STEP = 1.0  # in root mean square change of the log odds


@dataclass(frozen=True)
class Reading:
    """One round's votes: `values` = `design` @ the mean gradient + noise of variance 1.

    The mean is over about that many `rows`, which include those of the round before.
    """

    design: Floats
    values: Floats
    rows: float


class Posterior:
    """Weights are in a `Design`'s coordinates.

    Attributes:
        weights: The posterior mean, as far as the steps so far have reached it.
        covariance: The posterior covariance.
        hessian: The mean Hessian of the loss at `weights`, which `set_hessian` must keep current.
        remaining: How far `weights` still are from the mean, in root mean square log odds.
        freedom: The effective number of weights fitted, beside the intercept.
        surprises: Each round's squared distance from its forecast, which should come to about 1.
    """

    def __init__(self, intercept: float, prior: Prior, *, doubt: float) -> None:
        self._rows, self._doubt, self._intercept = 0.0, doubt, intercept
        self.weights: Floats = np.array([intercept])
        self._gradient: Floats = np.zeros(1)
        self._step: Floats = np.zeros(1)
        self.covariance = np.full((1, 1), FIRST_INTERCEPT_VARIANCE)
        self._added, self._error = np.zeros((1, 1)), np.zeros((0, 0))
        self.remaining, self.freedom, self.surprises = 0.0, 0.0, list[float]()
        self._prior = prior
        self.grow(prior)

    def grow(self, prior: Prior) -> None:
        """Add coordinates at the end, of which nothing is known but their `prior`."""
        self._prior, known = prior.continuing(self._prior), len(self.weights)
        more = (0, prior.basis.shape[0] - known)
        self.weights, self._gradient = np.pad(self.weights, more), np.pad(self._gradient, more)
        self._step, self._added = np.pad(self._step, more), np.pad(self._added, more)
        unknown = ((prior.basis * prior.variances) @ prior.basis.T).toarray()[known:, known:]
        self.covariance = linalg.block_diag(self.covariance, unknown)

    def set_hessian(self, on_pool: Floats) -> None:
        self.hessian = on_pool + self._added

    def observe(self, reading: Reading) -> None:
        """Take in votes that were cast at the current weights, and step towards the new mean."""
        self._filter(reading)
        hessian, basis = self.hessian, self._prior.basis
        # The gradient at the start, were the loss quadratic. Sampling of patients blurs it too.
        moved = self.weights - np.eye(1, len(hessian))[0] * self._intercept
        root = linalg.cholesky(self._error + hessian / self._rows, lower=True)
        whitened = linalg.solve_triangular(
            root, np.column_stack([hessian, self._gradient]), lower=True
        )
        loadings = whitened[:, :-1] @ basis
        self._evidence = loadings.T @ loadings
        self._pull = loadings.T @ (whitened[:, -1] + whitened[:, :-1] @ moved)
        for refit in range(PRIOR_STEPS + 1):
            factor = _inverse_root(self._evidence + np.diag(1 / self._prior.variances))
            means, variances = self._pull @ factor.T @ factor, np.einsum("ij,ij->j", factor, factor)
            if refit < PRIOR_STEPS:
                self._prior.fit(means, variances)
        self.freedom = float((1 - variances / self._prior.variances).sum()) - 1
        factor = basis @ factor.T
        self.covariance = factor @ factor.T
        self._move(basis @ means - moved)

    def shows_signal(self) -> bool:
        """Whether the votes are far likelier if some features matter than if none does."""
        evidence, pull, first = self._evidence, self._pull, self._prior.first

        def log_likelihood(strength: float) -> float:
            own = slice(
                None if strength else 1
            )  # Without the features, only the intercept is left.
            scales = np.sqrt(np.r_[first[0], strength * first[1:]])[own]
            scaled = evidence[own, own] * np.outer(scales, scales)
            root = linalg.cholesky(scaled + np.eye(len(scales)), lower=True)
            explained = linalg.solve_triangular(root, scales * pull[own], lower=True)
            return float(explained @ explained / 2 - np.log(np.diag(root)).sum())

        needed = log_likelihood(0) + LEAST_LOG_BAYES_FACTOR
        return any(log_likelihood(strength) > needed for strength in (0.3, 3, 0.03))

    def _filter(self, reading: Reading) -> None:
        known, design = len(self._error), reading.design
        if reading.rows > self._rows > 0:  # The rows that join a sample move its mean.
            self._error += self.hessian[:known, :known] * (1 / self._rows - 1 / reading.rows)
        self._rows = reading.rows
        self._error = linalg.block_diag(self._error, UNKNOWN * self.hessian[known:, known:])
        spread = design @ self._error
        root = linalg.cholesky(spread @ design.T + np.eye(len(design)), lower=True)
        miss = reading.values - design @ self._gradient
        whitened = linalg.solve_triangular(root, np.column_stack([spread, miss]), lower=True)
        gain, miss = whitened[:, :-1], whitened[:, -1]
        self.surprises.append(float(miss @ miss) / len(miss))
        if self._step.any():
            explained = self._check_step(reading, known)
            self._gradient -= explained
            miss += linalg.solve_triangular(root, design @ explained, lower=True)
        self._gradient += miss @ gain
        self._error -= gain.T @ gain

    def _check_step(self, reading: Reading, known: int) -> Floats:
        """Add the curvature that the last step met beyond the forecast and the noise.

        It is the positive part of a BFGS update. Returns the fall in gradient that it explains.
        """
        hessian, step, design = self.hessian, self._step, reading.design
        # What these votes alone say, under a prior so wide that it only fills unasked directions.
        by_hessian = _inverse(hessian)
        known_alone = design.T @ design + by_hessian / (1 + step @ hessian @ step)
        pull = design.T @ (design @ self._gradient - reading.values)
        root, earlier = linalg.cho_factor(known_alone), self._error[:known, :known]
        miss, blur = linalg.cho_solve(root, np.column_stack([pull, step])).T
        excess = miss @ step - 2 * math.sqrt(blur @ step + step[:known] @ earlier @ step[:known])
        if excess <= 0:
            return np.zeros(len(step))
        error = _inverse(known_alone)
        error[:known, :known] += earlier
        foreseen = hessian @ step
        along = foreseen * (miss @ step) / (foreseen @ step)
        across = miss - along
        across[known:] = 0
        trust = max(0, 1 - (by_hessian * error).sum() / (across @ by_hessian @ across + 1e-300))
        explained = (along + trust * across) * excess / (miss @ step)
        seen = foreseen + explained
        pair = np.column_stack(
            [seen / math.sqrt(seen @ step), foreseen / math.sqrt(foreseen @ step)]
        )
        plane, parts = np.linalg.qr(pair)
        sizes, axes = np.linalg.eigh(parts * [1, -1] @ parts.T)
        more = sizes[-1] * np.outer(plane @ axes[:, -1], plane @ axes[:, -1])
        # A step that overshot badly is seldom the only one that would, so every one is damped.
        more += hessian * DAMPING * np.clip(excess / (foreseen @ step) - 0.7, 0, 2)
        self.hessian, self._added = hessian + more, self._added + more
        return np.asarray(explained)

    def _move(self, step: Floats) -> None:
        hessian = self.hessian
        length = math.sqrt(step @ hessian @ step / hessian[0, 0])
        step = step / max(1, length / LONGEST_STEP)
        self.remaining = max(0, length - LONGEST_STEP)
        self.weights, self._step = self.weights + step, step
        self._gradient = self._gradient - hessian @ step
        self._error += hessian * (step @ hessian @ step) * (self._doubt + FORGETTING) / len(step)


def _inverse_root(positive_definite: Floats) -> Floats:
    """Return the lower triangular R for which R.T @ R is the matrix's inverse."""
    root = linalg.cholesky(positive_definite, lower=True)
    return np.asarray(linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0])


def _inverse(positive_definite: Floats) -> Floats:
    root = _inverse_root(positive_definite)
    return np.asarray(root.T @ root)
