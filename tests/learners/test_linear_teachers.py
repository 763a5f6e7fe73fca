import numpy as np
import torch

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
        torch.cat(
            list(
                teachers.logits(np.zeros((3, 5)), each, features, usual_rows=10, multi_label=False)
            )
        )
        for each in (root, turned)
    )
    assert general.std() > 0.1
    torch.testing.assert_close(quick, general, atol=1e-3, rtol=1e-3)
