"""Whole commands on the stroke task, beside the bare import of the usual libraries of this field."""

import sys
import tempfile
from pathlib import Path

from benchmarks.commands import FEDPATE, cost, median
from benchmarks.tasks import stroke

REPEATS = 5
IMPORTS = "import torch, pandas, flwr.serverapp, dp_accounting"


def main() -> None:
    import protocols.transport  # noqa: F401  (switches Flower's telemetry off for the children too)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stroke().to_csv(folder / "records.csv", index=False)
        simulate = FEDPATE, "simulate", "records.csv", "--label=dead_14d", "--site=site"
        turns = [
            (
                cost(sys.executable, "-c", IMPORTS),
                cost(*simulate, "--epsilon=3.54", f"--out=run{turn}", cwd=folder),
                cost(FEDPATE, "predict", "run0/student", "records.csv", "--out=p.csv", cwd=folder),
                cost(FEDPATE, "--help"),
            )
            for turn in range(REPEATS)
        ]
    imports, simulated, predicted, helped = map(median, zip(*turns, strict=True))
    print(f"The stroke task, median of {REPEATS}")
    print(f"imports alone {imports}")
    print(f"simulate      {simulated}  {simulated.seconds / imports.seconds:.2f}× the imports")
    print(f"predict       {predicted}")
    print(f"--help        {helped.seconds:7.2f} s")


if __name__ == "__main__":
    main()
