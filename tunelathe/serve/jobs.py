"""Reads a request for a completion into a job. Each option is honoured, or refused before anything is generated."""

from dataclasses import dataclass, replace
from typing import Any

from tunelathe.backends.protocol import ScreensOptions
from tunelathe.data.constraint import Constraint
from tunelathe.data.values import as_text
from tunelathe.errors import InputError
from tunelathe.inference.calls import schemas_of, with_tools_as_text
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.conversation import SystemMark
from tunelathe.inference.grammars import checked_schema
from tunelathe.inference.prompts import Prompt, check_fits, refuse_huge
from tunelathe.inference.sampling import Sampling
from tunelathe.serve.bodies import Json, validated
from tunelathe.serve.errors import ApiError
from tunelathe.serve.options import MOST_REPLIES, ChatOptions, Options, TextOptions, what_is_asked
from tunelathe.work.defaults import USUAL_REPLY_TOKENS, Turns

_MOST_FORCED_TOOLS = 128
_AGAINST_CONSTRAINTS = ("ignore_eos", "logit_bias", "min_tokens")
"""An engine's own options that can rule out every token that a constraint allows."""


@dataclass(frozen=True)
class Job:
    """A request for a completion that has been read and found to fit."""

    options: Options
    logged: Json
    """The request as the log keeps it."""
    prompts: list[Prompt]
    limit: int | None
    """The most tokens in each reply. None leaves it to the version's cap."""
    constraint: Constraint | None = None
    schema: Json | None = None
    """That of the caller's `response_format`."""
    forced_tools: tuple[str, ...] = ()
    """The tools of which one must be called."""
    begun: str = ""
    """The start of the answer, which the caller wrote."""
    system_mark: SystemMark | None = None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.options, ChatOptions)

    @property
    def most_calls(self) -> int | None:
        return 1 if isinstance(self.options, ChatOptions) and not self.options.parallel_tool_calls else None

    @property
    def marks(self) -> Json:
        """What a reply says of a system prompt that was not the version's own, and of a text that was cut."""
        marks: Json = {"system_prompt": self.system_mark} if self.system_mark else {}
        return marks | ({"truncated": True} if self.prompts[0].is_truncated else {})

    def sampling(self, choice: int = 0) -> Sampling:
        """How one of a prompt's replies is picked. Each has its own seed, or they would all be alike."""
        sampling = self.options.sampling
        seed = None if sampling.seed is None else sampling.seed + choice
        return replace(sampling, seed=seed, constraint=self.constraint)


def chat_job(body: Json, chat: LocalChatModel) -> Job:
    asked = what_is_asked(body)
    options = validated(ChatOptions, asked)
    offered = [] if options.tool_choice == "none" else options.tools
    conversation = chat.read(options.messages, offered, options.template_arguments(chat.tokenizer.template.source))
    messages, begun = _without_begun_answer(conversation.messages)
    tools = conversation.tools
    schema = _schema_of(options.response_format)
    forced = _forced_tools(options.tool_choice, tools)
    if chat.session.reply_tokens:
        _refuse_for_classifier(options, schema, forced, begun)
    if begun and (forced or schema is not None):
        raise _unsupported("messages", "A begun answer cannot go with `response_format` or a forced `tool_choice`.")

    constraint = None
    if forced and tools and not chat.parser.reads_calls:
        named = [tool for tool in tools if tool["function"]["name"] in forced]
        prompt = replace(chat.prompt(with_tools_as_text(messages, named), [], conversation.options), tools=tools)
    else:
        prompt = chat.prompt(messages, tools, conversation.options)
    if forced:
        schema = None  # it is for an answer's text
    elif schema is not None:
        constraint = _checked(schema, "response_format")
        prompt = chat.begun(prompt, "")
    elif begun:
        prompt = chat.begun(prompt, begun)
    elif options.response_format is None:
        constraint = chat.constraint

    logged = asked | {"messages": messages, "tools": tools, "chat_template_kwargs": conversation.options}
    logged["default_system"] = messages[0] == {"role": "system", "content": chat.defaults.system}
    limit = _limit(options, chat, has_callers_shape=bool(forced) or schema is not None)
    return _screened(
        Job(options, logged, [prompt], limit, constraint, schema, forced, begun, conversation.system_mark), chat
    )


