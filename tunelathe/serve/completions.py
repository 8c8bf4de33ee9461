"""Generates a job's reply on a version's worker thread, and sends it in OpenAI's shapes, whole or as a stream."""

import json
import secrets
import time
from collections.abc import Callable

from starlette.responses import Response

from tunelathe.backends.connection import AbandonedError
from tunelathe.data.replies import ParsedReply
from tunelathe.serve.bodies import Json, event_line, system_marks
from tunelathe.serve.generation import Send, respond
from tunelathe.serve.guard import Exchange
from tunelathe.serve.jobs import Job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry


class Completion:
    """One reply that is written on our own path."""

    def __init__(self, job: Job, exchange: Exchange, entry: Entry, metrics: Metrics) -> None:
        self._job = job
        self._exchange = exchange
        self._entry = entry
        self._metrics = metrics
        self._limit = exchange.served.chat.limit_for(len(job.prompt.ids), job.limit)
        self._created = int(time.time())
        self._sent = {"reasoning_content": "", "content": ""}
        self._has_begun = False

    async def response(self) -> Response:
        tokens = len(self._job.prompt.ids) + self._limit
        return await respond(self._exchange, tokens, self._write, is_stream=self._job.options.stream)

    def _write(self, send: Send) -> None:
        if self._job.options.stream:
            self._generate(lambda chunk: send(event_line(chunk)))
            send(b"data: [DONE]\n\n")
        else:
            send(json.dumps(self._generate(None), ensure_ascii=False).encode())

    def _generate(self, emit: Callable[[Json], None] | None) -> Json:
        """Write the reply, and return it whole. `emit` gets it in chunks too."""
        job = self._job
        prompt = job.prompt
        served = self._exchange.served
        chat = served.chat
        began = self._exchange.began

        def grow(text: str) -> None:
            if self._exchange.hangup.has_happened:
                raise AbandonedError
            if not self._has_begun:
                self._has_begun = True
                self._metrics.first_token.labels(served.name).observe(time.perf_counter() - began)
                if emit and job.is_chat:
                    emit(self._chunk({"role": "assistant", "content": ""}))
            if emit:
                parts = chat.parser.content_so_far(text, prompt.text, prompt.tools) if job.is_chat else ("", text)
                if delta := self._unsent(*parts):
                    emit(self._chunk(delta))

        written = chat.write(prompt.ids, self._limit, grow, job.sampling, job.stops, continues=not job.is_chat)
        text, ending = written.text, written.ending
        grow("")  # a reply may end before its first word
        if job.is_chat:
            reply = chat.parse(written, prompt)
            message = _message(reply)
            finish = reply.finish_reason
        else:
            message = {"content": text}
            finish = "stop" if ending.stopped else "length"
        counts: Json = {"prompt_tokens": len(prompt.ids), "completion_tokens": ending.tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        for side, count in counts.items():
            self._metrics.tokens.labels(served.name, side.removesuffix("_tokens")).inc(count)
        self._metrics.seconds.labels(served.name).observe(time.perf_counter() - began)
        self._entry.write({"reply": message, "finish_reason": finish, "usage": usage})
        if emit:
            rest: Json = self._unsent(message.get("reasoning_content", ""), message["content"] or "")
            if calls := message.get("tool_calls"):
                rest["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
            if rest:
                emit(self._chunk(rest))
            emit(self._chunk({}, finish))
            if job.options.stream_options.include_usage:
                emit(self._chunk({}) | {"choices": [], "usage": usage})
        said: Json = {"message": message} if job.is_chat else {"text": text}
        kind = "chat.completion" if job.is_chat else "text_completion"
        return self._document(kind, said, finish) | {"usage": usage}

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
        marks = system_marks(self._job.system_mark) | ({"truncated": True} if self._job.prompt.is_truncated else {})
        return {
            "id": self._entry.id,
            "created": self._created,
            "model": self._exchange.served.name,
            "object": kind,
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}],
        } | marks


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
