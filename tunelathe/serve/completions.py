"""Generates a job's replies on a version's worker thread, one after another, and sends them whole or as a stream."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from starlette.responses import Response

from tunelathe.backends.connection import AbandonedError
from tunelathe.inference.prompts import Prompt
from tunelathe.inference.sampling import Sampling
from tunelathe.inference.schemas import fault_in
from tunelathe.inference.written import Written
from tunelathe.serve.bodies import Json, json_response
from tunelathe.serve.errors import ApiError
from tunelathe.serve.generation import Send, generated, streamed
from tunelathe.serve.guard import Exchange
from tunelathe.serve.jobs import Job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.outcome import Choice, Outcome, logprobs_of, message_of
from tunelathe.serve.request_log import Entry
from tunelathe.serve.spellings import Spelling


class Completion:
    """The work on one request."""

    def __init__(self, job: Job, spelling: Spelling, exchange: Exchange, entry: Entry, metrics: Metrics) -> None:
        self._job = job
        self._spelling = spelling
        self._exchange = exchange
        self._chat = exchange.version.chat
        self._entry = entry
        self._metrics = metrics
        self._has_begun = False
        self.outcome: Outcome | None = None
        """None until the replies are written."""

    @property
    def is_live(self) -> bool:
        """Whether its text is sent as it grows. With a threshold, a stream is held back until the decision."""
        certificate = self._chat.defaults.certificate
        may_defer = self._job.is_chat and certificate is not None and certificate.max_error is not None
        return self._job.options.stream and not may_defer

    async def held(self) -> Outcome:
        """Generate the replies, and send nothing."""
        if self.outcome is None:
            (outcome,) = [each async for each in self._pieces(is_live=False)]
            assert isinstance(outcome, Outcome)
            self.outcome = outcome
        return self.outcome

    async def response(self) -> Response:
        if self._job.options.stream:
            return await streamed(self._events())
        outcome = await self.held()
        await self._record(outcome)
        return json_response(self._spelling.whole(outcome))

    async def _events(self) -> AsyncIterator[bytes]:
        if self.is_live and self.outcome is None:
            async for piece in self._pieces(is_live=True):
                if isinstance(piece, Outcome):
                    self.outcome = piece
                else:
                    yield piece
        outcome = await self.held()
        await self._record(outcome)
        yield self._spelling.ending(outcome)

    def _pieces(self, *, is_live: bool) -> AsyncIterator[bytes | Outcome]:
        tokens = max(len(prompt.ids) + self._limit(prompt) for prompt in self._job.prompts)
        return generated(self._exchange, tokens, lambda send: self._generate(send if is_live else None))

    def _limit(self, prompt: Prompt) -> int:
        return self._chat.limit_for(len(prompt.ids), self._job.limit)

    def _generate(self, send: Send | None) -> Outcome:
        """Write every reply. `send` gets their text as it grows."""
        job = self._job
        choices: list[Choice] = []
        for prompt in job.prompts:
            for number in range(job.options.n):
                self._exchange.hangup.let_go()  # a server would write on past a stop string, in the next reply's room
                choices.append(self._choice(len(choices), prompt, job.sampling(number), send))
        return Outcome(choices, sum(len(prompt.ids) for prompt in job.prompts))

    def _choice(self, index: int, prompt: Prompt, sampling: Sampling, send: Send | None) -> Choice:
        job = self._job
        chat = self._chat
        limit = self._limit(prompt)

        def grow(text: str) -> None:
            self._note_step()
            if send:
                parts = chat.parser.content_so_far(text, prompt.text, prompt.tools) if job.is_chat else ("", text)
                if events := self._spelling.growth(index, *parts):
                    send(events)

        if job.forced_tools:
            parsed, written = chat.call(prompt, job.forced_tools, limit, sampling, self._note_step)
            if not parsed.calls:
                message = "The model wrote no whole call that fits its tool. Allow it more tokens, or force no call."
                raise ApiError(400, message, param="tool_choice", code="no_tool_call")
        else:
            continues = bool(job.begun) or not job.is_chat
            written = chat.write(prompt.ids, limit, grow, sampling, job.options.stops, continues=continues)
            self._note_step()  # a reply may end before its first word
            self._check_format(written)
            if not job.is_chat:
                finish_reason = "stop" if written.ending.stopped else "length"
                return Choice({"content": written.text}, finish_reason, written.ending.tokens, self._logprobs(written))
            if job.schema is not None:  # JSON that looks like a call is still the answer
                prompt = replace(prompt, tools=None)
            parsed, written = chat.parse(written, prompt, limit, replace(sampling, extra={}), job.most_calls)
        reply = chat.finish(parsed, written, prompt)
        return Choice(
            message=message_of(reply),
            finish_reason=reply.finish_reason,
            tokens=written.ending.tokens,
            logprobs=self._logprobs(written),
            confidence=reply.confidence,
            deferred=reply.deferred,
        )

    def _note_step(self, text: str = "") -> None:
        exchange = self._exchange
        if exchange.hangup.has_happened:
            raise AbandonedError
        if not self._has_begun:
            self._has_begun = True
            self._metrics.first_token.labels(exchange.version.name).observe(time.perf_counter() - exchange.began)

    def _check_format(self, written: Written) -> None:
        """An engine's server passes over some keywords of a schema in silence. A stop string may cut any JSON short."""
        job = self._job
        if job.schema is None or job.options.stops or not written.ending.stopped:
            return
        try:
            fault = fault_in(json.loads(written.text, strict=False), job.schema)
        except ValueError:
            fault = "it is not JSON"
        if fault:
            message = f"This engine could not keep the reply to the schema: {fault}. Simplify the schema."
            raise ApiError(400, message, param="response_format", code="invalid_schema")

    def _logprobs(self, written: Written) -> list[Json] | None:
        return None if self._job.options.likeliest is None else logprobs_of(written, self._chat)

    async def _record(self, outcome: Outcome) -> None:
        """Count the request, and log it. The log has a begun answer whole, as it would be trained."""
        job = self._job
        name = self._exchange.version.name
        usage = outcome.usage
        for side in ("prompt", "completion"):
            self._metrics.tokens.labels(name, side).inc(usage[f"{side}_tokens"])
        self._metrics.seconds.labels(name).observe(time.perf_counter() - self._exchange.began)
        messages = [choice.message for choice in outcome.choices]
        if job.begun:
            messages = [message | {"content": job.begun + (message["content"] or "")} for message in messages]
        record: Json = {"reply": messages[0], "finish_reason": outcome.choices[0].finish_reason, "usage": usage}
        if messages[1:]:
            record["other_replies"] = messages[1:]
        await self._entry.write(record | (outcome.decision if job.is_chat else {}))
