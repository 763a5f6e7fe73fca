"""Each feature on a small and a large made-up input, through the command line and the Python API.

Times are CPU seconds on one thread. The command's is the whole process, and is set beside the last
release's if that had the feature. The API's is one call, with the imports already made.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from threadpoolctl import threadpool_limits

import fedpate
from benchmarks import made_up
from benchmarks.commands import FEDPATE, RELEASE, cost, released_source
from benchmarks.manual import add_write_option, publish_rows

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


def competing(folder: Path, rows: int) -> tuple[Path, Options]:
    path, options = survival(folder, rows)
    records = pd.read_csv(path)
    causes = records["died"] * RNG.integers(1, 3, rows)
    entered = records.assign(died=causes, entry=(records["years"] * RNG.random(rows) / 2).round(4))
    return saved(folder, entered, **options, positive=1, censored=0, entry="entry")


def validated(folder: Path, rows: int) -> tuple[Path, Options]:
    records = table(rows)
    return saved(folder, records.assign(risk=(records["x1"] / 400).clip(0, 1)), validate="risk")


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
    "survival, 5,000 rows": partial(survival, rows=5_000),
    "survival, 200,000 rows": partial(survival, rows=200_000),
    "a number, 5,000 rows": partial(number, rows=5_000),
    "a number, 200,000 rows": partial(number, rows=200_000),
    "joins, 5,000 rows": partial(joined, rows=5_000),
    "joins, 200,000 rows": partial(joined, rows=200_000),
    "100 hospitals, 20,000 rows": lambda folder: saved(folder, table(20_000, hospitals=100)),
    "class votes, 5,000 rows": partial(plain, rows=5_000, votes="class"),
    "class votes, 200,000 rows": partial(plain, rows=200_000, votes="class"),
    "2,000 images": partial(images, rows=2_000),
    "20,000 images": partial(images, rows=20_000),
}
NEW_STUDIES: dict[str, Callable[[Path], tuple[Path, Options]]] = {
    f"{name}, {rows:,} rows": partial(make, rows=rows)
    for name, make in {
        "an exposure": partial(plain, exposure="c0", contrast="c0=low,high"),
        "competing risks with delayed entry": competing,
        "validating a score": validated,
    }.items()
    for rows in (5_000, 200_000)
}
USED = "5,000 rows of 25 columns"


def row(
    name: str, words: list[object], call: Callable[[], object], folder: Path, release: Path | None
) -> dict[str, str]:
    """Each side has a folder of its own, in which it keeps its own run."""
    command, started = cost(FEDPATE, *words, cwd=folder / "now"), time.process_time()
    call()
    seconds = time.process_time() - started
    timed = {
        "Work": name,
        "API": f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s",
        "Command": f"{command.cpu_seconds:.1f} s",
    }
    if release:
        before = cost(FEDPATE, *words, cwd=folder / "before", source=release)
        timed[f"Ratio to {RELEASE.lower()}"] = f"{command.cpu_seconds / before.cpu_seconds:.2f}"
    return timed


def time_study(name: str, folder: Path, release: Path | None) -> Iterator[dict[str, str]]:
    (folder / "before").mkdir()
    (folder / "now").mkdir()
    records, options = (STUDIES | NEW_STUDIES)[name](folder)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    simulate = partial(fedpate.simulate, records, **options)
    words: list[object] = ["simulate", records, *flags, "--out=run"]
    yield row(f"`simulate`, {name}", words, simulate, folder, release)
    if name != USED:
        return
    student, one = fedpate.load_student(folder / "now/run"), pd.read_csv(records, nrows=1)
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
            ["predict", "run", folder / "one.csv", "--out=p.csv"],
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
        yield row(f"Then {what}", words, call, folder, release)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names to run")
    add_write_option(parser)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    fedpate.simulate(table(500), **NAMED)  # for its imports
    with released_source() as release:
        for name in STUDIES | NEW_STUDIES:
            if any(part in name for part in options.only or [""]):
                with tempfile.TemporaryDirectory() as folder:
                    rows = time_study(name, Path(folder), release if name in STUDIES else None)
                    publish_rows(list(rows), "benchmarks.md", "features", write=options.write)


if __name__ == "__main__":
    main()
