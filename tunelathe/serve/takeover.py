"""Decides who answers a chat request where there is a fallback, and how the log marks it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from starlette.responses import Response

from tunelathe.data.traffic import Mark
from tunelathe.registry.reference import Checkout
from tunelathe.serve.answering import Answering
from tunelathe.serve.audits import Audits, Guess
from tunelathe.serve.bodies import Json, read_object
from tunelathe.serve.briefing import Briefing
from tunelathe.serve.completions import Completion
from tunelathe.serve.errors import ApiError
from tunelathe.serve.fallback import Fallback, FallbackError, RejectedError
from tunelathe.serve.guard import CHAT, Exchange
from tunelathe.serve.relay import Relay
from tunelathe.serve.relayed import Relayed
from tunelathe.serve.request_log import Entry, caller_of
from tunelathe.serve.served import LoadedVersion
from tunelathe.serve.triage import Triaged, triage
from tunelathe.serve.watch import Watch
from tunelathe.serve.watcher import Watcher
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)

_DRIFT = "The audit has shown that the error budget is broken, so all is deferred until the next version."


class _Known(NamedTuple):
    briefing: Briefing
    watch: Watch | None


class _Call(NamedTuple):
    """One request on its way."""

    exchange: Exchange
    path: str
    request: Triaged
    entry: Entry


class Takeover:
    """It belongs to the event loop, apart from `prepare`."""

    def __init__(self, store: Store, fallback: Fallback, share: float, watcher: Watcher, answering: Answering) -> None:
        """`share` of the requests is audited."""
        self._store = store
        self._fallback = fallback
        self._watcher = watcher
        self._answering = answering
        self._audits = Audits(share, fallback, watcher, answering)
        self._known: dict[str, _Known] = {}
        """By each version's reference."""

    def prepare(self, checkout: Checkout) -> None:
        reference = checkout.resolved.reference
        briefing = Briefing(self._store, checkout)
        watch = self._watcher.watch(checkout)
        self._known[reference] = _Known(briefing, watch)
        if watch is None:
            logger.warning("%s answers all of its task, and has no drift alarm. Give its recipe `defer`.", reference)

    def has_drifted(self, served: LoadedVersion | None) -> bool:
        watch = self._known[served.resolved.reference].watch if served else None
        return bool(watch and watch.alarm)

    def problems(self, served: LoadedVersion | None) -> list[str]:
        problems = [_DRIFT if self.has_drifted(served) else None, self._fallback.problem, self._watcher.problem]
        return [problem for problem in problems if problem]

    async def finish(self) -> None:
        await self._audits.finish()
        await self._fallback.close()

    async def complete(self, exchange: Exchange, path: str, name: str, check: Callable[[Json], None]) -> Response:
        """`name` is the log's for what is served, and `check` may refuse a body."""
        served = exchange.served

        def read() -> Triaged:
            body = read_object(exchange.body)
            check(body)
            briefing = self._known[served.resolved.reference].briefing if served else None
            triaged = triage(body, path, exchange, briefing)
            triaged.logged.update(caller_of(body))
            return triaged

        request = await self._answering.read(read)
        call = _Call(exchange, path, request, self._answering.entry(path, name, request.logged))
        if request.job is None:
            return await self._pass_on(call, "deferred" if request.is_own else "passed_on")
        return await self._answer(call, self._answering.completion(request.job, path, exchange, call.entry))

    async def _answer(self, call: _Call, completion: Completion) -> Response:
        """Have the small model reply, and send that if it is sure. A slow fallback holds no place in its queue."""
        served = call.exchange.version
        is_audited = self._audits.draws()
        try:
            if completion.is_live:
                call.exchange.cleanup.enter_context(self._answering.admission.to(served))
                return await self._send(call, completion, is_audited=is_audited)
            with self._answering.admission.to(served):
                outcome = await completion.held()
        except Exception as error:
            ApiError.of(error)  # which tells the operator of the engine's own faults
            return await self._pass_on(call, "deferred")
        has_drifted = self.has_drifted(served)
        if not (has_drifted or outcome.decision["deferred"]):
            return await self._send(call, completion, is_audited=is_audited)
        mark: Mark = "audited" if is_audited else "deferred"
        if has_drifted or _defers_all(served):
            mark = "passed_on"
        try:
            return await self._pass_on(call, mark, self._guess(call, completion))
        except RejectedError:
            raise
        except FallbackError:
            call.entry.known["mark"] = "deferred"
            completion.outcome = replace(outcome, choices=[replace(each, deferred=True) for each in outcome.choices])
            return await completion.response()

    async def _send(self, call: _Call, completion: Completion, *, is_audited: bool) -> Response:
        def audit() -> None:
            if guess := self._guess(call, completion):
                self._audits.start(guess, call.entry.id)

        call.entry.known["mark"] = "answered"
        if is_audited:
            call.exchange.cleanup.callback(audit)
        return await completion.response()

    def _guess(self, call: _Call, completion: Completion) -> Guess | None:
        served = call.exchange.version
        known = self._known[served.resolved.reference]
        return Guess(call.request, completion.outcome, served, *known) if completion.outcome else None

    async def _pass_on(self, call: _Call, mark: Mark, guess: Guess | None = None) -> Response:
        async def note(reply: Relayed) -> Json:
            is_counted = mark == "audited" or self.has_drifted(call.exchange.served)
            return await self._audits.count(guess, reply) if guess and is_counted else {}

        call.entry.known["mark"] = mark
        confidence = guess.outcome.decision["confidence"] if guess else None
        relay = Relay(self._fallback, call.exchange, call.entry, confidence, note)
        if not call.request.is_chat:
            return await relay.unread_response(call.request.body)
        return await (relay.chat if call.path == CHAT else relay.response)(call.request.body)


def _defers_all(served: LoadedVersion) -> bool:
    certificate = served.checkout.defaults.certificate
    return certificate is not None and certificate.defers(1)
