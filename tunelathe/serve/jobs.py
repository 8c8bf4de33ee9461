"""Reads a request for a completion. Each option is honoured here, left to the engine's own route, or refused."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tunelathe.data.example import RowError
from tunelathe.data.shapes import read_options
from tunelathe.data.turns import TurnReader, read_tools
from tunelathe.data.values import TOO_DEEP, as_text, is_too_deep
from tunelathe.engines.chat import Chat, Prompt
from tunelathe.engines.server import ServerSession
from tunelathe.engines.session import Sampling
from tunelathe.recipe.data import Tags
from tunelathe.serve.errors import ApiError

TURNS = TurnReader(Tags(), lambda key: None)
"""Training's reader. Clients keep keys of their own in turns, such as a time, which no template reads."""

_COLDEST = 1e-5
_NOTES = ("model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key")
"""What a client may say about a request, which has no bearing on its reply."""
_ASKING_NOTHING: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs", "min_p")},
    **{name: [1] for name in ("n", "best_of", "repetition_penalty")},
    **{name: [False] for name in ("logprobs", "echo", "store")},
    **{name: [-1] for name in ("max_tokens", "seed", "top_k")},
    "logit_bias": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "response_format": [{"type": "text"}],
    "stop": [""],
    "suffix": [""],
    "tool_choice": ["auto"],
}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _StreamOptions(BaseModel, strict=True, extra="allow"):
    include_usage: bool | None = False


class _Options(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: int | None = None


class _ChatOptions(_Options):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class _TextOptions(_Options):
    prompt: str | list[int] | list[str] | list[list[int]]


@dataclass(frozen=True)
class Job:
    is_chat: bool
    options: _Options
    logged: dict[str, Any]
    """The request as the log keeps it."""
    prompt: Prompt
    forwarded: dict[str, Any] | None = None
    """The body for the engine's own route, where only that can honour the request."""

    @property
    def stops(self) -> list[str]:
        return [self.options.stop] if isinstance(self.options.stop, str) else self.options.stop

    @property
    def limit(self) -> int:
        return self.options.max_completion_tokens or self.options.max_tokens or 2**31

    @property
    def sampling(self) -> Sampling:
        options = self.options
        narrows = options.top_p < 1 or options.top_k > 1  # which means nothing without sampling
        temperature = float(narrows) if options.temperature is None else options.temperature
        seed = options.seed and options.seed % 2**31
        is_greedy = temperature < _COLDEST or not options.top_p
        return Sampling(0 if is_greedy else temperature, options.top_p, options.top_k, seed, options.model_extra or {})


M = TypeVar("M", bound=BaseModel)


def read_object(body: bytes) -> dict[str, Any]:
    """A body's JSON object, without the keys that are null."""

    def refuse(name: str) -> NoReturn:
        raise ValueError(f"it holds {name}")

    try:
        values = json.loads(body, parse_constant=refuse)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise ApiError(400, f"The body is {TOO_DEEP}.") from None
    if not isinstance(values, dict) or is_too_deep(values):
        raise ApiError(400, f"The body is {TOO_DEEP}." if isinstance(values, dict) else "The body must be an object.")
    return {key: value for key, value in values.items() if value is not None}


def validated(kind: type[M], values: dict[str, Any]) -> M:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{name or 'The body'}: {first['msg']}.", param=name) from None


def read_job(body: bytes, chat: Chat, *, is_chat: bool) -> Job:
    given = read_object(body)
    asked = {key: value for key, value in given.items() if not (key in _NOTES or _asks_nothing(key, value))}
    try:
        job, beyond = (_chat_job if is_chat else _text_job)(asked, chat)
    except RowError as error:
        raise ApiError(400, f"The request cannot be read: {error}.") from None
    session, extra = chat.session, set(job.options.model_extra or ()) - chat.session.sampling_options
    if len(job.prompt.ids) >= session.context_length:
        message = (
            f"The prompt has {len(job.prompt.ids):,} tokens, and this model's context holds {session.context_length:,} "
            "with the reply. Shorten it."
        )
        raise ApiError(400, message, param="messages" if is_chat else "prompt", code="context_length_exceeded")
    if not (extra or beyond):
        return job
    if isinstance(session, ServerSession):
        extra, beyond = set() if session.route_options is None else extra - session.route_options, ""
    if extra or beyond:
        message = f"This engine cannot honour {f'`{min(extra):.80}`' if extra else beyond}. Leave it out."
        raise ApiError(400, message, param=min(extra)[:80] if extra else None, code="unsupported_parameter")
    filled = {key: value for key in ("tools", "chat_template_kwargs") if (value := job.logged.get(key))}
    if is_chat:
        filled["messages"] = chat.defaults.fill(given["messages"], None, None)[0]
    forwarded = {"model": "tuned"} | given | {"temperature": job.sampling.temperature} | filled
    return Job(is_chat, job.options, job.logged, job.prompt, forwarded)


def _asks_nothing(key: str, value: Any) -> bool:
    # 0 and False are equal in Python, but `logprobs: 0` asks for each token's own probability.
    return any(
        value == each and isinstance(value, bool) == isinstance(each, bool) for each in _ASKING_NOTHING.get(key, ())
    )


def _chat_job(asked: dict[str, Any], chat: Chat) -> tuple[Job, str]:
    """The job, and words for anything in it that only an engine's own route can do."""
    if asked.get("tool_choice") == "none":
        asked = {key: value for key, value in asked.items() if key != "tool_choice"} | {"tools": []}
    options = validated(_ChatOptions, asked)
    turns = TURNS.read(options.messages, "messages")
    offered = None if options.tools is None else read_tools(options.tools) or []
    messages, tools, arguments = chat.defaults.fill(turns, offered, read_options(options.chat_template_kwargs))
    logged = asked | {"messages": messages, "tools": tools, "chat_template_kwargs": arguments}
    logged["default_system"] = len(messages) > len(turns)
    beyond = "a last message that is the assistant's" if turns[-1]["role"] == "assistant" else ""
    return Job(True, options, logged, chat.prompt(messages, tools, arguments)), beyond


def _text_job(asked: dict[str, Any], chat: Chat) -> tuple[Job, str]:
    options, tokenizer = validated(_TextOptions, asked), chat.tokenizer
    is_list = isinstance(options.prompt, list) and not all(isinstance(each, int) for each in options.prompt)
    prompts: Any = options.prompt if is_list else [options.prompt]
    ids = prompts[0]
    if isinstance(ids, str):
        ids = tokenizer.encode([as_text(ids, "the prompt")])[0]
        ids = ids if ids[: len(tokenizer.start_ids)] == tokenizer.start_ids else tokenizer.start_ids + ids
    if not (ids and all(map(tokenizer.has_token, ids))):
        raise ApiError(400, "The prompt is empty, or holds a token id that this model does not have.", param="prompt")
    return Job(False, options, asked, Prompt("", ids)), "more than one prompt" if len(prompts) > 1 else ""
