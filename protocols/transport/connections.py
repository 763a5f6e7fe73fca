"""Flower's HTTP clients, on connections that follow no redirect and read a bounded answer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from protocols.transport.terms import (
    HOLD_SECONDS,
    NONCE_HEADER,
    STUDY_HEADER,
    VERSION_HEADER,
    client_context,
    own_version,
)

Client = TypeVar("Client", bound=ProtobufClient)

TIMEOUT = httpx.Timeout(HOLD_SECONDS + 20, connect=10)
#: The SuperLink drops a connection that is idle for 5 s, so we let go of it first.
LIMITS = httpx.Limits(keepalive_expiry=3, max_connections=None)


LOCAL = "http://superlink"


class OversizedError(httpx.TransportError):
    """The peer sent more than we are prepared to read."""


def connect(
    kind: type[Client],
    address: str,
    *,
    study: str,
    nonce: bytes,
    authority: str | None,
    interceptors: Sequence[ProtobufClientInterceptor],
    max_bytes: int,
) -> Client:
    """A Flower client for one study at `host:port`. HTTPS_PROXY and NO_PROXY apply."""

    def bound(response: httpx.Response) -> None:
        if "content-encoding" in response.headers:
            raise OversizedError("a compressed answer has no bounded size")
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _Bounded(response.stream, max_bytes)

    headers = {VERSION_HEADER: own_version(), STUDY_HEADER: study, "accept-encoding": "identity"}
    headers[NONCE_HEADER] = nonce.hex()
    http = httpx.Client(
        verify=client_context(authority),
        base_url=f"https://{address}",
        timeout=TIMEOUT,
        limits=LIMITS,
        headers=headers,
        event_hooks={"response": [bound]},
    )
    return _flower_client(kind, f"https://{address}", interceptors, http)


def connect_locally(
    kind: type[Client], socket: Path, interceptors: Sequence[ProtobufClientInterceptor] = ()
) -> Client:
    """A Flower client for the SuperLink's Unix socket."""
    transport = httpx.HTTPTransport(uds=str(socket), limits=LIMITS)
    return _flower_client(
        kind, LOCAL, interceptors, httpx.Client(transport=transport, timeout=TIMEOUT)
    )


def is_untrusted(error: Exception) -> bool:
    """Whether a connection failed on the server's certificate."""
    return isinstance(error, httpx.ConnectError) and "CERTIFICATE_VERIFY_FAILED" in str(error)


def rejects(address: str, authority: str | None) -> bool:
    """Whether `authority` rejects the certificate that is now served at `address`."""
    try:
        with httpx.stream("HEAD", f"https://{address}", verify=client_context(authority)):
            return False
    except httpx.HTTPError as error:
        return is_untrusted(error)


def _flower_client(
    kind: type[Client],
    url: str,
    interceptors: Sequence[ProtobufClientInterceptor],
    http: httpx.Client,
) -> Client:
    client = kind(url, interceptors=interceptors, verify=False)
    client.close()  # Flower's own connection is replaced unused.
    client._client = http
    return client


class _Bounded(httpx.SyncByteStream):
    def __init__(self, stream: httpx.SyncByteStream, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._stream:
            size += len(chunk)
            if size > self._max_bytes:
                raise OversizedError(f"a message is over the limit of {self._max_bytes:,} bytes")
            yield chunk

    def close(self) -> None:
        self._stream.close()
