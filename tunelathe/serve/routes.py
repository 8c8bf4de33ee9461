"""What each path answers."""

import asyncio
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tunelathe.serve.bodies import read_object
from tunelathe.serve.completions import Completion
from tunelathe.serve.errors import ApiError
from tunelathe.serve.feedback import record_feedback
from tunelathe.serve.follower import Follower
from tunelathe.serve.guard import CHAT, FEEDBACK, RESPONSES, TEXT, Exchange
from tunelathe.serve.jobs import Job, chat_job, text_job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry, RequestLog
from tunelathe.serve.response_events import ResponseSpelling
from tunelathe.serve.response_requests import response_job
from tunelathe.serve.spellings import ChatSpelling, Spelling, TextSpelling

_READERS = {CHAT: chat_job, RESPONSES: response_job, TEXT: text_job}
_SPELLINGS: dict[str, type[Spelling]] = {CHAT: ChatSpelling, RESPONSES: ResponseSpelling, TEXT: TextSpelling}


class Routes:
    def __init__(self, follower: Follower, log: RequestLog | None, metrics: Metrics) -> None:
        self._follower = follower
        self._log = log
        self._metrics = metrics

    def router(self) -> Router:
        routes = [
            *(Route(path, self._complete, methods=["POST"]) for path in _READERS),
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
        path = request.scope["path"]

        def read() -> Job:
            body = read_object(exchange.body)
            self._follower.registry.check(body.get("model"), served.resolved)
            return _READERS[path](body, served.chat)

        job = await asyncio.to_thread(read)
        spelling = _SPELLINGS[path]
        entry = Entry(self._log, spelling.id_prefix, served.name, job.logged)
        return await Completion(job, spelling(job, entry, served.name), exchange, entry, self._metrics).response()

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
        raise ApiError(404, f"There is no {scope['method']} {scope['path']:.200}.")
