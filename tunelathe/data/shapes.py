"""Turns a row, whatever its columns are called, into chat messages."""

from typing import Any

from tunelathe.data.example import Message, RowError
from tunelathe.recipe.data import Source

_PAIRS = (("prompt", "response"), ("prompt", "completion"), ("question", "answer"))
_ROLES = ("system", "user", "assistant")


def to_messages(row: Any, source: Source) -> list[Message]:
    if not isinstance(row, dict):
        raise RowError("not a JSON object")
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    columns = {role: name.strip().lower() for role, name in source.columns.model_dump().items() if name}
    if missing := [name for name in columns.values() if name not in cells]:
        raise RowError(f"no column '{missing[0]}' among {', '.join(row)}")
    if cells.get("tools"):
        raise RowError("tools are not supported")
    if (name := columns.get("messages", "messages")) in cells and "prompt" not in columns:
        messages = _chat(cells[name])
    else:
        messages = _pair(cells, columns)
    system = cells.get(columns.get("system", "system")) or source.system
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, "system")})
    _check_turns(messages)
    return messages


def _pair(cells: dict[str, Any], columns: dict[str, str]) -> list[Message]:
    for usual_prompt, usual_response in _PAIRS:
        prompt, response = columns.get("prompt", usual_prompt), columns.get("response", usual_response)
        if prompt in cells and response in cells:
            return [
                {"role": "user", "content": _text(cells[prompt], prompt)},
                {"role": "assistant", "content": _text(cells[response], response)},
            ]
    raise RowError(f"the columns {', '.join(cells)} hold neither `messages` nor a prompt and a response; set `columns`")


def _chat(turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise RowError("`messages` is not a list of turns")
    for turn in turns:
        if turn.get("role") not in _ROLES:
            raise RowError(f"unknown role {turn.get('role')!r}")
        if extra := [key for key, value in turn.items() if key not in ("role", "content") and value is not None]:
            raise RowError(f"a turn has '{extra[0]}', which is not supported")
    return [{"role": turn["role"], "content": _text(turn.get("content"), "content")} for turn in turns]


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"'{column}' is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RowError(f"'{column}' holds half of a surrogate pair") from None
    return value


def _check_turns(messages: list[Message]) -> None:
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise RowError("no assistant turn to learn from")
    if "user" not in roles[: roles.index("assistant")]:
        raise RowError("the assistant speaks before the user")
    if any(message["role"] == "assistant" and not message["content"].strip() for message in messages):
        raise RowError("an answer is empty")
