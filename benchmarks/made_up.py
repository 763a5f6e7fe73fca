"""Made-up tables of any size, for the benchmarks of speed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

CHUNK_ROWS = 100_000
NAMED = "--label=died", "--site=site", "--patient=patient"


def chunks(
    rows: int,
    numbers: int,
    *,
    categories: int = 0,
    hospitals: int = 10,
    seed: int = 0,
    new_patients: bool = False,
) -> Iterator[pa.Table]:
    """Patients of whom about a tenth die, with gaps in a third of the number columns.

    The `seed` also sets what the columns mean, which `new_patients` share.
    """
    rng = np.random.default_rng(seed)
    weights = rng.standard_t(3, numbers) / np.sqrt(numbers)
    if new_patients:
        rng = rng.spawn(1)[0]
    for first in range(0, rows, CHUNK_ROWS):
        size = min(CHUNK_ROWS, rows - first)
        scores = rng.standard_normal((numbers, size))
        columns = {
            "patient": first + np.arange(size),
            "site": rng.integers(hospitals, size=size),
            "died": (rng.logistic(size=size) < weights @ scores - 2.5).astype(int),
        }
        for at, own in enumerate(scores):
            gaps = rng.random(size) < 0.2 if at % 3 == 0 else None
            columns[f"x{at}"] = pa.array((50 + 15 * own).round(2), mask=gaps)
        for at in range(categories):
            columns[f"c{at}"] = pa.array(["low", "mid", "high"]).take(rng.integers(3, size=size))
        yield pa.table(columns)


def write(path: Path, tables: Iterator[pa.Table]) -> None:
    """As CSV or Parquet, by the file's name."""
    first = next(tables)
    writer = parquet.ParquetWriter if path.suffix == ".parquet" else csv.CSVWriter
    with writer(path, first.schema) as file:
        file.write(first)
        for table in tables:
            file.write(table)
