"""The routes of the engine's own server that are passed on, and how a request for one passes our guards.

Any other, such as llama-server's /slots, could tell one client about another's request.
"""

import json
from typing import Any

from tunelathe.data.values import plain_json
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.conversation import SystemMark
from tunelathe.inference.prompts import check_fits, refuse_huge
from tunelathe.serve.bodies import ABOUT_THE_CACHE, MOST_PROMPTS, Json, read_object
from tunelathe.serve.errors import ApiError
from tunelathe.serve.forwarding import (
    NOT_IN_PROMPTS,
    Forwarded,
    force_call,
    joined_parts,
    limit_reply,
    refuse_control_tokens,
)

_RAW = ("/completion", "/completions")
"""Their callers write the whole prompt, with its control tokens, as for /v1/completions."""
_RESPONSES = ("/v1/responses", "/responses")
_MESSAGES = "/v1/messages"
_RENDERING = ("/apply-template", "/v1/messages/count_tokens")

GENERATING = (*_RAW, *_RESPONSES, _MESSAGES, "/infill")
PLAIN = {
    **dict.fromkeys(("/tokenize", "/detokenize", *_RENDERING), "POST"),
    **dict.fromkeys(("/", "/index.html", "/bundle.js", "/bundle.css", "/props", "/models", "/version"), "GET"),
}
"""By path, the method of each route that generates nothing."""


def check_plain(path: str, body: bytes, chat: LocalChatModel) -> None:
    if path in _RENDERING:
        refuse_control_tokens(read_object(body), chat)


def read_engine_request(path: str, given: Json, chat: LocalChatModel) -> Forwarded:
    """Give a request for a route that generates the version's defaults, its cap and its place in the context."""
    body: Json = plain_json({key: value for key, value in given.items() if key not in ABOUT_THE_CACHE})
    if path in _RAW:
        return Forwarded(path, body, limit_reply(body, "n_predict", _raw_lengths(body.get("prompt"), chat), chat))
    refuse_control_tokens(body, chat)
    if path == "/infill":
        return Forwarded(path, body, limit_reply(body, "n_predict", [_rendered_length(body, chat)], chat))
    if path == _MESSAGES:
        mark = _settle_system(body, "system", "messages", chat)
    else:
        mark = _settle_system(body, "instructions", "input", chat)
    _fill_defaults(body, path, chat)
    must_call = force_call(body, chat)
    limit_key = "max_tokens" if path == _MESSAGES else "max_output_tokens"
    tokens = limit_reply(body, limit_key, [_rendered_length(body, chat)], chat)
    return Forwarded(path, body, tokens, must_call, mark)


def _settle_system(body: Json, system_key: str, turns_key: str, chat: LocalChatModel) -> SystemMark | None:
    """Give the request the version's system prompt, unless it has one that stays."""
    turns = body.get(turns_key)
    system_turns = [turn for turn in turns if _is_system(turn)] if isinstance(turns, list) else []
    given = [joined_parts(turn.get("content")) for turn in system_turns]
    given += [joined_parts(body[system_key])] if system_key in body else []
    gives_way, mark = chat.system_prompts.settle(given) if chat.system_prompts else (False, None)
    if gives_way:
        body.pop(system_key, None)
        if isinstance(turns, list):
            body[turns_key] = [turn for turn in turns if not _is_system(turn)]
        if chat.defaults.system is not None:
            body[system_key] = chat.defaults.system
    return mark


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") in ("system", "developer")


def _fill_defaults(body: Json, path: str, chat: LocalChatModel) -> None:
    """Fill in greedy decoding, the template's arguments and the tools, in the route's own spelling."""
    body.setdefault("temperature", 1 if "top_p" in body or "top_k" in body else 0)
    given = body.get("chat_template_kwargs", {})
    if chat.defaults.chat_template_kwargs and isinstance(given, dict):
        body["chat_template_kwargs"] = chat.defaults.chat_template_kwargs | given
    functions = [tool["function"] for tool in chat.defaults.tools or ()]
    if functions and path == _MESSAGES:
        body.setdefault("tools", [each | {"input_schema": each.get("parameters", {})} for each in functions])
    elif functions:
        body.setdefault("tools", [{"type": "function"} | each for each in functions])


def _rendered_length(body: Json, chat: LocalChatModel) -> int:
    """About the tokens of the prompt that the server will render. The JSON's own marks stand for the template's."""
    text = json.dumps({key: value for key, value in body.items() if key not in NOT_IN_PROMPTS}, ensure_ascii=False)
    context_length = chat.session.context_length
    refuse_huge(text, chat.tokenizer, context_length)
    tokens = len(chat.tokenizer.encode([text])[0])
    check_fits(tokens, context_length)
    return tokens


def _raw_lengths(prompt: Any, chat: LocalChatModel) -> list[int]:
    """The tokens in each of a request's prompts. A list that holds a token id is one prompt, as the server reads it."""
    is_several = isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt)
    prompts = prompt if is_several else [prompt]
    if len(prompts) > MOST_PROMPTS:
        raise ApiError(400, f"The request has over {MOST_PROMPTS} prompts. Send fewer at once.", param="prompt")
    context_length = chat.session.context_length
    lengths = []
    for each in prompts:
        pieces = each if isinstance(each, list) else [each]
        if not all(isinstance(piece, int | str) for piece in pieces):
            raise ApiError(400, "A prompt must be text, token ids, or a list of both.", param="prompt")
        texts = [piece for piece in pieces if isinstance(piece, str)]
        refuse_huge("".join(texts), chat.tokenizer, context_length)
        tokens = len(pieces) - len(texts) + sum(map(len, chat.tokenizer.encode(texts)))
        check_fits(tokens, context_length)
        lengths.append(tokens)
    return lengths
