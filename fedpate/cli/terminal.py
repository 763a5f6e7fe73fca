"""What the command line shows while it works, and when it is done."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from protocols.observer import Observer

if TYPE_CHECKING:
    from rich.progress import Progress

    from aggregator.results.run import Run

LOG_SECONDS = 20


def say(text: str, *, error: bool = False) -> None:
    """A paragraph, wrapped if a person is reading it."""
    stream = sys.stderr if error else sys.stdout
    if stream.isatty():
        width = min(shutil.get_terminal_size().columns, 100)
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        text = "\n".join(map(wrapper.fill, text.split("\n")))
    print(text, file=stream, flush=True)


class Terminal(Observer):
    """Without `bars`, long work logs a line each `LOG_SECONDS` by the `clock`."""

    def __init__(
        self, bars: "Progress | None" = None, *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self._bars, self._clock = bars, clock
        self._started = self._logged = clock()

    def notice(self, text: str) -> None:
        if text not in self.notices:
            super().notice(text)
            say(f"Warning: {text}", error=True)

    def progress(self, what: str) -> Callable[[int, int], None]:
        if (bars := self._bars) is None:
            return partial(self._log, what)
        task = bars.add_task(what, total=None)
        return lambda done, total: bars.update(task, completed=done, total=total)

    def _log(self, what: str, done: int, total: int) -> None:
        if (now := self._clock()) - self._logged >= LOG_SECONDS:
            self._logged, elapsed = now, timedelta(seconds=round(now - self._started))
            say(f"{what}: {done:,} of {total:,} done, after {elapsed}.", error=True)


@contextmanager
def terminal() -> Iterator[Terminal]:
    """An observer that prints notices, and shows progress: as bars if a person is watching."""
    if not sys.stderr.isatty():
        yield Terminal()
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        yield Terminal(bars)


def summarise(run: "Run", out: Path) -> None:
    if run.exposure:
        say(f"{run.exposure.headline}\n")
    found = run.population, run.headline or "It has not been scored.", run.population_notes
    what = f"The hospitals validated {run.subject} on" if run.subject else "The student describes"
    student = "Recalibrated student" if run.subject else "Student"
    say(
        f"{what} {' '.join(filter(None, found))}\n\n"
        f"{run.privacy.guarantee}\n\n{student}: {out / 'student'}\nReport:  {out / 'report.html'}"
    )
