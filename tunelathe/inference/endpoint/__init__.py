"""Asks an OpenAI-style server. Each whole answer is stored as it comes, and the key is never stored or shown."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.errors import InputError
from tunelathe.inference.chat_model import ChatAnswer, Question
from tunelathe.inference.endpoint.connection import Connection, connect
from tunelathe.inference.endpoint.message import Completion, UnusableMessage, read_message, wire_messages
from tunelathe.inference.endpoint.outcome import Rejected, RowFault
from tunelathe.inference.endpoint.requester import Request, Requester
from tunelathe.models.template import PLAIN_TEMPLATE, ChatTemplate
from tunelathe.progress import OnProgress, Progress
from tunelathe.site.endpoint import Endpoint
from tunelathe.work.base import Answers
from tunelathe.work.defaults import Defaults, Turns
from tunelathe.work.kinds import Asking

_REJECTIONS_BEFORE_ANY_ANSWER = 20

Found = dict[str, Completion | RowFault]
"""By the request's key."""


@contextlib.contextmanager
def open_endpoint(endpoint: Endpoint, work: Asking, answers: Answers) -> Iterator["EndpointChatModel"]:
    with connect(endpoint) as connection:
        yield EndpointChatModel(endpoint, connection, work, answers)


class EndpointChatModel:
    def __init__(self, endpoint: Endpoint, connection: Connection, work: Asking, answers: Answers) -> None:
        self._endpoint = endpoint
        self._connection = connection
        self._requester = Requester(endpoint, connection, answers, may_grow=work.max_new_tokens is None)
        self._needs_one_model = work.needs_one_model
        self._has_answered = False
        self.parser = _plain_parser()
        self.defaults = Defaults()

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        requests = [self._request(question, limit) for question in questions]
        keys = list(map(self._requester.key, requests))
        distinct = dict(zip(keys, requests, strict=True))
        found = self._ask_all(distinct, progress, may_reuse=True)
        if self._needs_one_model and len(_models(found)) > 1:
            found |= self._asked_of_todays_model(distinct, found, progress)
            models = _models(found) - {""}
            if len(models) > 1:
                raise InputError(
                    f"{self._endpoint.url} answers with several models ({', '.join(sorted(models))}), so a score "
                    "would be that of none. Set the endpoint's `model` to one of them."
                )
        return [self._answered(found[key], request) for key, request in zip(keys, requests, strict=True)]

    def _request(self, question: Question, limit: int) -> Request:
        turns = question.messages or [{"role": "user", "content": question.text}]
        messages, tools, options = self.defaults.fill(turns, question.tools, question.options)
        request: Request = {
            "messages": wire_messages(messages),
            "tools": tools,
            "chat_template_kwargs": options or None,
        }
        request |= {"model": self._endpoint.model, "temperature": 0, "max_tokens": limit} | self._endpoint.options
        return {name: value for name, value in request.items() if value is not None}

    def _ask_all(self, requests: dict[str, Request], progress: OnProgress, *, may_reuse: bool) -> Found:
        def ask(request: Request) -> Completion | RowFault:
            stored = self._requester.stored(request) if may_reuse else None
            return stored or self._requester.ask(request)

        found: Found = {}
        pool = ThreadPoolExecutor(self._endpoint.concurrency)
        try:
            waiting = {pool.submit(ask, request): key for key, request in requests.items()}
            for future in as_completed(waiting):
                outcome = found[waiting[future]] = future.result()
                progress(Progress(done=len(found), total=len(requests), unit="row"))
                if not isinstance(outcome, Rejected):
                    self._has_answered = True
                elif not self._has_answered and len(found) == min(len(requests), _REJECTIONS_BEFORE_ANY_ANSWER):
                    raise InputError(
                        f"{self._endpoint.url} {outcome.reason} It has answered no request. "
                        "Check its `model` and `options`."
                    )
        except BaseException:
            self._connection.give_up()
            raise
        finally:
            pool.shutdown(cancel_futures=True)  # those under way are paid for, so they are still stored
        return found

    def _asked_of_todays_model(self, requests: dict[str, Request], found: Found, progress: OnProgress) -> Found:
        """New answers for those that another model gave. Asking for one of them shows which model answers today."""
        named = {key: each.model for key, each in found.items() if isinstance(each, Completion)}
        commonest = statistics.mode(named.values())
        first = next(key for key, model in named.items() if model == commonest)
        probe = self._ask_all({first: requests[first]}, progress, may_reuse=False)
        outdated = {key: requests[key] for key, model in named.items() if model not in _models(probe) and key != first}
        return probe | self._ask_all(outdated, progress, may_reuse=False)

    def _answered(self, outcome: Completion | RowFault, request: Request) -> ChatAnswer:
        if isinstance(outcome, RowFault):
            return ChatAnswer(ParsedReply(), refusal=f"{self._endpoint.url} {outcome.reason}")
        return _answer_of(outcome, request.get("tools"))


def answer_in(message: dict[str, Any], tools: Turns | None) -> ChatAnswer:
    """A whole reply, as the API spells it, read as if an endpoint had just given it."""
    try:
        return _answer_of(read_message(message, is_cut=False), tools)
    except UnusableMessage as error:
        return ChatAnswer(ParsedReply(), refusal=f"It {error}")


def _answer_of(completion: Completion, tools: Turns | None) -> ChatAnswer:
    reply = _plain_parser().parse(completion.content, "", tools)
    reply.reasoning = completion.reasoning
    reply.tool_calls = [*reply.tool_calls, *({"type": "function", "function": call} for call in completion.calls)]
    return ChatAnswer(reply, stopped=not completion.is_cut)


@functools.cache
def _plain_parser() -> ReplyParser:
    return ReplyParser(ChatTemplate(PLAIN_TEMPLATE, {"eos_token": "</s>"}), ["</s>"])


def _models(found: Found) -> set[str]:
    """An answer with no model's name, as earlier releases stored them, may be any other model's."""
    return {each.model for each in found.values() if isinstance(each, Completion)}
