"""Training and polling 1,000 logistic teachers, beside a scikit-learn loop on the same shards."""

from collections.abc import Iterator

import numpy as np
import sklearn
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.timing import least_seconds, publish_speed_ups
from learners.linear.fixed_point import snap_features
from learners.links import Binary
from learners.teachers.linear import LinearTeachers

TEACHERS, ROWS, QUERIES = 1_000, 14_000, 1_000


def compare(size: int, device) -> dict[str, float]:
    rng = np.random.default_rng(0)
    features, queries = (
        snap_features(rng.standard_normal((rows, size), np.float32)) for rows in (ROWS, QUERIES)
    )
    truth = features[:, :1] + rng.standard_normal((ROWS, 1)) > 0
    teacher, curvature = rng.integers(TEACHERS, size=ROWS), np.eye(size + 1, dtype=np.float32)

    def stack() -> LinearTeachers:
        return LinearTeachers(features, truth, teacher, teachers=TEACHERS, device=device)

    def fitted() -> np.ndarray:
        polls = stack().logits(
            np.zeros((2, size + 1)),
            curvature,
            queries,
            usual_rows=ROWS // TEACHERS,
            link=Binary(2),
        )
        return sum((each[..., 1] > each[..., 0]).sum(0) for _, each in polls)

    def loop() -> np.ndarray:
        shards = np.split(np.argsort(teacher), np.bincount(teacher).cumsum()[:-1])
        own, asked = (
            np.pad(each, ((0, 0), (1, 0)), constant_values=1) for each in (features, queries)
        )
        model = LogisticRegression(C=2, fit_intercept=False)  # the objective of `fitted`
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            return sum(
                model.fit(own[rows], truth[rows, 0]).predict(asked)
                for rows in shards
                if len(set(truth[rows, 0])) == 2
            )

    if np.corrcoef(fitted(), loop())[0, 1] < 0.98:
        raise SystemExit("The stack and the loop disagree.")
    work = {"class": lambda: fitted, "loop": lambda: loop}
    return least_seconds(work, device, repeats=3)


def speed_ups(device: torch.device) -> Iterator[dict[str, str]]:
    for size in (60, 400):
        with threadpool_limits(1):
            seconds = compare(size, device)
        yield {
            f"{TEACHERS:,} logistic teachers": f"{size} features",
            "fedpate": f"{seconds['class']:.2f} s",
            "A scikit-learn loop": f"{seconds['loop']:.2f} s",
            "Speed-up": f"{seconds['loop'] / seconds['class']:.0f}×",
        }


if __name__ == "__main__":
    publish_speed_ups(__doc__, "linear teachers", speed_ups)
