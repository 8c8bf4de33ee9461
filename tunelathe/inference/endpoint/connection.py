"""Sends requests to an endpoint, each within a time and a size, and again while its fault may pass."""

import contextlib
import email.utils
import itertools
import random
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import anyio
import anyio.from_thread
import httpx2

from tunelathe.errors import TransientError, UnreachableError
from tunelathe.inference.endpoint.outcome import AskAgain, EndOfRun, Outcome, Settled, outcome_of
from tunelathe.site.endpoint import Endpoint

MOST_REPLY_BYTES = 8 * 2**20
_TOO_LARGE = EndOfRun(f"gave a reply over the limit of {MOST_REPLY_BYTES >> 20} MiB. Check its server.")
_CONNECT_SECONDS = 10
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 8
_LONGEST_TOLD_WAIT_SECONDS = 120
_SHORTEST_SECRET = 12

_Exchanged = tuple[Outcome, Mapping[str, str] | None]
"""What came of one try, and the response's headers if it was read to its end."""


def client_of(endpoint: Endpoint, kept_connections: int) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {endpoint.key() or 'none'}"},
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),  # a firewall may drop packets, and never refuse
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=kept_connections),
        follow_redirects=True,
    )


def redacted(body: bytes, key: str | None) -> bytes:
    """A server may quote the key. One that is short enough to be a word is no secret."""
    return body.replace(key.encode(), b"[key]") if key and len(key) >= _SHORTEST_SECRET else body


@contextlib.contextmanager
def connect(endpoint: Endpoint) -> Iterator["Connection"]:
    """Requests run on an event loop of their own, since only there can a limit cover the whole of one."""
    client = client_of(endpoint, endpoint.concurrency)
    with anyio.from_thread.start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Connection(endpoint, client, portal)


class Connection:
    """The way to one endpoint, which several threads may use at once."""

    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient, portal: anyio.from_thread.BlockingPortal):
        self._endpoint = endpoint
        self._client = client
        self._portal = portal
        self._key = endpoint.key()
        self._closing = threading.Event()

    def give_up(self) -> None:
        """Let the requests under way end, and send none again."""
        self._closing.set()

    def send(self, request: dict[str, Any]) -> Settled:
        """The outcome of a request. A fault that outlasts the endpoint's `retries` is raised."""
        earlier = None
        for attempt in itertools.count():
            exchanged: _Exchanged = self._portal.call(self._exchange, request)
            outcome, headers = exchanged
            if not isinstance(outcome, AskAgain):
                return outcome
            if outcome.unconfirmed and outcome == earlier:
                return outcome.unconfirmed
            earlier = outcome
            seconds = 0 if outcome.unconfirmed else _wait_seconds(attempt, headers or {})
            retries = max(self._endpoint.retries, 1 if outcome.unconfirmed else 0)
            if attempt >= retries or self._closing.wait(seconds):
                break
        assert earlier is not None
        said = f"{self._endpoint.url} {earlier.reason}"
        if headers is None:
            raise UnreachableError(said)
        raise TransientError(f"{said} Its answers so far are stored. Try again, or lower its `concurrency`.")

    async def _exchange(self, request: dict[str, Any]) -> _Exchanged:
        url = f"{self._endpoint.url}/chat/completions"
        seconds = self._endpoint.timeout_seconds
        body = bytearray()
        try:
            with anyio.fail_after(seconds):
                async with self._client.stream("POST", url, json=request) as response:
                    async for chunk in response.aiter_bytes():
                        body += chunk
                        if len(body) > MOST_REPLY_BYTES:
                            return _TOO_LARGE, None
        except TimeoutError:
            return AskAgain(f"gave no whole reply within the {seconds:g} s of its `timeout_seconds`."), None
        except httpx2.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            return AskAgain(f"does not answer ({cause}). Check the endpoint's `url`, and its server."), None
        limit = request.get("max_completion_tokens") or request.get("max_tokens")
        return outcome_of(response.status_code, redacted(bytes(body), self._key), limit), response.headers


def _wait_seconds(attempt: int, headers: Mapping[str, str]) -> float:
    """As long as the server says, or else twice as long each time."""
    told = _told_seconds(headers)
    if told > 0:
        return min(told, _LONGEST_TOLD_WAIT_SECONDS)
    seconds: float = min(_FIRST_WAIT_SECONDS * 2**attempt, _LONGEST_WAIT_SECONDS)
    return seconds * random.uniform(0.75, 1)


def _told_seconds(headers: Mapping[str, str]) -> float:
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0
