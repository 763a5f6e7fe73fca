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

from benchmarks.tasks import DATA, data

RELEASE = "913709a"
HERE = Path(__file__).resolve().parent
COMPARED = (
    "--label=dead_14d --site=country --ignore=hospital --ignore=outcome_6m --time=year --group=SEX"
)


def run(tree: Path, *words: object) -> str:
    settings = os.environ | {"PYTHONPATH": str(tree), "FEDPATE_DATA": str(DATA)}
    command = [sys.executable, "-P", *map(str, words)]
    return subprocess.run(
        command, cwd=tree, env=settings, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def deployed(tree: Path) -> float:
    return float(run(tree, HERE / "deployed_study.py").split()[-1])


def compared(tree: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        started, records = time.perf_counter(), data("stroke/patients.csv.gz")
        run(tree, "-m", "fedpate", "compare", records, *COMPARED.split(), f"--out={out}/report")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["deployed", "compared"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        compileall.compile_dir(name, quiet=1)
        for work, repeats in ((deployed, 3), (compared, 1)):
            if only in (None, work.__name__):
                turns = [(work(Path(name)), work(HERE.parent)) for _ in range(repeats)]
                before, now = map(statistics.median, zip(*turns, strict=True))
                print(
                    f"{work.__name__}: {before:.1f} s in 0.1, {now:.1f} s now, {now / before:.2f}×"
                )


if __name__ == "__main__":
    main()
