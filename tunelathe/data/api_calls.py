"""Reads a cell that holds a whole request to a chat API, or its response, as logs, traces and batches keep them."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from tunelathe.data.column_names import nested_cells
from tunelathe.data.columns import parse_label
from tunelathe.data.example import PassedOverError, RowError
from tunelathe.data.parts import plain_key
from tunelathe.data.turns import usual_turn
from tunelathe.data.values import structure_or_text

_MARK = re.compile(r"""["'](role|content|parts|choices|\w+Reason|error|model|status_code|kwargs)["']\s*:""")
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
    "|include|truncation|service_tier|prompt_cache_.*|safety_?.*|logit_bias|verbosity|thinking|tool_?[cC]onfig|labels"
)
_ENVELOPE = ("id", "type", "model", "usage", "status", "stop_sequence", "response_metadata")
# Only the first that a response has counts: beside a `finish_reason`, vLLM's `stop_reason` is the text that matched.
_ENDINGS = ("finishreason", "stopreason", "donereason")
_MAY_HOLD_ENDING = re.compile("reason$|^done$|meta", re.I)
_WHOLE = re.compile(
    r"(.*\.)?(stop|stop_sequence|end|end_turn|eos|eos_token|tool_calls?|tool_use|function_call|completed?|finished"
    r"|success|succeeded|ok|2\d\d)"
)


def read_request(value: Any) -> dict[str, Any] | None:
    """A request's cells by their roles: `messages`, and any `system`, `tools` and `options`. None for anything else."""
    request = _object(value)
    if request is None:
        return None
    if request.keys() == {"args", "kwargs"}:
        return _traced_request(request["args"], request["kwargs"])
    is_text = isinstance(value, str)
    if is_text and _role(request) == "user" and "content" in usual_turn(request):
        return {"messages": [request]}
    cells = {role: request[key] for role, keys in _CONTEXT.items() for key in keys if request.get(key)}
    if "messages" in request and not is_text:
        return cells | {"messages": request["messages"]}
    # A prompt may itself be JSON, such as a conversation to classify, and then has other keys or ends in an answer.
    has_only_settings = all(map(_is_setting, request, request.values()))
    said = next((request[key] for key in ("messages", "contents", "input", "prompt") if key in request), None)
    if isinstance(said, str) and "model" in request and has_only_settings:
        return cells | {"messages": [{"role": "user", "content": said}]}
    roles = list(map(_role, said)) if isinstance(said, list) else []
    is_asking = roles and roles[0] in _ROLES and roles[-1] not in _ASSISTANT
    return cells | {"messages": said} if is_asking and (has_only_settings or "model" in request) else None


def read_response(value: Any) -> dict[str, Any] | None:
    """The assistant's turn in a response, or None for anything else. One that is not whole is passed over."""
    response = {"choices": value} if isinstance(value, list) else _object(value)
    if response is None:
        return None
    choice = _first(response.get("choices")) or _first(response.get("candidates")) or response
    turn = _turn(response, choice)
    if turn or choice is not response:  # a choice that was blocked has no turn
        check_row_ending(choice, choice)
    if turn is None:
        return None
    check_row_ending(turn, turn)
    _check_ending("status", choice.get("status"))
    return {key: item for key, item in turn.items() if key not in _ENVELOPE and plain_key(key) not in _ENDINGS}


def check_row_ending(row: dict[str, Any], names: Iterable[str]) -> None:
    """Pass over a row if these columns, or the metadata among them, say that its response is not whole."""
    holders = filter(_MAY_HOLD_ENDING.search, names)
    said = {plain_key(key): (path, value) for path, key, value in nested_cells(row, holders) if value not in (None, "")}
    ending = next((said[key] for key in _ENDINGS if key in said), None)
    is_ollamas = "model" in row or isinstance(row.get("message"), dict)
    if ending:
        _check_ending(*ending)
    elif is_ollamas and "done" in said and parse_label(said["done"][1]) is False:  # a piece of a stream
        _check_ending(*said["done"])


def is_request(value: Any) -> bool:
    with contextlib.suppress(RowError):
        return read_request(value) is not None
    return False


def is_response(value: Any) -> bool:
    try:
        return read_response(value) is not None or is_failure(value)
    except RowError as error:
        return isinstance(error, PassedOverError)


def holds_conversation(value: Any) -> bool:
    return _role(_first((_object(value) or {}).get("messages"))) in _ROLES


def is_failure(value: Any) -> bool:
    """Whether what stands for a request's response holds no reply."""
    if value is None or value == "":
        return True
    response = _object(value) or {}
    has_error = isinstance(response.get("error"), dict) or response.keys() == {"error"}
    is_empty = "promptFeedback" in response or {"object", "usage"} <= response.keys()
    return has_error or is_empty or _has_failed(response)


def _check_ending(name: str, ending: Any) -> None:
    if ending is not None and not _WHOLE.fullmatch(str(ending).strip().lower()):
        raise PassedOverError(f"its response is not whole ('{name}' is {ending!s:.40})")


def _is_setting(key: str, value: Any) -> bool:
    is_format = key == "text" and isinstance(value, dict)
    return is_format or bool(_SETTING.fullmatch(str(key))) or any(key in keys for keys in _CONTEXT.values())


def _traced_request(args: Any, kwargs: Any) -> dict[str, Any]:
    """The request among the arguments of a traced function: its `messages`, or its only argument."""
    given = [*args, *kwargs.values()] if isinstance(args, list) and isinstance(kwargs, dict) else []
    only = given[0] if len(given) == 1 else None
    request = read_request(kwargs) or read_request(only)
    if request is None and (type(only) is str or _role(_first(only))):
        request = {"messages": [{"role": "user", "content": only}] if type(only) is str else only}
    if request is None:
        raise RowError("its prompt is a function's `args` and `kwargs`; name one of them by its path in `columns`")
    return request


def _role(turn: Any) -> Any:
    return usual_turn(turn).get("role") if isinstance(turn, dict) else None


def _object(value: Any) -> dict[str, Any] | None:
    """The object that a cell holds, maybe as JSON text, and without HTTP's wrapping."""
    if type(value) is str and value.startswith("{") and _MARK.search(value):
        if value.startswith("{'") and _PYTHON_TURN.search(value):
            raise RowError("it holds turns as text that is not JSON; store them as JSON")
        value = structure_or_text(value)
    if not isinstance(value, dict):
        return None
    if "body" in value and value.keys() & {"status_code", "status", "url", "method", "headers"}:
        body = structure_or_text(value["body"])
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
    if {"model", "response", "done"} <= response.keys():
        return {"role": "assistant", "content": response["response"], "thinking": response.get("thinking")}
    wrapped = output.get("message") if isinstance(output, dict) else None
    places = (choice.get("message"), choice.get("content"), wrapped, response)
    turns = (usual_turn(place) for place in places if isinstance(place, dict))
    return next((turn for turn in turns if turn.get("role") in _ASSISTANT and turn.keys() & _SAID), None)


def _joined_output(output: list[Any]) -> dict[str, Any]:
    """The items of OpenAI's Responses API as one turn. Its reasoning comes only as a summary, which is left out."""
    items = [item for item in output if isinstance(item, dict)]
    parts = [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]
    called = [item for item in items if item.get("type") == "function_call"]
    calls = [{key: item.get(key) for key in ("call_id", "name", "arguments")} for item in called]
    return {"role": "assistant", "content": parts, "tool_calls": calls}
