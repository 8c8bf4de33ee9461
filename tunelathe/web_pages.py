"""Tells a request that some other web page made from one by a program on this machine, for servers that have no key.

A browser lets any page send requests to 127.0.0.1. It names that page in `Origin`, unless the page has pointed its own
name at 127.0.0.1, and then `Host` has that name.
"""

import ipaddress
from urllib.parse import urlsplit


def is_from_foreign_page(host: str | None, origin: str | None) -> bool:
    """Whether a request with these headers names another machine, or comes from another server's page."""
    try:
        is_foreign_host = host is not None and not _is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return True
    is_foreign_origin = origin is not None and origin.lower() != f"http://{host}".lower()
    return is_foreign_host or is_foreign_origin


def _is_loopback(name: str) -> bool:
    """Raises ValueError for any other name than localhost or an address."""
    return name.removesuffix(".") == "localhost" or ipaddress.ip_address(name).is_loopback
