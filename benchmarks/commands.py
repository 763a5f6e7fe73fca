"""Timing whole processes, of this checkout and of the last release."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.tasks import DATA

FEDPATE = str(Path(sys.executable).with_name("fedpate"))
CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE, RELEASE_COMMIT = "Release 0.2", "4886644"


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    gigabytes: float
    cpu_seconds: float
    output: str = field(repr=False)

    def __format__(self, _: str) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.1f} GB"


@contextmanager
def released_source() -> Iterator[Path]:
    """Yield a folder with the last release, from this repository's history."""
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        compileall.compile_dir(name, quiet=1)
        yield Path(name)


def cost(*words: object, cwd: Path | None = None, source: Path = CHECKOUT) -> Cost:
    """A command's wall time and peak memory, with what only its child processes hold.

    It imports the project from the folder `source`.
    """
    # An installed package has its bytecode, so a checkout gets to keep its own.
    settings = {name: own for name, own in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    settings |= {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1", "FEDPATE_DATA": str(DATA)}
    with tempfile.TemporaryFile("w+") as log, ThreadPoolExecutor(1) as watcher:
        started, command = time.perf_counter(), [str(word) for word in words]
        process = subprocess.Popen(command, cwd=cwd, env=settings, stdout=log, stderr=log)
        watched = watcher.submit(_peak_with_children, psutil.Process(process.pid))
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{words} failed:\n{output}")
    gigabytes = max(usage.ru_maxrss * 1024, watched.result()) / 1e9
    return Cost(seconds, gigabytes, usage.ru_utime + usage.ru_stime, output)


def _peak_with_children(process: psutil.Process) -> int:
    peak = 0
    with suppress(psutil.Error):
        while True:
            own = sum(each.memory_full_info().uss for each in process.children())
            peak = max(peak, process.memory_info().rss + own)
            time.sleep(1)
    return peak


def median(costs: Sequence[Cost]) -> Cost:
    return sorted(costs)[len(costs) // 2]
