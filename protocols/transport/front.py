"""The only port that hospitals reach: TLS, five calls of the Fleet API, and large contents.

The SuperLink serves its unauthenticated Control and Runtime APIs together with the Fleet API, so it
stays on a private socket behind this. The SuperLink still checks every signature.
"""

import asyncio
import errno
import logging
import math
import re
import socket
import threading
import time
from base64 import b64encode
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import httpx
import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from protocols.errors import InputError
from protocols.limits import MAX_REPLY_BYTES
from protocols.transport.certificates import Certificate
from protocols.transport.connections import LIMITS, LOCAL, TIMEOUT
from protocols.transport.messages import MAX_INLINE_BYTES, chunks
from protocols.transport.superlink import SuperLink
from protocols.transport.terms import (
    CONTENT_PATH,
    ENVELOPE_BYTES,
    HOLD_SECONDS,
    NONCE_HEADER,
    STUDY_HEADER,
    VERSION_HEADER,
    Verdict,
    own_version,
    printable_version,
)

log = logging.getLogger(__name__)

POLL = "/v1/fleet/pull-messages"
REPLY = "/v1/fleet/push-messages"
HEARTBEAT = "/v1/fleet/send-node-heartbeat"
#: Each forwarded call, with the largest body that it may have. Fetching a bundle is not one.
CALLS = {
    "/v1/fleet/activate-node": 4096,
    "/v1/fleet/deactivate-node": 4096,
    REPLY: MAX_INLINE_BYTES + ENVELOPE_BYTES,
    HEARTBEAT: 4096,
    POLL: 4096,
}


@dataclass
class Contents:
    """The large contents of one request and its reply."""

    request: bytes | None
    reply: bytes | None = None


class Front:
    """Forwards the roster's calls for one study to `link`, from a thread of this process."""

    def __init__(
        self,
        link: SuperLink,
        *,
        study: str,
        roster: Mapping[str, EllipticCurvePublicKey],
        certificate: Certificate,
        host: str,
        port: int,
    ) -> None:
        #: Set when a hospital joins, leaves, replies or answers the bell.
        self.news = threading.Event()
        #: The paths of the calls that have set it, for whoever clears it to take.
        self.calls: set[str] = set()
        #: When each hospital last made a signed call, polled in vain and replied, by `time.monotonic`.
        self.heard = dict.fromkeys(roster, -math.inf)
        self.polled, self.replied = dict(self.heard), dict(self.heard)
        #: The nonce that each hospital last gave for its approval.
        self.nonces = dict.fromkeys(roster, b"")
        #: By ticket, for each request that is awaited.
        self.contents: dict[str, Contents] = {}
        self._study = study
        self._names = {b64encode(public_key_to_bytes(k)).decode(): n for n, k in roster.items()}
        self._bells = {name: asyncio.Event() for name in roster}
        self._version = own_version()
        self._finished = False
        self._dismissed: set[str] = set()
        self._upstream = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(uds=str(link.socket), limits=LIMITS), timeout=TIMEOUT
        )
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.CRITICAL,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = certificate.server_context()
        self._server = uvicorn.Server(config)
        self._socket = _listen(host, port)
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def ring(self, name: str) -> None:
        """End a hospital's held poll, so that it polls again at once."""
        self._loop.call_soon_threadsafe(self._bells[name].set)

    def dismiss(self, names: Collection[str]) -> None:
        """Tell every hospital that the study is over, and wait a moment for these to have heard."""
        self._finished = True
        for name in self._bells:
            self.ring(name)
        deadline = time.monotonic() + HOLD_SECONDS
        while not self._dismissed.issuperset(names) and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self) -> None:
        for name in self._bells:
            self.ring(name)
        self._server.should_exit = True
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([self._socket]))
            runner.run(self._upstream.aclose())

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            response = await self._answer(Request(scope, receive))
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path = request.scope["path"]
        if contents := self.contents.get(path.removeprefix(CONTENT_PATH)):
            return await _transfer(request, contents)
        if request.method != "POST" or path not in CALLS:
            return Response(status_code=HTTPStatus.NOT_FOUND)
        name = self._names.get(request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        if name is None:
            return Response(status_code=Verdict.NOT_ON_ROSTER)
        if (theirs := request.headers.get(VERSION_HEADER, "")) != self._version:
            log.warning(
                "%s runs %s, and this coordinator runs %s. All must install the same release.",
                *(name, printable_version(theirs), self._version),
            )
            return Response(None, Verdict.VERSION_MISMATCH, {VERSION_HEADER: self._version})
        if request.headers.get(STUDY_HEADER) != self._study:
            return Response(status_code=Verdict.OTHER_STUDY)
        if self._finished:
            if path != HEARTBEAT:
                self._dismissed.add(name)
            return Response(status_code=Verdict.FINISHED)
        if (body := await _body(request, CALLS[path])) is None:
            return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        bell = self._bells[name]
        if rung := path == POLL and bell.is_set():
            bell.clear()
        response = await self._forward(request, body)
        if response.status_code != HTTPStatus.OK:
            return response
        if re.fullmatch("[0-9a-f]{32}", nonce := request.headers.get(NONCE_HEADER, "")):
            self.nonces[name] = bytes.fromhex(nonce)
        self.heard[name] = time.monotonic()
        if path == REPLY:
            self.replied[name] = self.heard[name]
        if rung or path not in (POLL, HEARTBEAT):
            self.calls.add(path)
            self.news.set()
        if path == POLL and not response.body and not self._finished:
            # Hold the answer until there is something to fetch. It stays empty and the node asks
            # again, so a dead node's poll takes no request.
            self.polled[name] = self.heard[name]
            with suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), HOLD_SECONDS)
        return response

    async def _forward(self, request: Request, body: bytes) -> Response:
        headers = [(k, v) for k, v in request.headers.raw if k.startswith(b"flwr-")]
        try:
            answer = await self._upstream.post(
                LOCAL + request.scope["path"],
                content=body,
                headers=[*headers, (b"content-type", b"application/protobuf")],
            )
        except httpx.TransportError:
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(
            answer.content, answer.status_code, media_type=answer.headers.get("content-type")
        )


async def _transfer(request: Request, contents: Contents) -> Response:
    if request.method == "GET" and contents.request:
        return StreamingResponse(chunks(contents.request))
    if request.method != "PUT":
        return Response(status_code=HTTPStatus.NOT_FOUND)
    if (body := await _body(request, MAX_REPLY_BYTES + ENVELOPE_BYTES)) is None:
        return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    contents.reply = body
    return Response()


async def _body(request: Request, max_bytes: int) -> bytes | None:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            return None
    return bytes(body)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        remedy = (
            "Grant CAP_NET_BIND_SERVICE, as the systemd unit does"
            if error.errno == errno.EACCES
            else "Stop whatever uses that port"
        )
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. {remedy}, or choose another "
            "address with --listen."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
