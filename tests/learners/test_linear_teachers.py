import numpy as np
import torch

from learners.links import Softmax
from learners.teachers.linear import LinearTeachers


def test_a_diagonal_prior_gives_the_teachers_of_any_other_root_of_it():
    rng = np.random.default_rng(0)
    features, truth = rng.standard_normal((30, 4), np.float32), rng.integers(3, size=30)
    teachers = LinearTeachers(
        features,
        np.eye(3, dtype=bool)[truth],
        np.arange(30) % 3,
        teachers=3,
        device=torch.device("cpu"),
    )
    root = np.diag(rng.uniform(0.5, 2, 5))
    root[0, 1:] = rng.standard_normal(4)
    turned = root @ np.linalg.qr(rng.standard_normal((5, 5))).Q
    quick, general = (
        next(teachers.logits(np.zeros((3, 5)), each, features, usual_rows=10, link=Softmax(3)))
        for each in (root, turned)
    )
    assert quick.teachers.tolist() == general.teachers.tolist() == [0, 1, 2]
    assert general.logits.std() > 0.1
    np.testing.assert_allclose(quick.logits, general.logits, atol=1e-3, rtol=1e-3)
