"""A table of 100 columns at 100 hospitals, beside a pooled scikit-learn pipeline without privacy."""

import argparse
import pickle
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks import made_up
from benchmarks.commands import FEDPATE, cost, median

COLUMNS, HOSPITALS, SCORED_ROWS = 100, 100, 200_000
PEER = sys.executable, Path(__file__).with_name("pooled_pipeline.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--times", type=int, default=10, help="for the larger table; 0 skips it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        made_up.write(folder / "a.csv", made_up.chunks(options.rows, COLUMNS, hospitals=HOSPITALS))
        turns = [
            (
                cost(*PEER, "fit", "a.csv", "pipeline", cwd=folder),
                cost(FEDPATE, "simulate", "a.csv", *made_up.NAMED, f"--out=run{turn}", cwd=folder),
                cost(*PEER, "predict", "a.csv", "pipeline", cwd=folder),
                cost(FEDPATE, "predict", "run0", "a.csv", "--out=p.csv", cwd=folder),
            )
            for turn in range(options.repeats)
        ]
        fitted, simulated, pooled, predicted = map(median, zip(*turns, strict=True))
        print(f"{options.rows:,} rows from CSV, median of {options.repeats}")
        print(f"scikit-learn fits     {fitted}")
        print(
            f"simulate              {simulated}  {simulated.seconds / fitted.seconds:.2f}× its time"
        )
        print(f"scikit-learn predicts {pooled}")
        print(
            f"predict               {predicted}  {pooled.seconds / predicted.seconds:.2f}× as fast"
        )
        _in_memory(folder, options.rows)
        if rows := options.times * options.rows:
            made_up.write(folder / "b.parquet", made_up.chunks(rows, COLUMNS, hospitals=HOSPITALS))
            large = cost(FEDPATE, "simulate", "b.parquet", *made_up.NAMED, "--out=b", cwd=folder)
            print(
                f"{rows:,} from Parquet {large}  {large.seconds / simulated.seconds:.2f}× the time"
            )


def _in_memory(folder: Path, rows: int) -> None:
    """Score both models on patients that neither has seen, and time one row at a time."""
    *_, before, last = made_up.chunks(rows + SCORED_ROWS, COLUMNS, hospitals=HOSPITALS)
    new = pd.concat([before.to_pandas(), last.to_pandas()])
    features = new.drop(columns=["patient", "site", "died"])
    single = [features.iloc[[at]] for at in range(300)]
    for name, model in (
        ("scikit-learn", pickle.loads((folder / "pipeline").read_bytes())),
        ("Student", fedpate.load_student(folder / "run0")),
    ):
        auroc = roc_auc_score(new["died"], model.predict_proba(features)[:, 1])
        times = [timeit.timeit(lambda m=model, r=r: m.predict_proba(r), number=1) for r in single]
        print(
            f"{name}: AUROC {auroc:.4f}, one row {1e3 * statistics.median(times):.2f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
