"""Flower's HTTP clients, on connections that follow no redirect and read a bounded answer."""

import ipaddress
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from protocols.errors import InputError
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
#: As OpenSSL words them.
OUT_OF_DATE = "certificate is not yet valid", "certificate has expired"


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
    """A Flower client for one study at `host:port`, through any proxy that applies."""

    def bound(response: httpx.Response) -> None:
        if "content-encoding" in response.headers:
            raise OversizedError("a compressed answer has no bounded size")
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _Bounded(response.stream, max_bytes)

    headers = {VERSION_HEADER: own_version(), STUDY_HEADER: study, "accept-encoding": "identity"}
    headers[NONCE_HEADER] = nonce.hex()
    http = _client(address, authority, headers=headers, event_hooks={"response": [bound]})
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
    """Whether a connection failed on who vouches for the server's certificate, or on its name."""
    failed = isinstance(error, httpx.ConnectError) and "CERTIFICATE_VERIFY_FAILED" in str(error)
    return failed and not is_out_of_date(error)


def is_out_of_date(error: Exception) -> bool:
    """Whether a connection failed on the dates of the server's certificate, by this machine's clock."""
    return any(each in str(error) for each in OUT_OF_DATE)


def rejects(address: str, authority: str | None) -> bool:
    """Whether `authority` rejects the certificate that is now served at `address`."""
    try:
        knock(address, authority)
    except httpx.HTTPError as error:
        return is_untrusted(error)
    return False


def knock(address: str, authority: str | None) -> httpx.Response:
    """Return the headers that `address` gives a stranger. Nothing is sent but the request for them."""
    with _client(address, authority) as http, http.stream("HEAD", "/") as response:
        return response


def _client(address: str, authority: str | None, **options: Any) -> httpx.Client:
    return httpx.Client(
        verify=client_context(authority),
        base_url=f"https://{address}",
        proxy=proxy_for(address),
        trust_env=False,
        timeout=TIMEOUT,
        limits=LIMITS,
        **options,
    )


def _flower_client(
    kind: type[Client],
    url: str,
    interceptors: Sequence[ProtobufClientInterceptor],
    http: httpx.Client,
) -> Client:
    """Flower's constructor would open a connection of its own, and fail on some proxy settings."""
    client = kind.__new__(kind)
    client._base_url, client._interceptors = url, tuple(interceptors)
    client._client, client._retry_invoker = http, None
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


def proxy_for(address: str) -> httpx.Proxy | None:
    """Return HTTPS_PROXY, or else ALL_PROXY, unless NO_PROXY exempts `host:port`."""
    named, host = getproxies(), address.rpartition(":")[0].strip("[]")
    url = named.get("https") or named.get("all")
    if not url or proxy_bypass(address) or _in_ranges(host, named.get("no", "").split(",")):
        return None
    try:
        return httpx.Proxy(url if "://" in url else f"http://{url}")
    except (ValueError, httpx.InvalidURL):  # Their text could hold the proxy's password.
        raise InputError(
            "The proxy in HTTPS_PROXY or ALL_PROXY cannot be used. Give it as HOST:PORT after "
            "http://, https://, socks5:// or socks5h://."
        ) from None


def _in_ranges(host: str, entries: list[str]) -> bool:
    """Return whether `host` is an IP address that an entry such as 10.0.0.0/8 or fd00::/8 holds."""
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[] "), strict=False):
                return True
    return False
