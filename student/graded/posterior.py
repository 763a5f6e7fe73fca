"""The Gaussian posterior over one head's weights. docs/method.md derives the equations.

A Kalman filter tracks g, the hospitals' mean gradient of the log likelihood at the current weights
w, with error covariance P. The Hessian H of the loss turns g into evidence on the best weights.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from protocols.arrays import Floats
from student.graded.prior import Prior
from student.tuning import Tuning

SIGNAL_SCALES = (0.3, 3, 0.03)  # of the first prior, at which features are tested against none


@dataclass(frozen=True)
class Observation:
    """One round's votes: y = D g + noise of variance 1.

    g is a mean over about that many `rows`, which include those of the round before.
    """

    D: Floats
    y: Floats
    rows: float


class Posterior:
    """Weights are in a `Design`'s coordinates. The more its `inflation`, the sooner the filter forgets.

    Attributes:
        weights: The posterior mean, as far as the steps so far have reached it.
        covariance: The posterior covariance.
        hessian: The mean Hessian of the loss at `weights`, which `set_hessian` must keep current.
        step_taken: The share of the last step that was taken.
        degrees_of_freedom: The effective number of weights fitted, beside the intercept.
        surprises: Each round's mean squared standardised innovation, which should be about 1.
    """

    def __init__(self, intercept: float, prior: Prior, inflation: float, tuning: Tuning) -> None:
        self._forgetting = tuning.forgetting[0] + tuning.forgetting[1] * inflation
        self._tuning, self._intercept, self._rows = tuning, intercept, 0.0
        self.weights: Floats = np.array([intercept])
        self.covariance: Floats = np.full((1, 1), tuning.first_intercept_variance)
        self.step_taken, self.degrees_of_freedom, self.surprises = 1.0, 0.0, list[float]()
        self._g, self._P = np.zeros(1), np.zeros((0, 0))
        self._b, self._A = np.zeros(1), np.zeros((1, 1))
        self._added_curvature = np.zeros((1, 1))
        self._step: Floats = np.zeros(1)
        self.grow(prior)

    def grow(self, prior: Prior) -> None:
        """Add coordinates at the end, of which nothing is known but their `prior`."""
        self._prior, known, B = prior, len(self.weights), prior.basis
        more = (0, B.shape[0] - known)
        self.weights, self._g = np.pad(self.weights, more), np.pad(self._g, more)
        self._step = np.pad(self._step, more)
        self._added_curvature = np.pad(self._added_curvature, more)
        unknown = ((B * prior.variances) @ B.T).toarray()[known:, known:]
        self.covariance = linalg.block_diag(self.covariance, unknown)

    def set_hessian(self, on_pool: Floats) -> None:
        self.hessian = on_pool + self._added_curvature

    def observe(self, votes: Observation) -> None:
        """Take in votes that were cast at the current weights, and step towards the new mean."""
        self._filter(votes)
        self._move(self._infer())

    def log_bayes_factor(self) -> float:
        """Return the log of how much likelier the votes are if features matter than if none does."""

        def log_evidence(variances: Floats) -> float:
            """It is ½ bᵀ (Λ⁻¹ + A)⁻¹ b − ½ log det(I + ΛA), over the first few components."""
            own, scales = slice(len(variances)), np.sqrt(variances)
            scaled = self._A[own, own] * np.outer(scales, scales)
            root = linalg.cholesky(scaled + np.eye(len(scales)), lower=True)
            explained = linalg.solve_triangular(root, scales * self._b[own], lower=True)
            return float(explained @ explained / 2 - np.log(np.diag(root)).sum())

        intercept, features = np.split(self._prior.first[: len(self._b)], [1])
        best = max(log_evidence(np.r_[intercept, scale * features]) for scale in SIGNAL_SCALES)
        return best - log_evidence(intercept)

    def _filter(self, votes: Observation) -> None:
        """Update g and P by the Kalman gain P Dᵀ S⁻¹, where S = D P Dᵀ + I = L Lᵀ."""
        H, D, known = self.hessian, votes.D, len(self._P)
        if votes.rows > self._rows > 0:  # The rows that join a sample move its mean.
            self._P += H[:known, :known] * (1 / self._rows - 1 / votes.rows)
        self._rows = votes.rows
        P = linalg.block_diag(self._P, self._tuning.diffuse_variance * H[known:, known:])
        DP, Hs = D @ P, H @ self._step
        L = linalg.cholesky(DP @ D.T + np.eye(len(D)), lower=True)
        columns = np.column_stack([votes.y - D @ self._g, D @ Hs, DP])
        whitened = linalg.solve_triangular(L, columns, lower=True)
        innovation, u, gain = whitened[:, 0], whitened[:, 1], whitened[:, 2:]
        self.surprises.append(float(innovation @ innovation) / len(innovation))
        excess = self._add_curvature(u, innovation)
        innovation = innovation + excess * u
        # Huber's bound on what curvature does not explain: no one round can move the student far.
        surprise = float(innovation @ innovation) / len(innovation)
        innovation /= math.sqrt(max(1, surprise / self._tuning.largest_surprise))
        self._g = self._g - excess * Hs + innovation @ gain
        self._P = P - gain.T @ gain

    def _add_curvature(self, u: Floats, innovation: Floats) -> float:
        """Return e, by which the last step s met 1 + e times the curvature of H, and add it to H.

        Such a step leaves a whitened `innovation` of −e u, where u = L⁻¹ D H s. So e is the least
        squares estimate, less a few standard errors. The rank-one update meets the secant equation.
        """
        H, s, tuning = self.hessian, self._step, self._tuning
        if not u.any():
            return 0.0
        excess = float(-(u @ innovation) / (u @ u) - tuning.secant_deviations / math.sqrt(u @ u))
        if excess <= 0:
            return 0.0
        # A step that overshot badly is seldom the only one that would, so every one is damped.
        rate, most = tuning.damping
        damping = min(rate * max(excess - tuning.harmless_excess, 0), most)
        more = excess * np.outer(H @ s, H @ s) / (s @ H @ s) + damping * H
        self.hessian, self._added_curvature = H + more, self._added_curvature + more
        return excess

    def _infer(self) -> Floats:
        """Refit the prior, and return the step to the posterior mean.

        The best weights are w₀ + B θ, with θ ~ N(0, Λ), and z = g + H (w − w₀) ~ N(H B θ, R), where
        R = P + H / rows. So θ has precision A + Λ⁻¹ and mean (A + Λ⁻¹)⁻¹ b, where A = Bᵀ H R⁻¹ H B and
        b = Bᵀ H R⁻¹ z.
        """
        H, B, prior = self.hessian, self._prior.basis, self._prior
        moved = np.r_[self.weights[0] - self._intercept, self.weights[1:]]
        root = linalg.cholesky(self._P + H / self._rows, lower=True)
        whitened = linalg.solve_triangular(root, np.c_[self._g + H @ moved, H], lower=True)
        z, loadings = whitened[:, 0], whitened[:, 1:] @ B
        self._A, self._b = loadings.T @ loadings, loadings.T @ z
        for done in range(self._tuning.prior_steps + 1):
            factor = _inverse_root(self._A + np.diag(1 / prior.variances))
            means, variances = self._b @ factor.T @ factor, np.einsum("ij,ij->j", factor, factor)
            if done < self._tuning.prior_steps:
                prior.fit(means, variances)
        self.degrees_of_freedom = float((1 - variances / prior.variances).sum()) - 1
        factor = B @ factor.T
        self.covariance = factor @ factor.T
        return np.asarray(B @ means - moved)

    def _move(self, step: Floats) -> None:
        """Take the step s, if it is not too long: g falls by H s, and P grows with sᵀ H s."""
        H = self.hessian
        length = math.sqrt(step @ H @ step / H[0, 0])
        self.step_taken = 1 / max(1, length / self._tuning.longest_step)
        s = self._step = self.step_taken * step
        self.weights, self._g = self.weights + s, self._g - H @ s
        self._P += H * (self._forgetting * (s @ H @ s) / len(s))


def _inverse_root(positive_definite: Floats) -> Floats:
    """Return the lower triangular R for which R.T @ R is the matrix's inverse."""
    root = linalg.cholesky(positive_definite, lower=True)
    return np.asarray(linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0])
