"""A hospital's node: it runs one locally installed ClientApp and listens on no port."""

import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, ErrorCode

from protocols.errors import InputError
from protocols.transport.connections import OversizedError, is_out_of_date, is_untrusted, proxy_for
from protocols.transport.fleet import FAULTS, Fleet
from protocols.transport.terms import (
    MAX_DELAY,
    VERSION_HEADER,
    Verdict,
    own_version,
    printable_version,
)

log = logging.getLogger(__name__)

#: The wait between tries grows slowly, so that a coordinator that is starting is not kept waiting.
FIRST_DELAY, DELAY_GROWTH = 0.25, 1.2
#: Between empty polls. The front holds each one, so this only guards against a busy loop.
MIN_POLL_SECONDS = 0.01


def run_node(
    app: ClientApp,
    fleet: Fleet,
    *,
    on_connection: Callable[[bool], None] = lambda up: None,
    patience: Callable[[], float] = lambda: math.inf,
) -> bool:
    """Answer the coordinator's requests. Returns whether it said that the study is over.

    An outage is waited out for `patience()` seconds. What waiting cannot mend raises `InputError`:
    an unknown certificate, a key that is not on the roster, another version, or too large a message.
    """
    delay, trouble, heard = FIRST_DELAY, "", time.monotonic()
    with closing(fleet):
        while True:
            try:
                with fleet.joined():
                    log.info("Study %.8s: connected to the coordinator.", fleet.study)
                    on_connection(True)
                    while True:
                        try:
                            _serve_one(app, fleet)
                        finally:
                            heard = time.monotonic()
                        delay, trouble = FIRST_DELAY, ""
            except FAULTS as error:
                on_connection(False)
                if _status(error) == Verdict.FINISHED:
                    return True
                _raise_if_final(error, fleet)
                if (latest := describe(error, fleet.address)) != trouble:
                    log.warning("Study %.8s: %s Trying again.", fleet.study, trouble := latest)
            if (left := heard + patience() - time.monotonic()) <= 0:
                return False
            time.sleep(min(left, delay * random.uniform(0.5, 1)))
            delay = min(DELAY_GROWTH * delay, MAX_DELAY)


def _serve_one(app: ClientApp, fleet: Fleet) -> None:
    earliest = time.monotonic() + MIN_POLL_SECONDS
    if (request := fleet.receive()) is None:
        time.sleep(max(0, earliest - time.monotonic()))
        return
    context = Context(request.metadata.run_id, fleet.node_id, {}, RecordDict(), {})
    try:
        reply = app(request, context)
    except Exception as error:  # Its text may quote a record, so it is neither sent nor logged.
        log.error("Could not take a message (%s).", type(error).__name__)
        reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "failed"), reply_to=request)
    fleet.send(reply)


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _raise_if_final(error: Exception, fleet: Fleet) -> None:
    if isinstance(error, InputError):
        raise error
    if is_untrusted(error) and fleet.meets_a_stranger():
        raise InputError(
            "The coordinator is serving a study that this hospital has not approved, or its "
            f"certificate is not one that the study trusts: {error}. Ask the coordinator which "
            "study and certificate it serves. A proxy must pass TLS through unopened."
        ) from error
    if isinstance(error, OversizedError) or _status(error) == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        raise InputError(
            "A message to or from the coordinator is over the size limit. No valid plan has one: "
            "check that you both run an unaltered release of fedpate."
        ) from error
    if not isinstance(error, httpx.HTTPStatusError):
        return
    if error.response.status_code == Verdict.NOT_ON_ROSTER:
        raise InputError(
            "This hospital is not on the roster of the study that the coordinator is running. "
            "Check that you both have the same study file, and that it has not left this hospital out."
        ) from error
    if error.response.status_code == Verdict.VERSION_MISMATCH:
        theirs = printable_version(error.response.headers.get(VERSION_HEADER, ""))
        raise InputError(
            f"The coordinator runs {theirs}, and this hospital runs {own_version()}. "
            "Install the same release, then run the same command again."
        ) from error


def describe(error: Exception, address: str) -> str:
    """Return why a call to the coordinator at `address` failed, and what to do about it."""
    if is_out_of_date(error):
        return (
            "The coordinator's certificate is not valid at this machine's date, "
            f"{time.strftime('%Y-%m-%d')}. Correct the clock. If it is right, the coordinator's "
            "clock was wrong, or its certificate has expired."
        )
    if isinstance(error, httpx.ProxyError):
        return f"The proxy refused the connection ({error})."
    unreached = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    if unreached and "ssl" not in str(error).lower() and (proxy := proxy_for(address)):
        return f"Cannot reach the proxy at {proxy.url} ({error}). Check HTTPS_PROXY and ALL_PROXY."
    if is_untrusted(error) or _status(error) == Verdict.OTHER_STUDY:
        return "The coordinator is serving another study at this address."
    if isinstance(error, httpx.TransportError):
        return f"Cannot reach the coordinator ({str(error) or type(error).__name__})."
    if not isinstance(error, httpx.HTTPStatusError):
        return "Refused a malformed message from the coordinator."
    if _status(error) == HTTPStatus.UNAUTHORIZED and (fault := clock_fault(error.response)):
        return fault
    return f"The coordinator is not ready (HTTP {error.response.status_code})."


def clock_fault(response: httpx.Response) -> str | None:
    """Return a message if this machine's clock is too far from the date of the coordinator's answer."""
    with suppress(ValueError):
        theirs = parsedate_to_datetime(response.headers.get("date", ""))
        if abs(ahead := time.time() - theirs.timestamp()) > SYSTEM_TIME_TOLERANCE:
            side = "ahead of" if ahead > 0 else "behind"
            return (
                f"This machine's clock is about {abs(ahead):.0f} s {side} the coordinator's, "
                "so its signatures are refused. Synchronise both clocks."
            )
    return None
