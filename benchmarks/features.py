"""Each feature on a small and a large made-up input, through the command line and the Python API.

The command's time is the whole process. The API's is one call, with the imports already made.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import fedpate
from benchmarks import made_up
from benchmarks.commands import FEDPATE, cost

Options = dict[str, object]
NAMED: Options = {"label": "died", "site": "site", "patient": "patient"}
RNG = np.random.default_rng(1)


def table(rows: int, numbers: int = 20, **more: int) -> pd.DataFrame:
    return pa.concat_tables(made_up.chunks(rows, numbers, categories=5, seed=1, **more)).to_pandas()


def saved(folder: Path, records: pd.DataFrame, **options: object) -> tuple[Path, Options]:
    records.to_csv(folder / "records.csv", index=False)
    return folder / "records.csv", NAMED | options


def plain(folder: Path, rows: int, **options: object) -> tuple[Path, Options]:
    return saved(folder, table(rows), **options)


def classes(folder: Path, rows: int, count: int) -> tuple[Path, Options]:
    records = table(rows)
    scores = (records.filter(like="x").fillna(50) - 50) @ RNG.normal(0, 0.02, (20, count))
    drawn = (scores + RNG.gumbel(size=scores.shape)).idxmax(axis=1)
    return saved(folder, records.assign(died="class " + drawn.astype(str)))


def survival(folder: Path, rows: int) -> tuple[Path, Options]:
    records = table(rows)
    death, lost = RNG.exponential(np.exp((50 - records["x1"]) / 20)), RNG.uniform(0, 2, rows)
    timed = records.assign(died=(death < lost).astype(int), years=np.minimum(death, lost).round(3))
    return saved(folder, timed, duration="years", horizon=1)


def number(folder: Path, rows: int) -> tuple[Path, Options]:
    records = table(rows)
    stay = RNG.lognormal(records["x1"] / 30, 0.6).round(1)
    return saved(folder, records.assign(died=stay), bounds="0,200")


def joined(folder: Path, rows: int) -> tuple[Path, Options]:
    records = table(rows).rename(columns={"patient": "patient_id"})
    own = records.columns[3:13]
    records[["patient_id", *own]].to_csv(folder / "patients.csv", index=False)
    codes = {
        "patient_id": RNG.integers(rows, size=8 * rows),
        "icd9_code": RNG.zipf(1.3, 8 * rows) % 999,
    }
    pd.DataFrame(codes).to_csv(folder / "diagnoses.csv", index=False)
    files = {"join": folder / "patients.csv", "code_list": folder / "diagnoses.csv"}
    return saved(folder, records.drop(columns=own), patient="patient_id", **files)


def images(folder: Path, rows: int) -> tuple[Path, Options]:
    labels, pixels = RNG.integers(4, size=rows), RNG.integers(200, size=(rows, 28, 28))
    for label in range(4):
        pixels[labels == label, 6 * label : 6 * label + 5, 10:15] += 55
    np.savez(folder / "images.npz", images=pixels.astype(np.uint8), labels=labels)
    return folder / "images.npz", {}


STUDIES: dict[str, Callable[[Path], tuple[Path, Options]]] = {
    "5,000 rows of 25 columns": partial(plain, rows=5_000),
    "200,000 rows of 25 columns": partial(plain, rows=200_000),
    "10 classes, 5,000 rows": partial(classes, rows=5_000, count=10),
    "50 classes, 100,000 rows": partial(classes, rows=100_000, count=50),
    "300 columns, 5,000 rows": lambda folder: saved(folder, table(5_000, 295)),
    "1,500 columns, 20,000 rows": lambda folder: saved(folder, table(20_000, 1_495)),
    "survival, 5,000 rows": partial(survival, rows=5_000),
    "survival, 200,000 rows": partial(survival, rows=200_000),
    "a number, 5,000 rows": partial(number, rows=5_000),
    "a number, 200,000 rows": partial(number, rows=200_000),
    "joins, 5,000 rows": partial(joined, rows=5_000),
    "joins, 200,000 rows": partial(joined, rows=200_000),
    "100 hospitals, 20,000 rows": lambda folder: saved(folder, table(20_000, hospitals=100)),
    "1,000 hospitals, 200,000 rows": lambda folder: saved(folder, table(200_000, hospitals=1_000)),
    "class votes, 5,000 rows": partial(plain, rows=5_000, votes="class"),
    "class votes, 200,000 rows": partial(plain, rows=200_000, votes="class"),
    "2,000 images": partial(images, rows=2_000),
    "20,000 images": partial(images, rows=20_000),
}
USED = "5,000 rows of 25 columns", "300 columns, 5,000 rows"
PLURALS = {"horizon": "horizons", "code_list": "code_lists"}


def row(name: str, words: list[object], call: Callable[[], object], folder: Path) -> None:
    command, started = cost(FEDPATE, *words, cwd=folder), time.perf_counter()
    call()
    seconds = time.perf_counter() - started
    print(
        f"| {name} | {command.seconds:.1f} s | {seconds:.2g} s |",
        flush=True,
    )


def time_study(name: str, folder: Path) -> None:
    records, options = STUDIES[name](folder)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    keywords = {PLURALS.get(key, key): value for key, value in options.items()}
    simulate = partial(fedpate.simulate, records, **keywords)
    row(f"`simulate`, {name}", ["simulate", records, *flags, "--out=run"], simulate, folder)
    if name not in USED:
        return
    student, one = fedpate.load_student(folder / "run"), pd.read_csv(records, nrows=1)
    one.to_csv(folder / "one.csv", index=False)
    student.predict_proba(one)
    for what, words, call in (
        (
            "`predict`",
            ["predict", "run", records, "--out=p.csv"],
            partial(student.predictions, records),
        ),
        (
            "`predict`, one row",
            ["predict", "run", "one.csv", "--out=p.csv"],
            partial(student.predict_proba, one),
        ),
        ("`evaluate`", ["evaluate", "run", records], partial(fedpate.evaluate, student, records)),
        *(
            (
                f"`export` as {form}",
                ["export", "run", f"--format={form}", f"--out=a.{form}"],
                partial(fedpate.export, student, folder / f"b.{form}", format=form),
            )
            for form in ("sql", "onnx")
        ),
    ):
        row(f"Then {what}", words, call, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names to run")
    only = parser.parse_args().only or [""]
    warnings.simplefilter("ignore")
    fedpate.simulate(table(500), **NAMED)  # for its imports
    for name in STUDIES:
        if any(part in name for part in only):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    time_study(name, Path(folder))
                except SystemExit as failure:
                    print(failure)


if __name__ == "__main__":
    main()
