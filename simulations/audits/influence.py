"""Which training patients a model leans on: section 7.2 and appendices A.4 and I.

Influence is the rise in a test record's log loss if the training patient were left out. So a
positive value is helpful, as in the paper's text; its equation 4 has the opposite sign.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg, sparse, special

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from simulations.audits.predictions import codes, names, one_question, predictions

MOST_VARIABLE_COUNT = 100


@dataclass(frozen=True)
class Influence:
    """The influence of every training patient on every test record, kept as two factors.

    `test_directions` is (test records, d): each one's gradient times the inverse Hessian. The
    gradients are (training records, d) and (patients, d), where d is the features plus one.
    """

    test_directions: Floats
    record_gradients: Floats
    patient_gradients: Floats

    def individual(self, tests: Ints | slice = slice(None)) -> Floats:
        """One row a test record, and one column a patient in order of first appearance."""
        return self.test_directions[tests] @ self.patient_gradients.T

    def spread(self) -> Floats:
        """For each test record, the standard deviation of influence over the training patients."""
        covariance = self.patient_gradients.T @ self.patient_gradients / len(self.patient_gradients)
        variance = np.sum(self.test_directions @ covariance * self.test_directions, axis=1)
        return np.asarray(np.sqrt(np.maximum(variance, 0)))

    def most_variable(self, count: int = MOST_VARIABLE_COUNT) -> Ints:
        """The test records on which influence varies most, highest first."""
        return np.argsort(-self.spread(), kind="stable")[:count]

    def of_groups(self, group: ArrayLike) -> pd.DataFrame:
        """One row a test record, and one column a group of training records: Koh et al. 2019."""
        groups = names(group, len(self.record_gradients))
        summed = _sum_by(np.asarray(groups.codes), self.record_gradients)
        return pd.DataFrame(self.test_directions @ summed.T, columns=groups.categories)

    def sizes_of_groups(self, group: ArrayLike, tests: Ints) -> pd.DataFrame:
        """The same for some test records, adding up the sizes of helpful and harmful influence."""
        groups = names(group, len(self.record_gradients))
        sizes = np.abs(self.record_gradients @ self.test_directions[tests].T)
        return pd.DataFrame(_sum_by(np.asarray(groups.codes), sizes).T, tests, groups.categories)

    def summary(self) -> dict[str, float]:
        """On the most variable test records: the range of influence, and the largest share of
        them for whom one and the same patient is the most helpful, or the most harmful."""
        values = self.individual(self.most_variable())
        return {
            "spread": float(values.std(axis=1).mean()),
            "largest": float(values.max()),
            "smallest": float(values.min()),
            "same_most_helpful": np.bincount(values.argmax(axis=1)).max() / len(values),
            "same_most_harmful": np.bincount(values.argmin(axis=1)).max() / len(values),
        }


def logistic_influence(
    weights: ArrayLike,
    intercept: float,
    *,
    train: ArrayLike,
    train_outcome: ArrayLike,
    test: ArrayLike,
    test_outcome: ArrayLike,
    penalty: float | Floats = 1.0,
    clip: float | Floats | None = None,
    patients: ArrayLike | None = None,
) -> Influence:
    """Influence functions (Koh and Liang 2017) for a logistic model on encoded records.

    Patient i's influence on test record t is g(t)·H⁻¹g(i), with g the loss's gradient and H its Hessian.
    The g(i) are centred, as they are at an exact minimum without a penalty.

    Args:
        weights: The model's coefficients, of shape (features,).
        intercept: Its intercept, which is not penalised.
        train: The (records, features) that it was trained on.
        train_outcome: Their outcomes, 0 or 1.
        test: The (records, features) to explain.
        test_outcome: Their outcomes, 0 or 1.
        penalty: The model minimises the summed log loss plus `penalty` / 2 times its squared
            weights. It is 1 / C in scikit-learn. Or give its Hessian, with the intercept first.
        clip: For DP-SGD. A patient's gradient is cut to this norm, and then adds no curvature.
            Or give a matrix A, with the intercept's row first, if g was cut until ‖g A‖ ≤ 1.
        patients: Each training record's patient. By default, each record is one.

    Example:
        >>> x, y = [[-1.0], [0.5], [1.0]], [0, 0, 1]
        >>> found = logistic_influence([1], -1, train=x, train_outcome=y, test=x, test_outcome=y)
        >>> bool(found.individual()[2, 2] > 0)
        True
    """
    theta = np.r_[intercept, np.asarray(weights, dtype=float)]
    inputs, risk, gradients = _gradients(theta, train, train_outcome)
    people = codes(patients, len(inputs))
    curvature = risk * (1 - risk)
    if clip is not None:
        summed = _sum_by(people, gradients)
        scaled = summed @ np.asarray(clip, summed.dtype) if np.ndim(clip) else summed / clip
        scale = 1 / np.maximum(np.linalg.norm(scaled, axis=1), 1)[people]
        gradients *= scale[:, None]
        curvature *= scale == 1
    gradients -= gradients.mean(axis=0)
    inputs *= np.sqrt(curvature)[:, None]
    ridge = penalty if np.ndim(penalty) else penalty * np.diag(np.arange(len(theta)) > 0)
    inverse = linalg.pinvh(inputs.T @ inputs + np.asarray(ridge, float)).astype(inputs.dtype)
    directions = _gradients(theta, test, test_outcome)[2] @ inverse
    return Influence(directions, gradients, _sum_by(people, gradients))


def rerun_influence(outcome: ArrayLike, risk: ArrayLike, risk_without: ArrayLike) -> Floats:
    """A group's influence on each test record, for any model, from a run without that group."""
    return predictions(outcome, risk_without).log_loss() - predictions(outcome, risk).log_loss()


def group_summary(influence: pd.DataFrame) -> pd.DataFrame:
    """For each column's group: its mean influence and spread, and the share of test records for
    which it is the most helpful group, and the most harmful."""
    values, groups = influence.to_numpy(), influence.shape[1]
    summary = {
        "mean": values.mean(axis=0),
        "spread": values.std(axis=0),
        "most_helpful": np.bincount(values.argmax(axis=1), minlength=groups) / len(values),
        "most_harmful": np.bincount(values.argmin(axis=1), minlength=groups) / len(values),
    }
    return pd.DataFrame(summary, index=influence.columns)


def _gradients(
    theta: Floats, records: ArrayLike, outcome: ArrayLike
) -> tuple[Floats, Floats, Floats]:
    """The (n, d) inputs with a column of ones, their (n,) risks, and (n, d) loss gradients."""
    inputs = np.asarray(records)
    inputs = inputs if inputs.dtype == np.float32 else inputs.astype(float)
    if inputs.ndim != 2 or inputs.shape[1] != len(theta) - 1:
        raise InputError(f"The model has {len(theta) - 1} weights. Give one column for each.")
    inputs = np.insert(inputs, 0, 1, axis=1)
    truth, risk = one_question(outcome, special.expit(inputs @ theta))
    return inputs, risk, inputs * (risk - truth).astype(inputs.dtype)[:, None]


def _sum_by(key: Ints, values: Floats) -> Floats:
    ones = np.ones(len(key), values.dtype)
    return np.asarray(sparse.csr_array((ones, (key, np.arange(len(key))))) @ values)
