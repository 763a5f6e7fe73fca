"""The ICU student's SQL in DuckDB, PostgreSQL and MariaDB: its time, and how it agrees with predict.

python -m benchmarks.sql_servers [--student FOLDER] [--write]
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import duckdb
import pandas as pd
import psutil

import fedpate
from benchmarks import tasks
from benchmarks.manual import add_write_option, publish
from tests.databases import SERVERS, NotInstalledError


def cpu_seconds(process: psutil.Process) -> float:
    """With those of its finished children, such as PostgreSQL's process for each connection."""
    time.sleep(1)
    return sum(process.cpu_times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", help="A student of the ICU stays. By default, one is trained.")
    parser.add_argument("--servers", nargs="*", choices=SERVERS, default=SERVERS)
    add_write_option(parser)
    args = parser.parse_args()
    stays = tasks.icu()
    if args.student:
        student = fedpate.load_student(args.student)
    else:
        student = fedpate.simulate(stays, label="died", patient="stay", seed=1).student
    expected, rows = student.predictions(stays)["p_1"].set_axis(stays["stay"]), []

    def measure(dialect, version, run, process) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fedpate.export(
                student, path := Path(folder, "risk.sql"), dialect=dialect, keep=["stay"]
            )
            used, started = cpu_seconds(process), time.perf_counter()
            risks = run(path.read_text("utf-8")).set_index("stay")["p_1"]
        times = time.perf_counter() - started, cpu_seconds(process) - used
        rows.append((version, *times, (risks - expected).abs().max(skipna=False)))

    with duckdb.connect() as database:
        database.from_df(stays).create("records")
        measure(
            "duckdb",
            f"DuckDB {duckdb.__version__}",
            lambda sql: database.execute(sql).df(),
            psutil.Process(),
        )
    for dialect in args.servers:
        with suppress(NotInstalledError), SERVERS[dialect]() as server:
            server.load(stays)
            version = server.query("SELECT VERSION()").iloc[0, 0]
            words = version.split()[:2] if dialect == "postgres" else version.split("-")[1::-1]
            measure(dialect, " ".join(words), server.query, psutil.Process(server.pid))
    table = [(name, f"{wall:.1f}", f"{cpu:.1f}", f"{gap:.0e}") for name, wall, cpu, gap in rows]
    columns = [f"{len(stays):,} rows", "Seconds", "CPU seconds", "Largest difference"]
    publish(pd.DataFrame(table, columns=columns), "export.md", "servers", write=args.write)


if __name__ == "__main__":
    main()
