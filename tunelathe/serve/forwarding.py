"""Makes a request safe for the engine's own server, which renders and tokenizes it out of our sight."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunelathe.backends.protocol import ScreensOptions
from tunelathe.backends.server import ServerSession
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.conversation import SystemMark
from tunelathe.models.template import with_text_arguments
from tunelathe.serve.bodies import Json
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import CHAT, TEXT
from tunelathe.serve.jobs import Job

NOT_IN_PROMPTS = frozenset(
    {"model", "user", "metadata", "stop", "stop_sequences", "logit_bias", "dry_sequence_breakers"}
    | {"grammar", "grammar_triggers", "preserved_tokens"}
)
"""The options of a request that no template is given."""
_RENDERING_MARGIN = 64
"""Tokens by which the server's own prompt may be longer than we reckon."""
_TOOLS_MARGIN = 512
_LIMITS = ("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens")


@dataclass(frozen=True)
class Forwarded:
    """A request for the engine's own route."""

    path: str
    body: Json
    tokens: int
    """The most of the context that it can take."""
    must_call: bool = False
    system_mark: SystemMark | None = None


def forwarded_job(job: Job, chat: LocalChatModel) -> Forwarded:
    """A completion with options that only the engine's own route has. It gets the messages as we read them."""
    body: Json = {"model": "tuned"} | job.logged | {"temperature": job.sampling.temperature}
    body.pop("default_system", None)
    must_call = False
    if job.is_chat:
        body["messages"] = list(map(_as_sent, body["messages"]))
        body = {key: value for key, value in body.items() if value or key not in ("tools", "chat_template_kwargs")}
        refuse_control_tokens(body, chat)
        must_call = force_call(body, chat)
    if isinstance(chat.session, ScreensOptions):
        body = chat.session.respelt(body)
    tokens = limit_reply(body, "max_tokens", job.prompt_lengths, chat)
    return Forwarded(CHAT if job.is_chat else TEXT, body, tokens, must_call, job.system_mark)


def _as_sent(turn: Json) -> Json:
    """A turn in OpenAI's spelling, which has a call's arguments as text."""
    return {key: value for key, value in with_text_arguments(turn).items() if key not in ("weight", "untrained")}


def texts_in(value: Any) -> Iterator[str]:
    """Every text that a template could be given of a value: also joined parts, and what JSON text holds."""
    if isinstance(value, str):
        yield value
        if "\\" in value and value.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                yield from texts_in(json.loads(value))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield key
            yield from texts_in(item)
    elif isinstance(value, list):
        yield joined_parts(value)
        for item in value:
            yield from texts_in(item)


def joined_parts(content: Any) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "".join(text for text in texts if isinstance(text, str))


def refuse_control_tokens(body: Json, chat: LocalChatModel) -> None:
    for key, value in body.items():
        for text in () if key in NOT_IN_PROMPTS else texts_in(value):
            if spelt := chat.renderer.spelt_control_token(text):
                message = (
                    f"The text spells the control token {spelt}, which the engine's own route would obey. "
                    f"Remove it, or ask {CHAT} without the options that only that route has."
                )
                raise ApiError(400, message, param=key[:80], code="control_token")


def force_call(body: Json, chat: LocalChatModel) -> bool:
    """Whether a request forces a tool call. One that names a tool is changed to offer that tool alone."""
    choice = body.get("tool_choice", "auto")
    kind = choice.get("type") if isinstance(choice, dict) else choice
    if kind in ("auto", "none"):
        return False
    if kind not in ("required", "any", "function", "tool"):
        raise _no_call("`tool_choice` must be auto, none, required or a tool.")
    tools = body.get("tools")
    if not (isinstance(tools, list) and tools):
        raise _no_call("`tool_choice` forces a call, but there are no `tools`.")
    if not chat.parser.reads_calls:
        raise _no_call("This model's chat template has no tool calls, so none can be forced. Leave out `tool_choice`.")
    if kind in ("function", "tool"):
        name = _name_of(choice)
        body["tools"] = [tool for tool in tools if name and _name_of(tool) == name]
        if not body["tools"]:
            raise _no_call("`tool_choice` names a tool that is not among `tools`.")
        assert isinstance(chat.session, ServerSession)
        if kind == "function" and not chat.session.takes_named_call:
            body["tool_choice"] = "required"
    return True


def _name_of(tool: Any) -> Any:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def _no_call(message: str) -> ApiError:
    return ApiError(400, message, param="tool_choice", code="unsupported_parameter")


def limit_reply(body: Json, key: str, prompt_lengths: list[int], chat: LocalChatModel) -> int:
    """Put the limit on each reply under `key`, and return the most tokens that the request can take at once."""
    session = chat.session
    limits = [_count(body.pop(name), name) for name in _LIMITS if name in body]
    asked = next((tokens for tokens in limits if tokens > 0), None)
    replies = max(1, *(_count(body.get(name, 1), name) for name in ("n", "n_cmpl")))
    prompt_tokens = sum(sorted(prompt_lengths)[-session.slots :])  # the replies to one prompt share its tokens
    at_once = min(len(prompt_lengths) * replies, session.slots)
    room = session.shared_tokens or session.context_length * at_once
    limit = min(chat.limit_for(max(prompt_lengths), asked), (room - prompt_tokens) // at_once)
    if limit < 1:
        message = f"Together, the prompts and their replies overflow the engine's {room:,} tokens. Send fewer at once."
        raise ApiError(400, message, code="context_length_exceeded")
    body[key] = limit
    if replies > 1:  # llama-server's further slots keep their last conversations while the first reads the prompt
        return room
    margin = _RENDERING_MARGIN + (_TOOLS_MARGIN if body.get("tools") else 0)
    return min(room, prompt_tokens + at_once * (limit + margin))


def _count(value: Any, name: str) -> int:
    if type(value) is not int:
        raise ApiError(400, f"{name} must be a whole number.", param=name)
    return value
