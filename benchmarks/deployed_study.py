"""A default study of the stroke task at ten hospitals, from starting every process to their end.

It prints the seconds and the test AUROC. It uses only what release 0.2 also has, so that
`benchmarks.speed` can run it there.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks.loopback import COORDINATOR, Loopback
from benchmarks.tasks import stroke

LABEL, EPSILON, DELTA = "dead_14d", 3.54, 1e-5


def split(seed: int = 0) -> tuple[dict[str, pd.DataFrame], pd.DataFrame, pd.DataFrame]:
    """Return the hospitals' records, the pool and the test set, at 70, 15 and 15%."""
    table = stroke()
    draw, site = np.random.default_rng(seed).random(len(table)), table.pop("site")
    tables = dict(list(table[draw >= 0.3].groupby(site)))
    return tables, table[draw < 0.15].drop(columns=LABEL), table[(draw >= 0.15) & (draw < 0.3)]


if __name__ == "__main__":
    tables, pool, test = split()
    with (
        tempfile.TemporaryDirectory() as folder,
        Loopback(Path(folder), tables, pool, "--epsilon=8", "--one-row-a-patient") as parties,
    ):
        outcome = f"--label={LABEL}", "--class=0", "--class=1", f"--confirm={LABEL}"
        parties.draft(*outcome, "--pool-shareable", f"--epsilon={EPSILON}", f"--delta={DELTA}")
        parties.approve()
        started = time.perf_counter()
        for name in (COORDINATOR, *parties.names):
            parties.start(name)
        parties.finish(seconds=1800)
        seconds = time.perf_counter() - started
        risks = fedpate.load_student(parties.out).predict_proba(test)[:, 1]
    print(seconds, roc_auc_score(test[LABEL], risks))