def text_job(body: Json, chat: LocalChatModel) -> Job:
    if chat.session.reply_tokens:
        raise ApiError(400, "A classifier continues no text, so it has no /v1/completions. Use /v1/chat/completions.")
    asked = what_is_asked(body)
    options = validated(TextOptions, asked)
    if len(options.prompts) * options.n > MOST_REPLIES:
        raise ApiError(400, f"The request asks for over {MOST_REPLIES} replies. Send fewer at once.", param="prompt")
    prompts = [Prompt("", _ids_of(prompt, chat)) for prompt in options.prompts]
    schema = _schema_of(options.response_format)
    constraint = None if schema is None else _checked(schema, "response_format")
    limit = _limit(options, chat, has_callers_shape=schema is not None)
    return _screened(Job(options, asked, prompts, limit, constraint, schema), chat)


def _unsupported(name: str, message: str) -> ApiError:
    return ApiError(400, message, param=name[:80], code="unsupported_parameter")


def _screened(job: Job, chat: LocalChatModel) -> Job:
    """The job, unless it has an option that this engine cannot honour."""
    session = chat.session
    sampling = job.sampling()
    refusals = dict.fromkeys(set(sampling.extra) - session.sampling_options, "")
    if job.options.likeliest is not None and not session.has_probabilities:
        refusals["logprobs"] = "It tells no probabilities. "
    if isinstance(session, ScreensOptions):
        refusals |= {name: f"{why} " for name, why in session.refusals(sampling).items()}
    if refusals:
        name = min(refusals)
        raise _unsupported(name, f"This engine cannot honour `{name:.80}`. {refusals[name]}Leave it out.")
    for name in _AGAINST_CONSTRAINTS:
        if name in sampling.extra and (job.constraint or job.forced_tools):
            message = f"`{name}` cannot apply to a reply that is held to labels, a schema or a call."
            raise _unsupported(name, f'{message} Leave it out, or send `response_format` as {{"type": "text"}}.')
    return job


def _refuse_for_classifier(options: ChatOptions, schema: Json | None, forced: tuple[str, ...], begun: str) -> None:
    asks = {
        "response_format": ("`response_format`", schema is not None),
        "tool_choice": ("a forced `tool_choice`", bool(forced)),
        "logprobs": ("`logprobs`", options.likeliest is not None),
        "n": ("`n`", options.n > 1),
        "messages": ("a last message that is the assistant's", bool(begun)),
    }
    for name, (words, is_asked) in asks.items():
        if is_asked:
            raise _unsupported(name, f"A classifier gives one label, so {words} cannot apply. Leave it out.")


def _limit(options: Options, chat: LocalChatModel, *, has_callers_shape: bool) -> int | None:
    """The version's cap comes from its own answers, which may be far shorter than what a caller's schema needs."""
    return options.limit or (max(chat.defaults.reply_cap, USUAL_REPLY_TOKENS) if has_callers_shape else None)


def _without_begun_answer(messages: Turns) -> tuple[Turns, str]:
    *earlier, last = messages
    if last["role"] != "assistant":
        return messages, ""
    if last.get("tool_calls"):
        raise ApiError(400, "The last message makes tool calls. Add their results after it.", param="messages")
    if all(turn["role"] == "system" for turn in earlier):
        raise ApiError(400, "The request has only an answer. Add the user's message before it.", param="messages")
    return earlier, last["content"]


def _schema_of(response_format: Json | None) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object" | "json", "schema": dict(schema)}:  # llama-server's and trtllm-serve's spellings
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    message = "`response_format` must have the type text, json_object, or json_schema with a `json_schema.schema`."
    raise _unsupported("response_format", message)


def _checked(schema: Json, name: str, lead: str = "") -> Constraint:
    try:
        return checked_schema(schema)
    except InputError as error:
        raise ApiError(400, f"{lead}{error}", param=name, code="invalid_schema") from None


def _forced_tools(choice: str | Json, tools: Turns | None) -> tuple[str, ...]:
    if choice in ("auto", "none"):
        return ()
    schemas = schemas_of(tools)
    match choice:
        case "required":
            names = tuple(schemas)
        case {"type": "function", "function": {"name": str(name)}}:
            names = (name,) if name in schemas else ()
        case _:
            raise _unsupported("tool_choice", "`tool_choice` must be auto, none, required or a function.")
    if not names:
        raise ApiError(400, "`tool_choice` forces a call of a tool that is not among `tools`.", param="tool_choice")
    if len(names) > _MOST_FORCED_TOOLS:
        raise ApiError(400, f"`tool_choice` can choose among at most {_MOST_FORCED_TOOLS} tools.", param="tools")
    for name in names:
        _checked(schemas[name], "tools", f"The tool {name!r:.80} cannot be forced. ")
    return names


def _ids_of(prompt: Any, chat: LocalChatModel) -> list[int]:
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
