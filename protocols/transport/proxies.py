"""The proxy that the environment names for the coordinator's address."""

import ipaddress
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

import httpx

from protocols.errors import InputError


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
