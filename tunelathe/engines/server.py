"""What sessions on an OpenAI-style server share: starting it, streaming from it, and timing what it sends."""

import contextlib
import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import httpx

from tunelathe.engines.session import Reply, Session, Timing
from tunelathe.errors import InputError, TunelatheError
from tunelathe.process import Program, check_port

LOOPBACK = "127.0.0.1"
LOAD_SECONDS = 3600
_REPLY_SECONDS = 1800


def url_of(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def running_server(
    command: Sequence[str | Path], host: str, port: int, env: Mapping[str, str], log: Callable[[str], None]
) -> Iterator[Program]:
    check_port(host, port)  # or the health check might be answered by someone else's server
    with Program(command, env=env, on_line=log, grace_seconds=10) as program:
        with httpx.Client(base_url=url_of(host, port), trust_env=False, timeout=5) as client:
            program.wait_until(lambda: _is_healthy(client), LOAD_SECONDS)
        yield program


def _is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


class ServerSession(Session):
    batching = "continuous"
    fields: ClassVar[dict[str, Any]] = {}
    """Sent with every request for a reply."""
    timing_fields: ClassVar[dict[str, Any]] = {}
    """Sent with timed requests."""

    def __init__(self, url: str, stop_ids: list[int], program: Program | None = None) -> None:
        # A connection for each request: servers drop idle ones, and one in use holds a thread of llama-server's.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(base_url=url, trust_env=False, timeout=_REPLY_SECONDS, limits=limits)
        self._stop_ids = stop_ids
        self._program = program

    def close(self) -> None:
        self._client.close()

    @abstractmethod
    def _reply(self, prompt: list[int], max_new_tokens: int) -> Reply: ...

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[Reply]:
        return _at_once(lambda prompt: self._reply(prompt, max_new_tokens), prompts)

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
        with self._explained(), self._client.stream("POST", path, json=body) as response:
            _check(response)
            for line in _lines(response.iter_bytes()):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line[5:].decode(errors="replace"))
                    if "error" in event:
                        raise TunelatheError(f"The server gave up on a request: {event['error']}")
                    yield event
                    if event.get("stop"):  # how llama-server's own route ends
                        return
        raise TunelatheError("The server broke off a reply.")

    def _post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self._explained():
            response = self._client.post(path, json=body)
        _check(response)
        return json.loads(response.content.decode(errors="replace"))

    def _without_stop(self, tokens: list[int], *, stopped: bool) -> Reply:
        end = next((index for index, token in enumerate(tokens) if token in self._stop_ids), len(tokens))
        return Reply(tokens[:end], stopped or end < len(tokens))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            what = f"stopped answering ({type(error).__name__})"
            raise self._program.failure(what) if self._program else TunelatheError(f"The server {what}.") from error


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        kind = InputError if response.status_code == 400 else TunelatheError
        reason = response.read().decode(errors="replace")[:500]
        raise kind(f"The engine's server refused a request (HTTP {response.status_code}): {reason}")


def _lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Split at line feeds alone. httpx also splits at U+2028 and the like, which a reply's text may hold."""
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n")
        yield from (line.rstrip(b"\r") for line in whole)
    yield rest


def _at_once(request: Callable[[list[int]], Any], prompts: list[list[int]]) -> list[Any]:
    if len(prompts) == 1:
        return [request(prompts[0])]
    pool = ThreadPoolExecutor(len(prompts))
    try:
        return list(pool.map(request, prompts))
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, the requests end when the server does
