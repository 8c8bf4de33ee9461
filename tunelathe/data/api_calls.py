"""Reads a cell that holds a whole request to a chat API, or its response, as logs, traces and batches keep them."""

import contextlib
import re
from typing import Any

from tunelathe.data.example import PassedOverError, RowError
from tunelathe.data.values import structure

_MARK = re.compile(r"""["'](role|choices|error|model|status_code)["']\s*:""")
_PYTHON_TURN = re.compile(r"'role': '(user|assistant)'")
_ROLES = ("system", "developer", "user", "human", "assistant", "model", "tool")
_ASSISTANT = ("assistant", "model")
_SAID = ("content", "parts", "tool_calls", "function_call")
_CONTEXT = {
    "system": ("system", "instructions", "systemInstruction", "system_instruction"),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
}
_SETTING = re.compile(
    "model|messages|contents|input|prompt|temperature|top_.|max_.*tokens|n|seed|stop.*|stream.*|store|user|metadata"
    "|.*_penalty|.*logprobs|response_format|reasoning.*|tool_choice|parallel_tool_calls|generation_?[cC]onfig"
)
_ENVELOPE = ("id", "type", "model", "usage", "status", "stop_reason", "stop_sequence", "finish_reason")
_ENDINGS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")
_NOT_WHOLE = ("length", "max_tokens", "content_filter", "safety", "error", "failed", "incomplete", "cancelled")


def read_request(value: Any) -> dict[str, Any] | None:
    """A request's cells by their roles: `messages`, and any `system`, `tools` and `options`. None for anything else."""
    request = _object(value)
    if request is None:
        return None
    is_text = isinstance(value, str)
    if is_text and request.get("role") == "user" and "content" in request:
        return {"messages": [request]}
    cells = {role: request[key] for role, keys in _CONTEXT.items() for key in keys if request.get(key)}
    if "messages" in request and not is_text:
        return cells | {"messages": request["messages"]}
    # A prompt may itself be JSON, such as a conversation to classify, and then has other keys or ends in an answer.
    context_keys = {key for keys in _CONTEXT.values() for key in keys}
    has_only_settings = all(key in context_keys or _SETTING.fullmatch(str(key)) for key in request)
    said = next((request[key] for key in ("messages", "contents", "input", "prompt") if key in request), None)
    if isinstance(said, str) and "model" in request and has_only_settings:
        return cells | {"messages": [{"role": "user", "content": said}]}
    roles = [turn.get("role") if isinstance(turn, dict) else None for turn in said] if isinstance(said, list) else []
    is_asking = roles and roles[0] in _ROLES and roles[-1] not in _ASSISTANT
    return cells | {"messages": said} if is_asking and (has_only_settings or "model" in request) else None


def read_response(value: Any) -> dict[str, Any] | None:
    """The assistant's turn in a response, or None for anything else. One that was cut off is passed over."""
    response = {"choices": value} if isinstance(value, list) else _object(value)
    if response is None:
        return None
    choice = _first(response.get("choices")) or _first(response.get("candidates")) or response
    turn = _turn(response, choice)
    if turn is None:
        return None
    if any(str(choice.get(key)).lower() in _NOT_WHOLE for key in _ENDINGS):
        raise PassedOverError("its response is not whole")
    return {key: item for key, item in turn.items() if key not in _ENVELOPE}


def is_request(value: Any) -> bool:
    try:
        return read_request(value) is not None
    except RowError:
        return False


def is_response(value: Any) -> bool:
    try:
        return read_response(value) is not None or is_failure(value)
    except RowError as error:
        return isinstance(error, PassedOverError)


def is_failure(value: Any) -> bool:
    """Whether what stands for a request's response holds no reply."""
    if value is None or value == "":
        return True
    response = _object(value) or {}
    has_error = isinstance(response.get("error"), dict) or response.keys() == {"error"}
    return has_error or _has_failed(response) or ("object" in response and "usage" in response)


def _object(value: Any) -> dict[str, Any] | None:
    """The object that a cell holds, maybe as JSON text, and without HTTP's wrapping."""
    if type(value) is str and value.startswith("{") and _MARK.search(value):
        try:
            value = structure(value, "")
        except RowError:
            if value.startswith("{'") and _PYTHON_TURN.search(value):
                raise RowError("it holds turns as text that is not JSON; store them as JSON") from None
    if not isinstance(value, dict):
        return None
    if "body" in value and value.keys() & {"status_code", "status", "url", "method", "headers"}:
        with contextlib.suppress(RowError):
            body = structure(value["body"], "")
            if isinstance(body, dict) and not _has_failed(value):
                return body
    return value


def _has_failed(response: dict[str, Any]) -> bool:
    status = response.get("status_code") or ("body" in response and response.get("status"))
    return re.fullmatch(r"[45]\d\d", str(status)) is not None


def _first(items: Any) -> dict[str, Any] | None:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else None


def _turn(response: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any] | None:
    """The turn, where OpenAI, Ollama, Gemini, Bedrock or Anthropic put it."""
    output = response.get("output")
    if response.get("object") == "text_completion" and "text" in choice:
        return {"role": "assistant", "content": choice["text"]}
    if response.get("object") == "response" and isinstance(output, list):
        return _joined_output(output)
    wrapped = output.get("message") if isinstance(output, dict) else None
    for turn in (choice.get("message"), choice.get("content"), wrapped, response):
        if isinstance(turn, dict) and turn.get("role") in _ASSISTANT and not turn.keys().isdisjoint(_SAID):
            return turn
    return None


def _joined_output(output: list[Any]) -> dict[str, Any]:
    """The items of OpenAI's Responses API as one turn. Its reasoning comes only as a summary, which is left out."""
    items = [item for item in output if isinstance(item, dict)]
    parts = [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]
    calls = [
        {key: item.get(key) for key in ("call_id", "name", "arguments")}
        for item in items
        if item.get("type") == "function_call"
    ]
    return {"role": "assistant", "content": parts, "tool_calls": calls}
