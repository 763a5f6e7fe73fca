"""Logistic regression with pure ε: Chaudhuri, Monteleoni and Sarwate 2011, algorithm 2.

Their neighbours replace a row, and ours add or remove one. So the gradient moves by 1, not 2, the
Jacobian by one rank-one term, not two, and the loss is divided by a declared size.
"""

import math

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy import special

from learners.architecture import Architecture, Weights
from learners.examples import Examples
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.privacy.noise import Entropy, objective_noise

CURVATURE = 0.25
MAX_NEWTON_STEPS = 200


class ObjectivePerturbation(Frozen):
    """One training that costs (`epsilon`, 0).

    Rows, with a 1 for the intercept, are cut to length `row_norm` and divided by it.
    `regularisation` is Λ, on the loss summed and divided by the declared `patients`.
    """

    epsilon: PositiveFloat
    patients: PositiveInt
    row_norm: PositiveFloat
    regularisation: PositiveFloat

    def calibrated(self, fits: int) -> tuple[float, float]:
        """For each of `fits` binary fits: the ridge on the summed loss, and the noise's ε.

        The ridge is raised if the Jacobian would cost more than half of the budget.
        """
        epsilon = self.epsilon / fits
        least = CURVATURE / math.expm1(min(epsilon / 2, 50))
        ridge = max(self.patients * self.regularisation, least)
        return ridge, epsilon - math.log1p(CURVATURE / ridge)


def objective_perturbation(
    architecture: Architecture, *, patients: int, epsilon: float
) -> ObjectivePerturbation:
    """Defaults for standardised features."""
    size, patients = architecture.features + 1, max(patients, 1)
    noise = math.sqrt(size) * architecture.link.heads / epsilon
    return ObjectivePerturbation(
        epsilon=epsilon,
        patients=patients,
        row_norm=math.sqrt(size) / 2,
        regularisation=(1 + 2 * noise) / patients,
    )


def train_perturbed(
    architecture: Architecture,
    examples: Examples,
    training: ObjectivePerturbation,
    *,
    entropy: Entropy | None = None,
) -> Weights:
    """Weights for a `logistic` model. Findings, or three or more classes, share the budget."""
    if not architecture.spec.linear:
        raise InputError("Objective perturbation fits only logistic models. Use DP-SGD.")
    if examples.patient is not None and len(np.unique(examples.patient)) < len(examples.patient):
        raise InputError("Objective perturbation needs one row a patient. Keep one, or use DP-SGD.")
    if examples.row_weights is not None:
        raise InputError("Objective perturbation takes no row weights.")
    fits, entropy = architecture.link.heads, entropy or Entropy.from_system()
    targets = examples.target_matrix(architecture)[:, -fits:]
    rows = examples.inputs[np.arange(len(targets))].reshape(len(targets), architecture.features)
    rows = np.column_stack([rows, np.ones(len(rows))])
    rows[~np.isfinite(rows).all(1)] = 0
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), training.row_norm)
    ridge, epsilon = training.calibrated(fits)
    weights = np.zeros((architecture.outputs, rows.shape[1]), np.float32)
    for fit in range(fits):
        noise = objective_noise(epsilon, rows.shape[1], entropy.stream("objective", fit))
        weights[fit - fits] = _minimiser(rows, targets[:, fit], ridge, noise) / training.row_norm
    return {"output.weight": weights[:, :-1].copy(), "output.bias": weights[:, -1].copy()}


def _minimiser(rows: Floats, targets: Floats, ridge: float, noise: Floats) -> Floats:
    """Minimise Σ log loss + ridge‖w‖²/2 + noise·w, for (n, d) `rows` and (n,) `targets`.

    Newton's method runs to rounding error, because the guarantee is for the exact minimiser.
    """

    def gradient_at(weights: Floats) -> Floats:
        residuals = special.expit(rows @ weights) - targets
        return np.asarray(residuals @ rows + ridge * weights + noise)

    weights = np.zeros(len(noise))
    for _ in range(MAX_NEWTON_STEPS):
        gradient = gradient_at(weights)
        slope = np.linalg.norm(gradient)
        if slope < 1e-12 * (len(rows) + np.linalg.norm(noise)):
            return weights
        risks = special.expit(rows @ weights)
        hessian = (rows.T * (risks * (1 - risks))) @ rows + ridge * np.eye(len(noise))
        step = np.linalg.solve(hessian, gradient)
        while np.linalg.norm(gradient_at(weights - step)) > slope:
            step /= 2
        weights = weights - step
    raise InputError("Objective perturbation did not converge. Raise its regularisation.")
