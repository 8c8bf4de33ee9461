"""Generates a job's reply on a version's worker thread, and sends it in OpenAI's shapes, whole or as a stream."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse

from tunelathe.data.replies import ParsedReply
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import Exchange
from tunelathe.serve.jobs import Job
from tunelathe.serve.metrics import Metrics

Json = dict[str, Any]


class _Abandoned(Exception):
    """Nobody waits for this reply any more."""


class Completion:
    def __init__(self, job: Job, exchange: Exchange, key: str, metrics: Metrics, log: Callable[[Json], None]) -> None:
        self._job, self._exchange, self._metrics, self._log = job, exchange, metrics, log
        self._head = {"id": key, "created": int(time.time()), "model": exchange.served.name}
        self._sent = {"reasoning_content": "", "content": ""}
        self._has_begun = False

    async def response(self) -> Response:
        loop, workers = asyncio.get_running_loop(), self._exchange.served.workers
        if not self._job.options.stream:
            return JSONResponse(await loop.run_in_executor(workers, self._generate, None))
        events: asyncio.Queue[Json | Exception | None] = asyncio.Queue()

        def emit(event: Json | Exception | None) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        def run() -> None:
            try:
                self._generate(emit)
                emit(None)
            except Exception as error:
                emit(error)

        self._exchange.cleanup.callback(workers.submit(run).cancel)
        first = await events.get()  # until the first token, a failure can still have its own status
        if isinstance(first, Exception):
            raise first

        async def lines(event: Json | Exception | None) -> AsyncIterator[str]:
            while isinstance(event, dict):
                yield event_line(event)
                event = await events.get()
            yield event_line(ApiError.of(event).document()) if event else "data: [DONE]\n\n"

        return StreamingResponse(lines(first), media_type="text/event-stream", headers={"cache-control": "no-cache"})

    def _generate(self, emit: Callable[[Json], None] | None) -> Json:
        """Write the reply, and return it whole. `emit` gets it in chunks too."""
        job, served, prompt = self._job, self._exchange.served, self._job.prompt
        chat, began = served.chat, self._exchange.began

        def grow(text: str) -> None:
            if self._exchange.ended.is_set():
                raise _Abandoned
            if not self._has_begun:
                self._has_begun = True
                self._metrics.first_token.labels(served.name).observe(time.perf_counter() - began)
                if emit and job.is_chat:
                    emit(self._chunk({"role": "assistant", "content": ""}))
            if emit:
                parts = chat.parser.content_so_far(text, prompt.text, prompt.tools) if job.is_chat else ("", text)
                if delta := self._unsent(*parts):
                    emit(self._chunk(delta))

        limit = min(job.limit, chat.session.context_length - len(prompt.ids))
        text, ending = chat.write(prompt.ids, limit, grow, job.sampling, job.stops, continues=not job.is_chat)
        grow("")  # a reply may end before its first word
        message: Json = (
            _message(chat.parser.parse(text, prompt.text, prompt.tools)) if job.is_chat else {"content": text}
        )
        finish = "length" if not ending.stopped else "tool_calls" if "tool_calls" in message else "stop"
        counts: Json = {"prompt_tokens": len(prompt.ids), "completion_tokens": ending.tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        for side, count in counts.items():
            self._metrics.tokens.labels(served.name, side.removesuffix("_tokens")).inc(count)
        self._metrics.seconds.labels(served.name).observe(time.perf_counter() - began)
        self._log({"reply": message, "finish_reason": finish, "usage": usage})
        if emit:
            rest: Json = self._unsent(message.get("reasoning_content", ""), message["content"] or "")
            if calls := message.get("tool_calls"):
                rest["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
            if rest:
                emit(self._chunk(rest))
            emit(self._chunk({}, finish) | dict(ending.figures))
            if job.options.stream_options.include_usage:
                emit(self._chunk({}) | {"choices": [], "usage": usage})
        said: Json = {"message": message} if job.is_chat else {"text": text}
        kind = "chat.completion" if job.is_chat else "text_completion"
        return self._document(kind, said, finish) | {"usage": usage} | dict(ending.figures)

    def _unsent(self, reasoning: str, content: str) -> Json:
        """What is new in each part. Text beside tool calls ends up without the white space that it began with."""
        delta = {}
        for name, text in zip(self._sent, (reasoning, content), strict=True):
            sent = self._sent[name] if text.startswith(self._sent[name]) else self._sent[name].lstrip()
            if text.startswith(sent) and len(text) > len(sent):
                delta[name], self._sent[name] = text[len(sent) :], text
        return delta

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        if self._job.is_chat:
            return self._document("chat.completion.chunk", {"delta": delta}, finish)
        return self._document("text_completion", {"text": delta.get("content", "")}, finish)

    def _document(self, kind: str, said: Json, finish: str | None) -> Json:
        return self._head | {
            "object": kind,
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}],
        }


def event_line(document: Json) -> str:
    return f"data: {json.dumps(document)}\n\n"


def _message(reply: ParsedReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        functions = [call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in reply.calls]
        # Mistral's templates take a call back only if its id has nine letters and digits.
        calls = [{"id": secrets.token_hex(5)[:9], "type": "function", "function": each} for each in functions]
        message |= {"content": reply.content or None, "tool_calls": calls}
    return message
