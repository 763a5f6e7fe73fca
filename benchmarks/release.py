"""A deployed study and the stroke `compare`, beside release 0.1 from this repository's history."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.comparisons import arguments
from benchmarks.tasks import DATA
from simulations.comparison.arms import ARMS

RELEASE = "913709a"
HERE = Path(__file__).resolve().parent
LATER_ARMS = ("class-votes", "pooled-trees", "fedavg", "dp-fedavg")
NINE_ARMS = [
    f"--arm={name}" for name, arm in ARMS.items() if arm.default and name not in LATER_ARMS
]


def run(tree: Path, *words: object) -> str:
    settings = os.environ | {"PYTHONPATH": str(tree), "FEDPATE_DATA": str(DATA)}
    command = [sys.executable, "-P", *map(str, words)]
    return subprocess.run(
        command, cwd=tree, env=settings, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def deployed(tree: Path) -> float:
    return float(run(tree, HERE / "deployed_study.py").split()[-1])


def compared(tree: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        started, words = time.perf_counter(), [*arguments("stroke"), *options]
        run(tree, "-m", "fedpate", "compare", *words, f"--out={out}/report")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["deployed", "compared"])
    parser.add_argument("--repeats", type=int, default=3)
    options, now = parser.parse_args(), HERE.parent
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=now)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        compileall.compile_dir(name, quiet=1)
        for work, ours in (
            (deployed, {"now": ()}),
            (compared, {"now, with the same nine arms": NINE_ARMS, "with today's": ()}),
        ):
            if options.only in (None, work.__name__):
                turns = [
                    [work(Path(name)), *(work(now, *own) for own in ours.values())]
                    for _ in range(options.repeats)
                ]
                before, *times = map(statistics.median, zip(*turns, strict=True))
                print(f"{work.__name__}, median of {len(turns)}: {before:.1f} s in 0.1")
                for what, seconds in zip(ours, times, strict=True):
                    print(f"  {seconds:.1f} s {what}, {seconds / before:.2f}×", flush=True)


if __name__ == "__main__":
    main()
