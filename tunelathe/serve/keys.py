"""Who may use the server: those who hold a key, or without one only programs on this machine."""

import ipaddress
import os
import secrets
import socket

from starlette.datastructures import Headers

from tunelathe.errors import InputError
from tunelathe.serve.errors import ApiError
from tunelathe.web_pages import is_from_foreign_page

KEY_VARIABLE = "TUNELATHE_API_KEY"


class Keys:
    """The keys that open the server. The variable may list several, with commas between them."""

    def __init__(self) -> None:
        listed = (key.strip() for key in os.environ.get(KEY_VARIABLE, "").split(","))
        self._keys = [os.fsencode(key) for key in listed if key]

    def check_host(self, host: str) -> None:
        """Refuse to start a server that would be more open than its operator can have meant."""
        if self._keys:
            return
        if os.environ.get("LLAMA_API_KEY"):
            raise InputError(f"LLAMA_API_KEY does not guard this server. Set {KEY_VARIABLE} instead, or unset it.")
        if not _is_loopback(host):
            raise InputError(
                f"Anyone who can reach {host or 'this machine'} could use this server. "
                f"Set {KEY_VARIABLE} to a key for clients to send, or leave out --host."
            )

    def refuse_web_pages(self, headers: Headers) -> None:
        if not self._keys and is_from_foreign_page(headers.get("host"), headers.get("origin")):
            message = (
                "This server has no key, so it answers neither web pages nor requests for another host than "
                f"localhost. Set {KEY_VARIABLE} on the server."
            )
            raise ApiError(403, message, code="foreign_origin")

    def has_key(self, headers: Headers) -> bool:
        """Whether a request brought a right key, or none is needed."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        return not self._keys or any(secrets.compare_digest(given, key) for key in self._keys)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}: it is no address of this machine. Check --host.") from error
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
