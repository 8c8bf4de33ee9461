"""What each path answers."""

import asyncio
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tunelathe.backends.server import ServerSession
from tunelathe.serve import proxy
from tunelathe.serve.bodies import Json, read_object
from tunelathe.serve.completions import Completion
from tunelathe.serve.engine_routes import GENERATING, PLAIN, check_plain, read_engine_request
from tunelathe.serve.errors import ApiError
from tunelathe.serve.feedback import record_feedback
from tunelathe.serve.follower import Follower
from tunelathe.serve.forwarding import forwarded_job
from tunelathe.serve.guard import CHAT, FEEDBACK, TEXT, Exchange
from tunelathe.serve.jobs import Job, read_job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry, RequestLog


class Routes:
    def __init__(self, follower: Follower, log: RequestLog | None, metrics: Metrics) -> None:
        self._follower = follower
        self._log = log
        self._metrics = metrics

    def router(self) -> Router:
        routes = [
            Route(CHAT, self._complete, methods=["POST"]),
            Route(TEXT, self._complete, methods=["POST"]),
            Route(FEEDBACK, self._feedback, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        return Router(routes, redirect_slashes=False, default=self._any_other)

    async def _complete(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        served = exchange.served

        def read() -> Job:
            return read_job(self._body_of(exchange), served.chat, is_chat=request.scope["path"] == CHAT)

        job = await asyncio.to_thread(read)
        entry = Entry(self._log, "chatcmpl" if job.is_chat else "cmpl", served.name, job.logged)
        if job.is_forwarded:
            forwarded = await asyncio.to_thread(forwarded_job, job, served.chat)
            return await proxy.generate(exchange, forwarded, entry)
        return await Completion(job, exchange, entry, self._metrics).response()

    def _body_of(self, exchange: Exchange) -> Json:
        """The body of a request for a reply, unless it asks another model."""
        body = read_object(exchange.body)
        self._follower.registry.check(body.get("model"), exchange.served.resolved)
        return body

    async def _models(self, request: Request) -> Response:
        served = request.scope["exchange"].served
        model = {"id": served.name, "object": "model", "created": served.since, "owned_by": "tunelathe"}
        if not request.path_params:
            return JSONResponse({"object": "list", "data": [model]})
        self._follower.registry.check(request.path_params["name"], served.resolved)
        return JSONResponse(model)

    async def _health(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        served = exchange.served
        is_alive = served.chat.session.is_alive
        problems = [*self._follower.problems, *filter(None, [self._log and self._log.problem])]
        status = "down" if not is_alive else "degraded" if problems else "ok"
        state: dict[str, Any] = {"status": status, "model": served.name}
        if exchange.has_key:  # they name places and commands
            state |= {"reference": served.resolved.reference} | ({"problems": problems} if problems else {})
        return JSONResponse(state, 200 if is_alive else 503)

    async def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _feedback(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        if self._log is None:
            raise ApiError(400, "This server keeps no log, so it cannot take feedback. Start it with --log.")
        noted = await record_feedback(exchange.body, self._log, exchange.served)
        self._metrics.feedback.labels(noted["model"], noted["kind"]).inc()
        return JSONResponse(noted)

    async def _any_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass on those of the engine's own routes that are known to be safe, or can be made so."""
        exchange: Exchange = scope["exchange"]
        chat = exchange.served.chat
        method, path = scope["method"], scope["path"]
        has_server = isinstance(chat.session, ServerSession)
        if has_server and method == "POST" and path in GENERATING:
            forwarded = await asyncio.to_thread(lambda: read_engine_request(path, self._body_of(exchange), chat))
            response = await proxy.generate(exchange, forwarded, None)
        elif has_server and PLAIN.get(path) == method:
            await asyncio.to_thread(check_plain, path, exchange.body, chat)
            response = await proxy.pass_on(exchange, method, path)
        else:
            raise ApiError(404, f"There is no {method} {path:.200}.")
        await response(scope, receive, send)
