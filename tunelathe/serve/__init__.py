"""Serves an engine over HTTP, through its backend's own OpenAI-style server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunelathe.engines.protocol import Serves, backend_of
from tunelathe.engines.server import url_of
from tunelathe.errors import InputError
from tunelathe.process import Program, free_port
from tunelathe.release.reference import checked_out, resolve
from tunelathe.site.model import Site
from tunelathe.store.store import Store


@contextmanager
def serving(
    store: Store, site: Site, reference: str, host: str, port: int, log: Callable[[str], None]
) -> Iterator[tuple[str, str, Program]]:
    """Start a server. Gives the full reference of what it serves, its address, and the running program."""
    runnable, port = resolve(store, reference, prefer_server=True), port or free_port()
    backend = runnable.engine and backend_of(runnable.engine)
    if not isinstance(backend, Serves):
        raise InputError(
            f"{runnable.reference} has no server; only gguf and tensorrt-llm engines do. Add `{{backend: gguf}}` to "
            "the recipe's engines and run it again, which trains nothing, or use `tunelathe chat`."
        )
    with checked_out(store, runnable, site) as (folder, context):
        context.log = log
        with backend.start_server(runnable.engine, folder, context, host, port) as server:
            yield runnable.reference, f"{url_of(host, port)}/v1", server
