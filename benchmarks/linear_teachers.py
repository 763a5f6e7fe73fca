"""Training and polling 1,000 logistic teachers, beside a scikit-learn loop on the same shards."""

import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.timing import chosen_device, describe, least_seconds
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


def main() -> None:
    device = chosen_device(__doc__)
    print(f"{TEACHERS:,} logistic teachers, {ROWS:,} rows, {QUERIES:,} queries, {describe(device)}")
    print(f"{'features':10}{'loop':>9}{'class votes':>20}")
    for size in (60, 400):
        with threadpool_limits(1):
            seconds = compare(size, device)
        ours, loop = seconds["class"], seconds["loop"]
        print(f"{size:<10}{loop:7.2f} s{ours:9.3f} s {loop / ours:7.0f}×")


if __name__ == "__main__":
    main()
