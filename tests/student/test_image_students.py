"""The two ways in which several classes of images are learnt, on made-up clusters."""

import numpy as np
import pytest
from scipy import special

from learners.neighbours import unit_rows
from student.graded.descent import Descent
from student.training.label_spreading import Clusters, typical
from student.tuning import Tuning

CLASSES, FEATURES = 5, 100
CENTRES = np.random.default_rng(0).standard_normal((CLASSES, FEATURES))


def clusters(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    rows = 0.5 * CENTRES[labels] + rng.standard_normal((count, FEATURES))
    return np.float32(unit_rows(rows) * FEATURES**0.5), labels


def accuracy_after_descent(deviation, pool, **tuning):
    """Hospitals' clipped votes are worked out here, with Gaussian noise of that `deviation`."""
    (rows, labels), rng = clusters(1_000, 1), np.random.default_rng(2)
    design, baseline = (
        np.column_stack([np.ones(len(rows)), rows]),
        np.tile([0.8, 0.2], (CLASSES, 1)),
    )
    fit = Descent(
        pool,
        rows.mean(0),
        Tuning(**tuning),
        baseline=baseline,
        first_logits=np.zeros(CLASSES),
        rows=1_000,
        rounds=16,
    )
    for _ in range(16):
        asked = fit.request()
        residuals = np.eye(CLASSES)[labels] - special.softmax(design @ asked.student.T, axis=1)
        votes = residuals[:, :, None] * (design @ asked.queries.full)[:, None]
        votes /= np.linalg.norm(votes, axis=(1, 2), keepdims=True).clip(1)
        fit.learn(rng.normal(votes.sum(0), deviation), deviation**2, 1)
    rows, labels = clusters(1_000, 3)
    return np.mean((rows @ fit.weights[:, 1:].T + fit.weights[:, 0]).argmax(1) == labels)


def test_the_pool_makes_up_for_noisy_votes():
    pool = clusters(1_000, 4)[0]
    assert accuracy_after_descent(80, pool) > 0.97
    assert accuracy_after_descent(80, pool, most_pool_weight=0) < 0.95


@pytest.mark.parametrize("deviation", [0.01, 5])
def test_a_pool_of_one_class_does_not_spoil_clear_votes(deviation):
    pool, labels = clusters(1_000, 4)
    assert accuracy_after_descent(deviation, pool[labels == 0]) > 0.97


def test_a_few_noisy_class_votes_label_the_whole_pool():
    (pool, labels), rng = clusters(600, 5), np.random.default_rng(6)
    structure = Clusters(pool, rng)
    asked = typical(structure.places, 20, rng)
    assert set(labels[asked]) == set(range(CLASSES))
    fractions = rng.normal(np.eye(CLASSES)[labels[asked]], 0.3)
    assert np.mean(structure.spread(asked, fractions, 0.09).argmax(1) == labels) > 0.97
