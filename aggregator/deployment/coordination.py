"""`aggregate`: running an approved study, from wherever it had got to."""

import hashlib
import ipaddress
import json
import logging
import shlex
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from shlex import join

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from aggregator.app import aggregate
from aggregator.deployment.proposal import load_pool, stale_parts, study_problems
from aggregator.deployment.state import State
from aggregator.journal import Journal
from aggregator.results.run import Run
from aggregator.rounds import run_study
from protocols.disk.atomic import write_private
from protocols.disk.storage import sole_process, storage_errors
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.cards import host_and_port, node_key
from protocols.study.request import Refusal
from protocols.study.results import pack_results, result_files
from protocols.study.study import Study
from protocols.transport.certificates import Certificate
from protocols.transport.exchange import Exchange, HospitalRefusedError
from protocols.transport.health import health_endpoint
from protocols.transport.superlink_grid import Attendance, SuperLinkGrid, open_grid

log = logging.getLogger(__name__)

ABSENT = "absent.json"

#: How often a wait is mentioned: at first, and once it has lasted.
SOON, LATER = 5.0, 600.0


@dataclass(frozen=True, kw_only=True)
class Coordination:
    """`study` was read from `path`, and its paths and device are this machine's."""

    study: Study
    path: Path
    state: State

    def __post_init__(self) -> None:
        raise_problems(study_problems(self.study))

    def run(
        self,
        *,
        certificate: Certificate | None,
        listen: str | None,
        health_port: int | None,
        patience: float,
        without: Collection[str] = (),
    ) -> Run:
        """Run the study with the hospitals that are there, and send them its results.

        A silent hospital is awaited for `patience` seconds. Those named in `without` are not let in.
        """
        study, (host, port) = self.study, self._address(listen)
        roster, certificate = self._roster(without), self.state.certificate(study, certificate)
        with health_endpoint(health_port) as set_connected:
            logbook = Logbook(set_connected, quorum=study.quorum)
            with self.resumed(logbook) as (journal, pool):
                if journal.has("dismissed"):
                    return self._from_journal(journal, pool, logbook)
                folder = self.state.of(study.id)

                def watch(now: Attendance) -> None:
                    if now.connected and now.absent != (logbook.latest and logbook.latest.absent):
                        write_private(folder / ABSENT, json.dumps(now.absent).encode())
                    logbook.watch(now)

                log.info("Study %s. Listening on %s, port %d.", study.id, host, port)
                with open_grid(
                    folder / "superlink",
                    study=study.id,
                    roster=roster,
                    certificate=certificate,
                    host=host,
                    port=port,
                    watch=watch,
                ) as grid:
                    try:
                        run = aggregate(
                            study,
                            pool,
                            grid,
                            journal=journal,
                            observer=logbook,
                            simulated=False,
                            patience=patience,
                        )
                    except HospitalRefusedError as error:
                        raise InputError(f"{error} {self._remedy(error)}") from None
                    grid.front.dismiss(self._hand_out(run, grid, logbook))
                journal.once("dismissed", dict)
                return run

    def stop_here(self, observer: Observer) -> tuple[Run | None, str]:
        """The student from the finished rounds, if there is one, and how to go on."""
        study, absent = self.study, self.state.of(self.study.id) / ABSENT
        gone = json.loads(absent.read_text()) if absent.exists() else []
        with self.resumed(observer) as (journal, pool):
            done = [step for at, step in enumerate(study.plan) if journal.has(f"sum {at}")]
            rounds = sum(step.is_round for step in done)
            if len(done) == len(study.plan):
                return self._from_journal(journal, pool, observer), "The study was complete."
            advice = how_to_go_on(study, self.path, gone, begun=journal.has("request 0"))
            if not rounds:
                return None, advice
            observer.notice(f"The study stopped after {rounds} of its {len(study.rounds)} rounds.")
            return self._from_journal(journal, pool, observer), advice

    def _roster(self, without: Collection[str]) -> dict[str, EllipticCurvePublicKey]:
        study = self.study
        if unknown := set(without) - {each.name for each in study.hospitals}:
            raise InputError(f"--without {min(unknown)!r} names no hospital on the roster.")
        roster = {each.name: node_key(each) for each in study.hospitals if each.name not in without}
        if len(roster) < study.quorum:
            raise InputError(
                f"--without leaves {len(roster)} hospitals, and each release needs {study.quorum}. "
                "--stop-here keeps the rounds that are finished."
            )
        return roster

    def _remedy(self, error: HospitalRefusedError) -> str:
        if error.refusal == Refusal.SPENT:
            return (
                f"The journal {self.state.journal(self.study.id)} was lost, or is older than the "
                "hospitals' ledgers. Put back the latest one, or name its folder with --state. "
                "Without it, --stop-here keeps the rounds that this one holds, and going on takes a "
                "new study."
            )
        return (
            "Once that is put right, the same command carries on. "
            f"{shlex.join(['--without', error.hospital])} carries on without that hospital, and "
            "--stop-here keeps the rounds that are finished."
        )

    def _hand_out(self, run: Run, grid: SuperLinkGrid, observer: Observer) -> list[str]:
        """Send the student and the report to the hospitals that are there. Return who took them."""
        folder = self.state.of(self.study.id)
        with storage_errors(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
            run.save(saved := Path(scratch) / "run")
            results, files = pack_results(saved), result_files(saved).values()
        taken = Exchange(grid, quorum=self.study.quorum, observer=observer).hand_out(results)
        if rest := [each.name for each in self.study.hospitals if each.name not in taken]:
            log.warning(
                "The results did not reach %s. `fedpate site receive` takes them from a copy of: %s.",
                *(", ".join(rest), ", ".join(files)),
            )
        return taken

    def _from_journal(self, journal: Journal, pool: Records | None, observer: Observer) -> Run:
        return run_study(
            self.study, pool, journal=journal, exchange=None, observer=observer, simulated=False
        )

    @contextmanager
    def resumed(self, observer: Observer) -> Iterator[tuple[Journal, Records | None]]:
        """The journal and the pool, which must be the one that the study began with."""
        study, journal_file = self.study, self.state.journal(self.study.id)
        busy = "`fedpate aggregate` is already running this study. Stop it first."
        with sole_process(self.state.of(study.id), otherwise=busy):
            pool = load_pool(study, observer)
            if not journal_file.exists():
                raise_problems(stale_parts(study, pool, self.path))
                if (journal_file.parent / "superlink").exists():
                    log.warning(
                        "This study has run before, but its journal %s is lost. Starting again, which "
                        "works for as long as the hospitals are sent the same requests.",
                        journal_file,
                    )
            with closing(Journal(study, journal_file)) as journal:
                now = np.frombuffer(_pool_hash(study, pool), np.uint8)
                if not np.array_equal(journal.once("pool", lambda: {"hash": now})["hash"], now):
                    raise InputError(
                        f"The pool {study.files.pool} has changed since the study began. Put back "
                        "the one that it began with."
                    )
                yield journal, pool

    def _address(self, listen: str | None) -> tuple[str, int]:
        """By default every interface, unless the study itself is on loopback."""
        assert self.study.coordinator
        host, port = host_and_port(listen or self.study.coordinator.address)
        if listen or _is_loopback(host):
            return host, port
        return "::" if ":" in host else "0.0.0.0", port


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _pool_hash(study: Study, pool: Records | None) -> bytes:
    if pool is None or study.files.pool is None:
        return bytes(1)
    with study.files.pool.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() + pool.attachments_digest()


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
