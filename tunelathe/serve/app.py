"""The server's life, from listening to draining."""

import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass

from tunelathe.backends.server import url_of
from tunelathe.errors import InputError
from tunelathe.inference.session import Capacity
from tunelathe.process import check_port, listen
from tunelathe.registry.reference import ResolvedReference
from tunelathe.report.notify import notifier_url
from tunelathe.serve.answering import Answering
from tunelathe.serve.connections import HttpServer
from tunelathe.serve.fallback import Fallback
from tunelathe.serve.follower import Follower
from tunelathe.serve.guard import Guard
from tunelathe.serve.keys import Keys
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import RequestLog
from tunelathe.serve.routes import Routes
from tunelathe.serve.takeover import Takeover
from tunelathe.serve.watcher import Emit, Watcher
from tunelathe.site.model import Site
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HandBack:
    """Where the requests go that the small model does not answer."""

    endpoint: str
    """Its name in the site file."""
    audit: float
    """The share of the requests on which it checks the small model."""
    emit: Emit


def serve(
    store: Store,
    site: Site,
    reference: str | ResolvedReference,
    host: str,
    port: int,
    *,
    log: str | None,
    queue: int,
    size: Capacity,
    on_ready: Callable[[str, str], None],
    hand_back: HandBack | None = None,
    log_days: float | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests under way. `on_ready` gets what is served, and where."""
    keys = Keys()
    keys.check_host(host)  # all before the wait for a model
    check_port(host, port)
    metrics = Metrics()
    fallback = Fallback(hand_back.endpoint, site.endpoint(hand_back.endpoint), metrics) if hand_back else None
    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(RequestLog(log, metrics, log_days)) if log else None
        answering = Answering(requests, metrics, queue)
        takeover = None
        if hand_back and fallback:
            _say_what_goes_unseen(site, hand_back)
            watcher = stack.enter_context(Watcher(site, requests, hand_back.emit))
            takeover = Takeover(store, fallback, hand_back.audit, watcher, answering)
        follower = Follower(
            store,
            site,
            reference,
            metrics,
            size,
            needs_labels=bool(log or takeover),
            prepare=takeover.prepare if takeover else lambda _: None,
            may_wait=bool(log and takeover),
        )
        served = stack.enter_context(follower).current
        if served:
            served.check_size(size)
        else:
            logger.info("There is no %s yet, so every request is passed on and logged until there is.", reference)
        listener = stack.enter_context(listen(host, port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
        router = Routes(follower, answering, takeover).router()
        app = Guard(router, keys, follower, metrics, has_fallback=bool(takeover))
        server = HttpServer(app, queue, takeover.finish if takeover else None)
        on_ready(served.resolved.reference if served else str(reference), f"{url_of(*listener.getsockname()[:2])}/v1")
        server.run([listener])


def _say_what_goes_unseen(site: Site, hand_back: HandBack) -> None:
    if not hand_back.audit:
        logger.warning("Without --audit, drift goes unseen. `--audit 0.05` has the fallback check one request in 20.")
        return
    for variable in (variable for variable, outcomes in site.notifiers.items() if "drift" in outcomes):
        try:
            notifier_url(variable)
        except InputError as error:
            logger.warning("A drift alarm would send no message. %s", error)
