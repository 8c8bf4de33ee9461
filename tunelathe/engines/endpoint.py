"""Asks an OpenAI-style server. Each answer is stored as it comes, and the key is never stored or shown."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any

from tunelathe.data.defaults import Defaults
from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.engines.asker import Answered, Question
from tunelathe.errors import InputError, TransientError, TunelatheError, UnreachableError
from tunelathe.files import canonical_json, sha256
from tunelathe.models.template import PLAIN_TEMPLATE, ChatTemplate, reasoning_of
from tunelathe.progress import OnProgress, Progress
from tunelathe.site.endpoint import Endpoint
from tunelathe.work.base import Answers

if TYPE_CHECKING:
    import openai

_ROW_IS_AT_FAULT = (400, 413, 422)
_REFUSALS_BEFORE_ANY_ANSWER = 20
_SHOWN_CHARACTERS = 300


@contextlib.contextmanager
def open_endpoint(endpoint: Endpoint, answers: Answers) -> Iterator["EndpointAsker"]:
    import openai

    # The client would otherwise send OPENAI_API_KEY, and the account's ids, to whatever server this is.
    with openai.OpenAI(
        base_url=endpoint.url,
        api_key=endpoint.key() or "none",
        default_headers=dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit),  # type: ignore[arg-type]
        timeout=endpoint.timeout_seconds,
        max_retries=endpoint.retries,
    ) as client:
        yield EndpointAsker(endpoint, client, answers)


class EndpointAsker:
    def __init__(self, endpoint: Endpoint, client: "openai.OpenAI", answers: Answers) -> None:
        self._endpoint, self._client, self._answers = endpoint, client, answers
        self._has_answered = False
        self.parser = ReplyParser(ChatTemplate(PLAIN_TEMPLATE, {"eos_token": "</s>"}), ["</s>"])
        self.defaults = Defaults()

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[Answered]:
        requests = [self._request(question, limit) for question in questions]
        keys = [sha256(canonical_json([self._endpoint.identity(), request])) for request in requests]
        distinct, found = dict(zip(keys, requests, strict=True)), dict[str, Answered]()
        pool = ThreadPoolExecutor(self._endpoint.concurrency)
        try:
            waiting = {pool.submit(self._ask, key, request): key for key, request in distinct.items()}
            for future in as_completed(waiting):
                found[waiting[future]] = answered = future.result()
                progress(Progress(done=len(found), total=len(distinct), unit="row"))
                if not self._has_answered and len(found) == min(len(distinct), _REFUSALS_BEFORE_ANY_ANSWER):
                    raise InputError(f"{answered.refusal} It has answered no request. Check its `model` and `options`.")
        finally:
            pool.shutdown(cancel_futures=True)  # those under way are paid for, so they are still stored
        return [found[key] for key in keys]

    def _request(self, question: Question, limit: int) -> dict[str, Any]:
        turns = question.messages or [{"role": "user", "content": question.text}]
        messages, tools, options = self.defaults.fill(turns, question.tools, question.options)
        request = {"messages": _wire_messages(messages), "tools": tools, "chat_template_kwargs": options or None}
        request |= {"model": self._endpoint.model, "temperature": 0, "max_tokens": limit} | self._endpoint.options  # type: ignore[arg-type]
        return {name: value for name, value in request.items() if value is not None}

    def _ask(self, key: str, request: dict[str, Any]) -> Answered:
        import openai

        if (choice := self._answers.get(key)) is None:
            try:
                raw = self._client.chat.completions.with_raw_response.create(
                    model=request["model"], messages=request["messages"], extra_body=request
                )
                choice = json.loads(self._redacted(raw.text))["choices"][0]
                self._read(choice, request)
            except openai.APIError as error:
                if getattr(error, "status_code", None) in _ROW_IS_AT_FAULT:
                    return Answered(ParsedReply(), refusal=str(self._explained(error)))
                raise self._explained(error) from None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(f"{self._endpoint.url} gave no chat completion. Check the endpoint's `url`.") from None
            self._answers[key] = choice
        self._has_answered = True
        return self._read(choice, request)

    def _read(self, choice: dict[str, Any], request: dict[str, Any]) -> Answered:
        message, ending = choice["message"], choice.get("finish_reason")
        reply = self.parser.parse(
            (message.get("content") or "").encode(errors="replace").decode(), "", request.get("tools")
        )
        reply.reasoning = reply.reasoning or reasoning_of(message)
        for call in (each["function"] for each in message.get("tool_calls") or ()):
            with contextlib.suppress(ValueError):  # a malformed call is none
                arguments = json.loads(text) if isinstance(text := call["arguments"] or "{}", str) else text
                made = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
                reply.tool_calls = [*reply.tool_calls, made]
        refusal = message.get("refusal") or ("its content filter" if ending == "content_filter" else None)
        return Answered(reply, ending != "length", refusal and f"{self._endpoint.url} refused: {refusal}")

    def _explained(self, error: "openai.APIError") -> TunelatheError:
        url, status = self._endpoint.url, getattr(error, "status_code", None)
        if status is None:
            return UnreachableError(f"{url} does not answer ({error}) Check the endpoint's `url`, and its server.")
        detail = error.body.get("message") if isinstance(error.body, dict) else error.body
        text = (
            f"{url} answered {status}: {self._redacted(str(detail or error.message))[:_SHOWN_CHARACTERS].rstrip('.')}."
        )
        if status in (408, 409, 429) or status >= 500:
            return TransientError(f"{text} Its answers so far are stored. Try again, or lower its `concurrency`.")
        remedies = {401: " Check its key.", 403: " Check its key.", 404: " Check its `url` and `model`."}
        return InputError(text + remedies.get(status, ""))

    def _redacted(self, text: str) -> str:
        """A server may quote the key. One that is short enough to be a word is no secret."""
        key = self._client.api_key
        return text.replace(key, "[key]") if len(key) >= 12 else text


def _wire_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Turns as the API takes them: with arguments as text, and an id that ties each result to its call."""
    wire, unanswered = [], list[str]()
    for number, turn in enumerate(messages):
        message = {key: turn[key] for key in ("role", "content", "name", "tool_call_id") if key in turn}
        if calls := turn.get("tool_calls"):
            unanswered = [call.get("id") or f"call_{number}_{at}" for at, call in enumerate(calls)]
            functions = [call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls]
            message["tool_calls"] = [
                {"id": name, "type": "function", "function": each}
                for name, each in zip(unanswered, functions, strict=True)
            ]
        elif turn["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        wire.append(message)
    return wire
