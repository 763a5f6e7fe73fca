"""A default study of the stroke task at ten hospitals, from starting every process to their end.

It uses only what release 0.1 also has, so that `benchmarks.release` can run it there.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.loopback import COORDINATOR, Loopback
from benchmarks.tasks import stroke

if __name__ == "__main__":
    table = stroke()
    pool = table.sample(frac=0.15, random_state=0)
    tables = dict(list(table.drop(index=pool.index).groupby("site")))
    tables = {name: own.drop(columns="site") for name, own in tables.items()}
    unlabeled, policy = (
        pool.drop(columns=["site", "dead_14d"]),
        ("--epsilon=8", "--one-row-a-patient"),
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        Loopback(Path(folder), tables, unlabeled, *policy) as parties,
    ):
        parties.draft("--label=dead_14d", "--class=0", "--class=1", "--pool-shareable")
        parties.approve()
        started = time.perf_counter()
        for name in (COORDINATOR, *parties.names):
            parties.start(name)
        parties.finish(seconds=1800)
        print(time.perf_counter() - started)
