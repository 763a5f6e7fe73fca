"""Timing whole processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

FEDPATE = str(Path(sys.executable).with_name("fedpate"))


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    gigabytes: float

    def __format__(self, _: str) -> str:
        return f"{self.seconds:7.2f} s {self.gigabytes:6.2f} GB"


def cost(*words: object, cwd: Path | None = None) -> Cost:
    """A command's wall time and peak memory, with what only its child processes hold."""
    # An installed package has its bytecode, so a checkout gets to keep its own.
    settings = {name: own for name, own in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as log, ThreadPoolExecutor(1) as watcher:
        started, command = time.perf_counter(), [str(word) for word in words]
        process = subprocess.Popen(command, cwd=cwd, env=settings, stdout=log, stderr=log)
        watched = watcher.submit(_peak_with_children, psutil.Process(process.pid))
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        if status:
            log.seek(0)
            raise SystemExit(f"{words} failed:\n{log.read()}")
    return Cost(seconds, max(usage.ru_maxrss * 1024, watched.result()) / 1e9)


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
