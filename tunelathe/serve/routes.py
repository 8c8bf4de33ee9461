"""What each path answers."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tunelathe.serve.answering import Answering
from tunelathe.serve.bodies import Json, read_object
from tunelathe.serve.errors import ApiError
from tunelathe.serve.feedback import record_feedback
from tunelathe.serve.follower import Follower
from tunelathe.serve.guard import CHAT, FEEDBACK, RESPONSES, TEXT, Exchange
from tunelathe.serve.jobs import Job, chat_job, text_job
from tunelathe.serve.request_log import caller_of
from tunelathe.serve.response_requests import response_job
from tunelathe.serve.takeover import Takeover

_READERS = {CHAT: chat_job, RESPONSES: response_job, TEXT: text_job}


class Routes:
    def __init__(self, follower: Follower, answering: Answering, takeover: Takeover | None) -> None:
        self._follower = follower
        self._answering = answering
        self._takeover = takeover
        self._log = answering.log
        self._metrics = answering.metrics
        self._metrics.drift.set_function(lambda: bool(takeover and takeover.has_drifted(follower.current)))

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
        path = request.scope["path"]

        def check_model(body: Json) -> None:
            self._check_model(body.get("model"), exchange)

        if self._takeover and path != TEXT:
            return await self._takeover.complete(exchange, path, self._follower.name_of(exchange.served), check_model)
        served = exchange.version
        exchange.cleanup.enter_context(self._answering.admission.to(served))

        def read() -> Job:
            body = read_object(exchange.body)
            check_model(body)
            job = _READERS[path](body, served.chat)
            job.logged.update(caller_of(body))
            return job

        job = await self._answering.read(read)
        entry = self._answering.entry(path, served.name, job.logged)
        return await self._answering.completion(job, path, exchange, entry).response()

    def _check_model(self, model: Any, exchange: Exchange) -> None:
        if exchange.served:
            self._follower.registry.check(model, exchange.served.resolved)

    async def _models(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        name = self._follower.name_of(exchange.served)
        since = exchange.served.since if exchange.served else 0
        model = {"id": name, "object": "model", "created": since, "owned_by": "tunelathe"}
        if not request.path_params:
            return JSONResponse({"object": "list", "data": [model]})
        self._check_model(request.path_params["name"], exchange)
        return JSONResponse(model)

    async def _health(self, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        served = exchange.served
        takeover = self._takeover
        has_stopped = served is not None and not served.chat.session.is_alive
        is_down = has_stopped and takeover is None
        problems = [*self._follower.problems, *filter(None, [self._log and self._log.problem])]
        problems += takeover.problems(served) if takeover else []
        state: dict[str, Any] = {
            "status": "down" if is_down else "degraded" if problems or has_stopped else "ok",
            "model": served.name if served else None,
            "traffic": self._metrics.savings.counts,
            "drift": bool(takeover and takeover.has_drifted(served)),
        }
        if exchange.has_key:  # they name places and commands
            state["reference"] = served.resolved.reference if served else None
            state |= {"problems": problems} if problems else {}
        return JSONResponse(state, 503 if is_down else 200)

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
