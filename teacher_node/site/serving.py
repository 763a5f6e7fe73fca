"""`site run`: a connection for each approved study, and one request answered at a time."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from protocols.disk.storage import StorageError
from protocols.errors import InputError, raise_problems
from protocols.study.request import Request
from protocols.study.study import Study
from protocols.transport.fleet import Fleet
from protocols.transport.health import health_endpoint
from protocols.transport.node import run_node
from teacher_node.app import client_app
from teacher_node.handlers import handle, import_handlers
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.responder import Responder
from teacher_node.model_checks import check_models
from teacher_node.site.approved import (
    Approved,
    approved_studies,
    find_approved,
    found_faulty,
    where_results_are,
)
from teacher_node.site.folder import Site

log = logging.getLogger(__name__)

#: How long a hospital that has answered a study's last release waits for a coordinator that is gone.
LINGER_SECONDS = 45.0

Result = TypeVar("Result")
#: Checks and keeps a study's results. Answering needs none of its code.
TakeResults = Callable[[Approved, bytes], None]


def serve(
    site: Site,
    named: str | None,
    *,
    take_results: TakeResults,
    device: str,
    health_port: int | None,
    patience: float,
) -> None:
    """Serve the named study, or else every open one, until they are over.

    A study whose coordinator is out of reach for `patience` seconds stays open, and is an error.
    An error in one study does not stop the others, and is raised at the end.
    """
    with ExitStack() as stack:
        stack.enter_context(site.sole_process())
        ledger = stack.enter_context(site.ledger())
        set_connected = stack.enter_context(health_endpoint(health_port))
        if not (known := approved_studies(site, ledger)):
            raise InputError("No study is approved. Approve one with `fedpate site approve`.")
        chosen = [each for each in known if each.state in ("open", "missing")]
        if named is not None:
            chosen = [find_approved(site, ledger, named)]
        main, problems, connected = MainThread(), list[str](), dict[str, bool]()

        def on_connection(study: str, up: bool) -> None:
            connected[study] = up
            set_connected(any(connected.copy().values()))

        def fail(error: InputError) -> None:
            problems.append(str(error))
            if len(chosen) > 1:
                log.error("%s", error)

        def ended(session: _Session, outcome: Future[bool]) -> None:
            try:
                session.end(dismissed=outcome.result())
            except InputError as error:
                fail(InputError(f"Study {session.study.id[:8]}: {error}"))

        for approved in chosen:
            try:
                session = _Session(site, approved, ledger, device, patience)
            except InputError as error:
                fail(error)
                continue
            fleet = stack.enter_context(closing(_fleet(site, approved, session.study, known)))
            keep = partial(session.keep, take_results)
            app = client_app(main.delegated(session.answer), take_results=main.delegated(keep))
            report = partial(on_connection, session.study.id)
            node = partial(run_node, app, fleet, on_connection=report, patience=session.patience)
            main.start(node, then=partial(ended, session))
        main.run()
        raise_problems(problems)
        if named is None:
            log.info("No study is open.")


def responder_for(site: Site, approved: Approved, ledger: Ledger, device: str) -> Responder:
    """On the pinned study and records, with noise derived from the hospital's secret."""
    study = approved.study()
    import_handlers(study.plan)
    return Responder(
        study,
        Cohort(approved.records(study), study, site.secret),
        handler=handle,
        key=site.sum_key,
        ledger=ledger,
        entropy=site.secret.child("noise", study.fingerprint.hex(), approved.approval.data.hex()),
        device=check_models(study, device, site.config.patients),
        rows=site.config.rows,
        nonce=approved.approval.nonce,
    )


