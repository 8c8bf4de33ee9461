"""The server's routes, and its life from listening to draining."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tunelathe.engines.server import url_of
from tunelathe.process import check_port, listen
from tunelathe.serve.completions import Completion, Json
from tunelathe.serve.errors import ApiError
from tunelathe.serve.feedback import record_feedback
from tunelathe.serve.follower import Follower
from tunelathe.serve.guard import CHAT, FEEDBACK, KEY_VARIABLE, TEXT, Exchange, Guard, api_keys
from tunelathe.serve.jobs import read_job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.proxy import Proxy
from tunelathe.serve.request_log import RequestLog
from tunelathe.site.model import Site
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 120
_IDLE_SECONDS = 75  # longer than clients keep a connection, or a request might meet one as it closes


class Routes:
    def __init__(self, follower: Follower, log: RequestLog | None, metrics: Metrics) -> None:
        self._follower, self._log, self._metrics, self._proxy = follower, log, metrics, Proxy()

    def router(self) -> Router:
        routes = [
            Route(path, self._complete, methods=["POST", "OPTIONS"]) for path in (CHAT, "/chat/completions", TEXT)
        ]
        routes += [Route(path, self._health) for path in ("/health", "/v1/health")]
        routes += [Route("/v1/models", self._models, methods=["GET", "OPTIONS"]), Route("/metrics", self._show_metrics)]
        routes += [Route("/v1/models/{name:path}", self._models), Route(FEEDBACK, self._feedback, methods=["POST"])]
        return Router(routes, redirect_slashes=False, default=self._any_other)

    async def _complete(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        if request.method == "OPTIONS":
            return await self._proxy.pass_on(request, exchange)
        job = await asyncio.to_thread(
            read_job, exchange.body, exchange.served.chat, is_chat=request.scope["path"] != TEXT
        )
        segment = self._log.segment() if self._log else None
        key = "-".join(
            ["chatcmpl" if job.is_chat else "cmpl", *([segment.name] if segment else []), secrets.token_hex(8)]
        )

        def log(outcome: Json) -> None:
            if self._log and segment:
                self._log.add(segment, {"id": key, "model": exchange.served.name, "request": job.logged} | outcome)

        if job.forwarded:
            return _for_pages(request, await self._proxy.complete(request, exchange, job.forwarded, key, log))
        return _for_pages(request, await Completion(job, exchange, key, self._metrics, log).response())

    async def _models(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        if request.method == "OPTIONS":
            return await self._proxy.pass_on(request, exchange)
        own = reply.json() if (reply := await self._proxy.fetch(exchange, "/v1/models")) else {"data": [{}]}
        served = exchange.served
        model = own["data"][0] | {
            "id": served.name,
            "object": "model",
            "created": served.since,
            "owned_by": "tunelathe",
        }
        return _for_pages(
            request, JSONResponse(model if request.path_params else own | {"object": "list", "data": [model]})
        )

    async def _health(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        served, is_alive = exchange.served, exchange.served.chat.session.is_alive
        problems = [*self._follower.problems, *filter(None, [self._log and self._log.problem])]
        state: dict[str, Any] = {
            "status": "down" if not is_alive else "degraded" if problems else "ok",
            "model": served.name,
        }
        if exchange.has_key:  # they name places and commands
            state |= {"reference": served.runnable.reference} | ({"problems": problems} if problems else {})
        return _for_pages(request, JSONResponse(state, 200 if is_alive else 503))

    async def _show_metrics(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        own = await self._proxy.fetch(exchange, "/metrics") if exchange.has_key else None
        more = own.content if own and own.headers.get("content-type", "").startswith("text/plain") else b""
        return Response(generate_latest(self._metrics.registry) + more, media_type=CONTENT_TYPE_LATEST)

    async def _feedback(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        if self._log is None:
            raise ApiError(400, "This server keeps no log, so it cannot take feedback. Start it with --log.")
        if "origin" in request.headers and not api_keys():
            raise ApiError(403, f"A web page may send feedback only with a key. Set {KEY_VARIABLE} on the server.")
        # Not on asyncio's own threads, where a log that is away would hold up the reading of other requests.
        noted = await run_in_threadpool(record_feedback, exchange.body, self._log, exchange.served.chat)
        self._metrics.feedback.labels(noted["model"], noted["kind"]).inc()
        return JSONResponse(noted)

    async def _any_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._proxy.pass_on(Request(scope), scope["exchange"]))(scope, receive, send)


def _for_pages(request: Request, response: Response) -> Response:
    """Let a web page read a reply, where the engine's own server would."""
    if (origin := request.headers.get("origin")) and request.scope["exchange"].served.chat.session.answers_pages:
        response.headers["access-control-allow-origin"] = origin
    return response


def serve(
    store: Store,
    site: Site,
    reference: str,
    host: str,
    port: int,
    *,
    log: str | None,
    queue: int,
    on_ready: Callable[[str, str], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests under way. `on_ready` gets what is served, and where."""
    check_port(host, port)  # before the wait for a model
    metrics = Metrics()
    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(RequestLog(log, metrics)) if log else None
        follower = stack.enter_context(Follower(store, site, reference, metrics))
        listener = stack.enter_context(listen(host, port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
        address, port = listener.getsockname()[:2]
        if not (ipaddress.ip_address(address).is_loopback or api_keys()):
            logger.warning("Anyone who can reach %s can use this server. Set %s to ask for a key.", host, KEY_VARIABLE)
        app = Guard(Routes(follower, requests, metrics).router(), follower, metrics, queue)
        settings: dict[str, Any] = {"timeout_graceful_shutdown": _DRAIN_SECONDS, "timeout_keep_alive": _IDLE_SECONDS}
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False, **settings)
        on_ready(follower.current.runnable.reference, f"{url_of(host, port)}/v1")
        uvicorn.Server(config).run([listener])
