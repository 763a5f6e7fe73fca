"""Telling the coordinator who is connected, who is awaited, and what to do about an absence."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from shlex import join

from protocols.observer import Observer
from protocols.study.study import Study
from protocols.transport.superlink_grid import Attendance

log = logging.getLogger(__name__)

#: How often a wait is mentioned: at first, and once it has lasted.
SOON, LATER = 5.0, 600.0


class Logbook(Observer):
    """An observer that writes to the log, and a `watch` for the grid."""

    def __init__(
        self, set_connected: Callable[[bool], None] = lambda everyone: None, *, quorum: int = 1
    ) -> None:
        super().__init__()
        self.latest: Attendance | None = None
        self._set_connected = set_connected
        self._quorum, self._remind_at = quorum, 0.0

    def notice(self, text: str) -> None:
        if text not in self.notices:
            super().notice(text)
            log.warning("%s", text)

    def progress(self, what: str) -> Callable[[int, int], None]:
        started = time.monotonic()
        log.info("%s: asking.", what)

        def advance(done: int, total: int) -> None:
            if done == total:
                log.info("%s: all replied in %.2f s.", what, time.monotonic() - started)

        return advance

    def watch(self, now: Attendance) -> None:
        before, self.latest = self.latest, now
        self._set_connected(not now.absent)
        if before is None or before.connected != now.connected:
            absent = f" Not connected: {', '.join(now.absent)}." if now.absent else ""
            log.info("Connected: %s.%s", ", ".join(now.connected) or "nobody yet", absent)
        if now != before:
            self._remind_at = time.monotonic() + SOON
        elif time.monotonic() > self._remind_at:
            self._remind_at = time.monotonic() + LATER
            self._remind(now)

    def _remind(self, now: Attendance) -> None:
        awaited = now.awaited or now.absent
        if names := [f"{each} (not connected)" if each in now.absent else each for each in awaited]:
            log.info("Awaiting: %s.", ", ".join(names))
        if names and len(now.connected) < self._quorum:
            log.info(
                "A release needs %d hospitals. If too many have left for good, stop this command "
                "and run it with --stop-here.",
                self._quorum,
            )


def how_to_go_on(study: Study, path: Path, gone: Sequence[str], *, begun: bool) -> str:
    """After too many hospitals have left for good."""
    epsilon = study.privacy.epsilon
    without = [word for name in gone or ["NAME"] for word in ("--without", name)]
    following = path.with_stem(f"{path.stem}-2")
    command = ["fedpate", "study", "init", "--from", str(path), *without, "--out", str(following)]
    cost = (
        f"This study's ε = {epsilon:g} stays charged at every hospital that has answered it. "
        f"The same settings again take those patients to at most ε = {2 * epsilon:g}, "
        "if their hospitals' lifetime budgets allow; --epsilon asks for less."
        if begun
        else "No release was asked for, so withdrawing refunds the hospitals in full."
    )
    return (
        "Going on with a smaller roster is a new study:\n"
        f"  {join(command)}\nEach hospital runs `fedpate site withdraw {study.id[:8]}`, then "
        f"approves the new one. {cost}"
    )
