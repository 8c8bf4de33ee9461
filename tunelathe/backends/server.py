"""What sessions on an OpenAI-style server share: starting it, streaming from it, and timing what it sends."""

import contextlib
import http.client
import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

from tunelathe.backends.connection import AbandonedError, Address, Connection, has_hung_up, is_healthy
from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError, TunelatheError
from tunelathe.inference.session import Reply, Session, Timing
from tunelathe.inference.watchdog import REPLY_SECONDS, Watchdog
from tunelathe.process import Program

LOOPBACK = "127.0.0.1"
LOAD_SECONDS = 3600
_PROBE_SECONDS = 0.2


def url_of(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def started_server(
    command: Sequence[str | Path], address: Address, env: Mapping[str, str], log: Callable[[str], None]
) -> Iterator[Program]:
    """Run a server until the block ends. The block begins once it is healthy."""
    with Program(command, env=env, on_line=log, grace_seconds=10) as program:
        program.wait_until(lambda: is_healthy(address, 5), LOAD_SECONDS)
        yield program


class ServerSession(Session):
    batching = "continuous"
    fields: ClassVar[dict[str, Any]] = {}
    """Sent with every request for a reply."""
    timing_fields: ClassVar[dict[str, Any]] = {}
    """Sent with timed requests."""

    def __init__(self, address: Address, stop_ids: list[int], program: Program, key: str | None = None) -> None:
        self._address = address
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._watchdog = Watchdog(program, lambda: is_healthy(address, _PROBE_SECONDS))
        self.watchdogs = [self._watchdog]
        self._stop_ids = stop_ids
        self._program = program

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self._watchdog.waiting()

    @property
    def is_alive(self) -> bool:
        return self._program.running

    @abstractmethod
    def _reply(self, prompt: list[int], max_new_tokens: int, constraint: Constraint | None) -> Reply: ...

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        return _at_once(lambda prompt: self._reply(prompt, max_new_tokens, constraint), prompts)

    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        return _at_once(lambda prompt: self._time(prompt, output_tokens), prompts)

    def _time(self, prompt: list[int], output_tokens: int) -> Timing:
        """Time one streamed request.

        A chunk may hold several tokens or none, so the count comes from `usage`, and the times from content.
        """
        sent, count = time.perf_counter(), None
        times = []
        for chunk in self._chunks(prompt, output_tokens, ignore_eos=True, **self.timing_fields):
            if any(choice.get("text") or choice.get("token_ids") for choice in chunk["choices"]):
                times.append(time.perf_counter())
            count = (chunk.get("usage") or {}).get("completion_tokens", count)
        if count is None:
            raise TunelatheError("The server's reply ended without a count of its tokens, so it cannot be timed.")
        times = times or [time.perf_counter()]  # every token was one that has no text
        return Timing(sent, times[0], times[-1], count)

    def _chunks(self, prompt: list[int], max_tokens: int, **fields: Any) -> Iterator[dict[str, Any]]:
        body = {"model": "tuned", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | self.fields | fields
        return self._events("/v1/completions", body)

    def _events(self, path: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        with self._response(path, body) as response:
            for line in map(bytes.rstrip, response):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line[5:].decode(errors="replace"))
                    self._watchdog.heard()
                    if "error" in event:
                        raise TunelatheError(f"The server gave up on a request: {event['error']}")
                    yield event
                    if event.get("stop"):  # how llama-server's own route ends
                        return
        raise TunelatheError("The server broke off a reply.")

    def _call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self._response(path, body) as response:
            return json.loads(response.read().decode(errors="replace"))

    def _without_stop(self, tokens: list[int], *, stopped: bool) -> Reply:
        end = next((index for index, token in enumerate(tokens) if token in self._stop_ids), len(tokens))
        return Reply(tokens[:end], stopped or end < len(tokens))

    @contextlib.contextmanager
    def _response(self, path: str, body: Mapping[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        """POST a body, or GET without one, and refuse any answer but success."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with self._exchange(method, path, data) as response:
            if response.status != 200:
                kind = InputError if response.status == 400 else TunelatheError
                reason = response.read().decode(errors="replace")[:500]
                raise kind(f"The engine's server refused a request (HTTP {response.status}): {reason}")
            yield response

    @contextlib.contextmanager
    def _exchange(self, method: str, path: str, data: bytes | None) -> Iterator[http.client.HTTPResponse]:
        """The server's answer to one request. A server that gives none is stopped."""
        # A connection for each request: servers drop idle ones, and one in use holds a thread of llama-server's.
        try:
            with self.waiting(), contextlib.closing(Connection(self._address, REPLY_SECONDS)) as connection:
                connection.request(method, path, data, self._headers)
                with connection.getresponse() as response:
                    yield response
        except (OSError, http.client.HTTPException) as error:
            if has_hung_up():
                raise AbandonedError from error
            raise self._program.failure(f"stopped answering ({type(error).__name__})") from error


def _at_once(request: Callable[[list[int]], Any], prompts: list[list[int]]) -> list[Any]:
    if len(prompts) == 1:
        return [request(prompts[0])]
    pool = ThreadPoolExecutor(len(prompts))
    try:
        return list(pool.map(request, prompts))
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, the requests end when the server does