class MainThread:
    """Runs one job at a time, where a signal can interrupt it and the ledger is open.

    Background threads wait on the network, and hand their work to it.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = 0

    def start(self, task: Callable[[], Result], then: Callable[[Future[Result]], None]) -> None:
        """Run `task` in the background, and afterwards `then` in the main thread."""
        outcome: Future[Result] = Future()

        def end() -> None:
            self._running -= 1
            then(outcome)

        def run() -> None:
            try:
                outcome.set_result(task())
            except Exception as error:
                outcome.set_exception(error)
            self._jobs.put(end)

        self._running += 1
        threading.Thread(target=run, daemon=True).start()

    def delegated(self, work: Callable[[bytes], Result]) -> Callable[[bytes], Result]:
        """Return `work` as a background thread may call it. A fault of the disk ends `run`."""

        def job(message: bytes, outcome: Future[Result]) -> None:
            try:
                outcome.set_result(work(message))
            except StorageError:
                raise
            except Exception as error:
                outcome.set_exception(error)

        def call(message: bytes) -> Result:
            outcome: Future[Result] = Future()
            self._jobs.put(partial(job, message, outcome))
            return outcome.result()

        return call

    def run(self) -> None:
        """Do the jobs, until every background task has ended."""
        while self._running:
            self._jobs.get()()


class _Session:
    """One study, as this process serves it."""

    def __init__(
        self, site: Site, approved: Approved, ledger: Ledger, device: str, patience: float
    ) -> None:
        if approved.state in ("refunded", "withdrawn"):
            raise InputError(f"This hospital has withdrawn from study {approved.approval.id}.")
        self.study: Study = approved.study()
        self._site, self._approved, self._patience = site, approved, patience
        self._responder = responder_for(site, approved, ledger, device)
        last, sent = len(self.study.plan) - 1, ledger.releases(self.study.id)
        self._answered_all = any(each.place == last and each.size for each in sent)

    def patience(self) -> float:
        return min(self._patience, LINGER_SECONDS) if self._answered_all else self._patience

    def answer(self, request: bytes) -> bytes:
        started, reply = time.monotonic(), self._responder.answer(request)
        place, plan = Request.from_bytes(request).release, self.study.plan
        self._answered_all |= place == len(plan) - 1
        log.info(
            "Study %.8s: answered release %d of %d (%s) in %.1f s, with %d masked bytes.",
            *(self.study.id, place + 1, len(plan), plan[place].release.what),
            *(time.monotonic() - started, len(reply)),
        )
        return reply

    def keep(self, take_results: TakeResults, message: bytes) -> None:
        take_results(self._approved, message)
        self._answered_all = True
        log.info("%s", where_results_are(self._site, self._approved))
        if warning := found_faulty(self._site, self._approved):
            log.warning("%s", warning)

    def end(self, *, dismissed: bool) -> None:
        start = self.study.id[:8]
        if not (dismissed or self._answered_all):
            raise InputError(
                f"Its coordinator has not served it for {self._patience:,.0f} s. Run the same "
                f"command again to go on waiting. If it is over, close it with `fedpate site "
                f"receive {start} RUN` on a copy of the run's folder, or with `fedpate site "
                f"withdraw {start}`."
            )
        self._approved.finish()
        log.info("Study %s is finished.", self.study.id)
        if not self._approved.results.exists():
            log.warning(
                "Its results did not arrive. If the coordinator is still running it, run `fedpate "
                "site run %s`. If not, ask for the run's folder, and run `fedpate site receive %s RUN`.",
                *(start, start),
            )


def _fleet(site: Site, approved: Approved, study: Study, known: list[Approved]) -> Fleet:
    own, others = study.coordinator, []
    assert own
    for each in (each for each in known if each.folder != approved.folder):
        with suppress(InputError):
            if (other := each.summary().coordinator) and other.address == own.address:
                others.append(other.authority)
    log.info("Serving study %s for %s.", approved.approval.id, own.address)
    return Fleet(
        own.address,
        study=approved.approval.id,
        nonce=approved.approval.nonce or b"",
        key=site.node_key,
        authority=own.authority,
        other_authorities=others,
        id_file=approved.folder / "node_id",
    )
