"""The server's life, from listening to draining."""

import contextlib
import socket
from collections.abc import Callable

from tunelathe.backends.server import url_of
from tunelathe.inference.session import Capacity
from tunelathe.process import check_port, listen
from tunelathe.serve.connections import HttpServer
from tunelathe.serve.follower import Follower
from tunelathe.serve.guard import Guard
from tunelathe.serve.keys import Keys
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import RequestLog
from tunelathe.serve.routes import Routes
from tunelathe.site.model import Site
from tunelathe.store.store import Store


def serve(
    store: Store,
    site: Site,
    reference: str,
    host: str,
    port: int,
    *,
    log: str | None,
    queue: int,
    size: Capacity,
    on_ready: Callable[[str, str], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests under way. `on_ready` gets what is served, and where."""
    keys = Keys()
    keys.check_host(host)  # both before the wait for a model
    check_port(host, port)
    metrics = Metrics()
    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(RequestLog(log, metrics)) if log else None
        follower = stack.enter_context(Follower(store, site, reference, metrics, size, needs_labels=bool(log)))
        follower.current.check_size(size)
        listener = stack.enter_context(listen(host, port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
        app = Guard(Routes(follower, requests, metrics).router(), keys, follower, metrics, queue)
        server = HttpServer(app, queue)
        on_ready(follower.current.resolved.reference, f"{url_of(*listener.getsockname()[:2])}/v1")
        server.run([listener])
