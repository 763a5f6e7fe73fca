"""A deployment on loopback, driven through the real commands. The tests use it too."""

import io
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fedpate.cli.main import app
from protocols.transport.superlink import free_port

COORDINATOR = "coordinator"


def command(*words: object) -> str:
    """Run a short command in this process, which saves its imports, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        app([str(word) for word in words], standalone_mode=False)
    return printed.getvalue()


class Loopback:
    """Each party has a folder of its own. Leaving the block kills whatever still runs."""

    def __init__(
        self, folder: Path, tables: Mapping[str, pd.DataFrame], pool: pd.DataFrame, *policy: str
    ) -> None:
        self.folder, self.names, self.port = folder, list(tables), free_port()
        self.home = folder / COORDINATOR
        self.study, self.out = self.home / "study.toml", self.home / "run"
        self.program = [sys.executable, "-m", "fedpate"]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.home.mkdir(parents=True)
        pool.to_csv(self.home / "pool.csv", index=False)
        for name, table in tables.items():
            (folder / name).mkdir()
            table.to_csv(self.records(name), index=False)
            own = "--name", name, "--patients", len(table), "--mirror", folder / name
            self.site(name, "init", *own, *policy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def records(self, name: str) -> Path:
        return self.folder / name / "records.csv"

    def site_folder(self, name: str) -> Path:
        return self.folder / name / "site"

    def site(self, name: str, *words: object) -> str:
        return command("site", *words, "--folder", self.site_folder(name))

    def draft(self, *options: object) -> str:
        cards = [self.site_folder(name) / "card.toml" for name in self.names]
        where = "--address", f"127.0.0.1:{self.port}", "--out", self.study
        return command("study", "init", *cards, *where, "--pool", self.home / "pool.csv", *options)

    def approve(self, names: Sequence[str] = ()) -> None:
        for name in names or self.names:
            self.site(name, "approve", self.study, self.records(name), "--yes")

    def ledger(self, name: str) -> Any:
        return json.loads(self.site(name, "ledger", "--json"))

    def start(self, name: str, *options: object, env: Mapping[str, str] | None = None) -> None:
        """`aggregate` for the coordinator, and `site run` for a hospital."""
        words: list[object] = ["site", "run", "--folder", self.site_folder(name)]
        if name == COORDINATOR:
            words = ["aggregate", self.study, "--out", self.out]
        with (self.folder / name / "log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*self.program, *map(str, [*words, *options])], stdout=log, stderr=log, env=env
            )

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text()

    def kill(self, name: str) -> None:
        with self.processes.pop(name) as process:
            process.kill()

    def check(self, *_: object) -> None:
        """Raise if any process has failed."""
        for name, process in self.processes.items():
            if process.poll():
                raise RuntimeError(f"{name} failed:\n{self.log(name)}")

    def wait_until(self, condition: Callable[[], object], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError("\n".join(map(self.log, self.processes)))
            time.sleep(0.05)

    def finish(self, seconds: float = 300) -> None:
        """Wait for every process to end of its own accord, and well."""
        self.wait_until(lambda: all(p.poll() == 0 for p in self.processes.values()), seconds)
        self.processes.clear()
