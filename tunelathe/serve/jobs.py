"""Reads a request for a completion. Each option is honoured here, left to the engine's own route, or refused."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tunelathe.backends.protocol import ScreensOptions
from tunelathe.backends.server import ServerSession
from tunelathe.data.values import as_text
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.conversation import SystemMark
from tunelathe.inference.prompts import Prompt, check_fits, refuse_huge
from tunelathe.inference.sampling import Sampling
from tunelathe.serve.bodies import ABOUT_THE_CACHE, MOST_PROMPTS, Json, validated
from tunelathe.serve.errors import ApiError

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
    """A request for a completion that has been read and found to fit."""

    is_chat: bool
    options: _Options
    logged: Json
    """The request as the log keeps it."""
    prompt: Prompt
    prompt_lengths: list[int]
    """The tokens in each of its prompts, of which `prompt` is the first."""
    system_mark: SystemMark | None = None
    is_forwarded: bool = False
    """Whether only the engine's own route can honour it."""

    @property
    def stops(self) -> list[str]:
        return [self.options.stop] if isinstance(self.options.stop, str) else self.options.stop

    @property
    def limit(self) -> int | None:
        return self.options.max_completion_tokens or self.options.max_tokens

    @property
    def sampling(self) -> Sampling:
        options = self.options
        narrows = options.top_p < 1 or options.top_k > 1  # which means nothing without sampling
        temperature = float(narrows) if options.temperature is None else options.temperature
        seed = options.seed and options.seed % 2**31
        is_greedy = temperature < _COLDEST or not options.top_p
        return Sampling(0 if is_greedy else temperature, options.top_p, options.top_k, seed, options.model_extra or {})


def read_job(given: Json, chat: LocalChatModel, *, is_chat: bool) -> Job:
    ignored = (*_NOTES, *ABOUT_THE_CACHE)
    asked = {key: value for key, value in given.items() if not (key in ignored or _asks_nothing(key, value))}
    job, beyond = (_chat_job if is_chat else _text_job)(asked, chat)
    session = chat.session
    if isinstance(session, ScreensOptions):
        _refuse_any(session.refusals(job.sampling))
    extra = set(job.options.model_extra or ()) - session.sampling_options
    if not (extra or beyond):
        return job
    if isinstance(session, ServerSession):
        extra = set() if session.route_options is None else extra - session.route_options
        beyond = ""
    if extra or beyond:
        message = f"This engine cannot honour {f'`{min(extra):.80}`' if extra else beyond}. Leave it out."
        raise ApiError(400, message, param=min(extra)[:80] if extra else None, code="unsupported_parameter")
    return replace(job, is_forwarded=True)


def _refuse_any(refusals: dict[str, str]) -> None:
    if refusals:
        name = min(refusals)
        message = f"This engine cannot honour `{name}`. {refusals[name]} Leave it out."
        raise ApiError(400, message, param=name, code="unsupported_parameter")


def _asks_nothing(key: str, value: Any) -> bool:
    # 0 and False are equal in Python, but `logprobs: 0` asks for each token's own probability.
    return any(
        value == each and isinstance(value, bool) == isinstance(each, bool) for each in _ASKING_NOTHING.get(key, ())
    )


def _chat_job(asked: Json, chat: LocalChatModel) -> tuple[Job, str]:
    """The job, and words for anything in it that only an engine's own route can do."""
    if asked.get("tool_choice") == "none":
        asked = {key: value for key, value in asked.items() if key != "tool_choice"} | {"tools": []}
    options = validated(_ChatOptions, asked)
    conversation = chat.read(options.messages, options.tools, options.chat_template_kwargs)
    messages = conversation.messages
    logged = asked | {"messages": messages, "tools": conversation.tools, "chat_template_kwargs": conversation.options}
    logged["default_system"] = messages[0] == {"role": "system", "content": chat.defaults.system}
    prompt = chat.prompt(messages, conversation.tools, conversation.options)
    beyond = "a last message that is the assistant's" if messages[-1]["role"] == "assistant" else ""
    return Job(True, options, logged, prompt, [len(prompt.ids)], conversation.system_mark), beyond


def _text_job(asked: Json, chat: LocalChatModel) -> tuple[Job, str]:
    if chat.session.reply_tokens:
        raise ApiError(400, "A classifier continues no text, so it has no /v1/completions. Use /v1/chat/completions.")
    options = validated(_TextOptions, asked)
    is_list = isinstance(options.prompt, list) and not all(isinstance(each, int) for each in options.prompt)
    prompts: Any = options.prompt if is_list else [options.prompt]
    if len(prompts) > MOST_PROMPTS:
        raise ApiError(400, f"The request has over {MOST_PROMPTS} prompts. Send fewer at once.", param="prompt")
    first, *others = (_ids_of(prompt, chat) for prompt in prompts)
    job = Job(False, options, asked, Prompt("", first), [len(first), *map(len, others)])
    return job, "more than one prompt" if others else ""


def _ids_of(prompt: str | list[int], chat: LocalChatModel) -> list[int]:
    tokenizer = chat.tokenizer
    if isinstance(prompt, str):
        refuse_huge(as_text(prompt, "the prompt"), tokenizer, chat.session.context_length)
        (ids,) = tokenizer.encode([prompt])
        ids = ids if ids[: len(tokenizer.start_ids)] == tokenizer.start_ids else tokenizer.start_ids + ids
    else:
        ids = prompt
    check_fits(len(ids), chat.session.context_length)
    if not (ids and all(map(tokenizer.has_token, ids))):
        raise ApiError(400, "The prompt is empty, or holds a token id that this model does not have.", param="prompt")
    return ids
