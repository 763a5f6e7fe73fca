"""The linear student and the MLP on made-up interactions: `python -m benchmarks.interactions`."""

import warnings

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks.manual import asked_to_write, publish

PATIENTS, POOL, TEST, COLUMNS = 24_000, 3_000, 20_000, 10
LOGITS = {
    "2·x0·x1 + x2 − 1": lambda x: 2 * x[0] * x[1] + x[2] - 1,
    "2·x0·x1·x3 + x2 − 1": lambda x: 2 * x[0] * x[1] * x[3] + x[2] - 1,
    "1.5·sign(x0·x1) + x2 − 1": lambda x: 1.5 * np.sign(x[0] * x[1]) + x[2] - 1,
    "3·[x0 > 0.3, x1 < 0 and x4 > −0.5] + x2/2 − 2": lambda x: (
        3 * ((x[0] > 0.3) & (x[1] < 0) & (x[4] > -0.5)) + x[2] / 2 - 2
    ),
}


def patients(
    name: str, count: int, generator: np.random.Generator
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return standard normal columns with a label `y`, and the true log odds."""
    x = generator.standard_normal((COLUMNS, count)).round(3)
    logits, table = LOGITS[name](x), pd.DataFrame(x.T).add_prefix("x")
    return table.assign(y=(generator.logistic(size=count) < logits).astype(int)), logits


def aurocs(name: str) -> dict[str, str]:
    generator = np.random.default_rng(0)
    (records, _), (pool, _), (test, truth) = (
        patients(name, count, generator) for count in (PATIENTS, POOL, TEST)
    )
    scores, study = {"Best possible": truth}, {"label": "y", "epsilon": 3.54, "seed": 0}
    for model in ("logistic", "mlp"):
        run = fedpate.simulate(records, pool=pool.drop(columns="y"), student_model=model, **study)
        scores[f"`{model}`"] = run.student.predict_proba(test)[:, 1]
    return {column: f"{roc_auc_score(test.y, own):.3f}" for column, own in scores.items()}


if __name__ == "__main__":
    write = asked_to_write(__doc__)
    warnings.simplefilter("ignore", UserWarning)
    table = pd.DataFrame({"The true log odds": name} | aurocs(name) for name in LOGITS)
    publish(table, "models.md", "interactions", write=write)
