"""Time and peak memory to load many synthetic events: `python -m benchmarks.events_loading`."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import typer
from pyarrow import csv, parquet

from benchmarks.manual import publish
from protocols.records.events.fitting import fit_events
from protocols.records.events.reading import read_events
from protocols.records.events.settings import EventSettings
from protocols.records.events.tables import event_tables
from protocols.records.read.file_format import FileFormat

EVENTS_A_STAY, VARIABLES, WINDOW, STAYS_A_FILE = 400, 40, 48, 5_000


def write_events(folder: Path, stays: int, text: bool) -> None:
    """Every event is inside the window, and nearly all have an hour to themselves."""
    random, names = np.random.default_rng(0), pa.array([f"v{at}" for at in range(VARIABLES)])
    for first in range(0, stays, STAYS_A_FILE):
        size = min(STAYS_A_FILE, stays - first) * EVENTS_A_STAY
        table = {
            "stay": first + np.arange(size) // EVENTS_A_STAY,
            "time": random.integers(3600 * WINDOW, size=size).astype("M8[s]"),
            "variable": names.take(random.integers(VARIABLES, size=size)),
            "value": random.normal(80, 10, size).round(1),
        }
        writer, suffix = (csv.write_csv, "csv") if text else (parquet.write_table, "parquet")
        writer(pa.table(table), folder / f"{first}.{suffix}")


def main(events: int = 50_000_000, text: bool = False, write: bool = False) -> None:
    stays = pd.DataFrame({"stay": np.arange(events // EVENTS_A_STAY), "intime": "1970-01-01"})
    settings = EventSettings(window=WINDOW, start="intime")
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_events, args=(Path(folder), len(stays), text))
        writer.start()
        writer.join()
        started = time.process_time()
        tables = event_tables(Path(folder), FileFormat(), id_column="stay")
        hourly, *_ = read_events(tables, stays, settings, record="stay")
    encoding = fit_events(hourly[np.arange(len(stays) // 10)], settings)
    summary = encoding.summary(hourly)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = {
        "Events": f"{events:,}, from {'CSV' if text else 'Parquet'}",
        "Summary table": "{:,} by {:,}".format(*summary.shape),
        "CPU time": f"{time.process_time() - started:.0f} s",
        "Peak memory": f"{peak:.1f} GiB",
    }
    publish(pd.DataFrame([row]), "benchmarks.md", "events loading", write=write)


if __name__ == "__main__":
    typer.run(main)
