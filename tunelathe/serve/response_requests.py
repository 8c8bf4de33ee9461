"""Reads a request for /v1/responses, by respelling it as a chat completion's."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from tunelathe.inference.chat import LocalChatModel
from tunelathe.serve.bodies import Json, validated
from tunelathe.serve.errors import ApiError
from tunelathe.serve.jobs import Job, chat_job

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NO_BEARING = ("include", "max_tool_calls")
"""They are about built-in tools and stored reasoning, which chat does not have."""
_CHAT_ONLY = ("messages", "n", "response_format")


class _Request(BaseModel, strict=True, extra="allow"):
    """The options that chat spells otherwise. The others are passed to it as they are."""

    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: Json = {}
    reasoning: Json = {}
    max_output_tokens: int | None = Field(None, ge=1)
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


def response_job(body: Json, chat: LocalChatModel) -> Job:
    return chat_job(as_chat(body), chat)


def as_chat(body: Json) -> Json:
    for name in _STATEFUL:
        if name in body:
            raise _refusal(name, f"This server keeps no conversations, so it has no `{name}`. Send all of `input`.")
    for name in _CHAT_ONLY:
        if name in body:
            raise _refusal(name, f"`{name}` is an option of /v1/chat/completions. Leave it out, or ask there.")
    request = validated(_Request, body)
    respelt = {
        "messages": _messages(request),
        "tools": request.tools and list(map(_tool, request.tools)),
        "tool_choice": _tool(request.tool_choice) if isinstance(request.tool_choice, dict) else request.tool_choice,
        "response_format": _response_format(request.text.get("format")),
        "verbosity": request.text.get("verbosity"),
        "reasoning_effort": request.reasoning.get("effort"),
        "max_completion_tokens": request.max_output_tokens,
    }
    given = {name: value for name, value in respelt.items() if value is not None}
    return {name: value for name, value in (request.model_extra or {}).items() if name not in _NO_BEARING} | given


def _refusal(name: str, message: str) -> ApiError:
    return ApiError(400, message, param=name, code="unsupported_parameter")


def _messages(request: _Request) -> list[Json]:
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    reasoning = ""
    for item in items:
        if item.get("type") == "reasoning":
            reasoning = _text_of(item.get("content") or [])
            continue
        message = _message(item)
        if reasoning and message["role"] == "assistant":
            message["reasoning_content"] = reasoning
        reasoning = ""
        if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":  # one reply, as two items
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _message(item: Json) -> Json:
    """One item as a turn."""
    match item.get("type", "message"):
        case "message":
            return {"role": item.get("role"), "content": _text_of(item.get("content"))}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _text_of(item.get("output"))}
        case "item_reference":
            message = (
                "This server keeps no replies, so it cannot look up an `item_reference`. Send the item itself. "
                "Vercel's AI SDK does that with `providerOptions.openai.store: false`."
            )
            raise _refusal("input", message)
        case other:
            raise _refusal("input", f"An item of the type {other!r:.80} cannot be read. Send messages and calls.")


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise _refusal("input", "An item's content must be text. This model reads no image, audio or file.")
    return "".join(part["text"] for part in parts)


def _tool(tool: Json) -> Json:
    """A tool, or the choice of one, as chat nests it."""
    if tool.get("type") != "function":
        raise _refusal("tools", f"A tool of the type {tool.get('type')!r:.80} cannot be used. Offer only functions.")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _response_format(text_format: Any) -> Any:
    if isinstance(text_format, dict) and text_format.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {key: text_format[key] for key in text_format if key != "type"}}
    return text_format
