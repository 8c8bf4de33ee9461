"""Turns, tool calls and tool lists in anyone's spelling become OpenAI's."""

import re
from typing import Any

from tunelathe.data.example import Message, RowError
from tunelathe.data.values import as_text, dump_json, plain_json, refuse_repeated, structure
from tunelathe.recipe.data import Tags

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    alias: role
    for role, aliases in {
        "system": ("system", "developer"),
        "user": ("user", "human", "prompter"),
        "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
        "tool": ("tool", "observation", "function", "function_response", "ipython"),
        "function_call": ("function_call", "tool_call"),
    }.items()
    for alias in aliases
}
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "train", "training")  # OpenAI's, ms-swift's and Axolotl's
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PART = re.compile("image|audio|video|file|document|tool_")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.S)
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")


class TurnReader:
    def __init__(self, tags: Tags) -> None:
        self._role_keys = (tags.role,) if tags.role else ("role", "from")
        self._content_keys = (tags.content,) if tags.content else ("content", "value", "text")
        self._roles = _ROLES | {name.lower(): role for role, name in tags if name and role not in ("role", "content")}
        keys, roles, contents = (
            "|".join(map(re.escape, n)) for n in (self._role_keys, self._roles, self._content_keys)
        )
        self._written_content = re.compile(rf"""["']({contents})["']\s*:""", re.I)
        self._written_role = re.compile(rf"""["'](?:{keys})["']\s*:\s*["']({roles})["']""", re.I)

    def are_turns(self, value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else value
        if not isinstance(first, dict):
            return False
        if self._role_keys[0] in first and self._content_keys[0] in first:
            return True
        given = {str(key).strip().lower(): item for key, item in first.items()}
        roles = [str(given[key.lower()]).strip().lower() for key in self._role_keys if key.lower() in given]
        # An answer may itself be an object with such a key, as in {"from": "Oslo", "to": "Rome"}.
        return bool(roles) and (roles[0] in self._roles or any(key.lower() in given for key in self._content_keys))

    def are_written_turns(self, text: str, role: str | None, column: str) -> bool:
        """Whether text, such as a table's cell, holds turns that could stand where `role` speaks."""
        if not (_LIST_OF_OBJECTS.match(text) and text.rstrip().endswith("]") and self._written_content.search(text)):
            return False
        roles = [self._roles.get(name.lower()) for name in self._written_role.findall(text)]
        if not roles or (role == "assistant" and roles[0] != role) or (role == "user" and roles[-1] == "assistant"):
            return False  # text about a conversation
        try:
            return self.are_turns(structure(text, column))
        except RowError:
            raise RowError(f"'{column}' holds turns as text that is not JSON; store them as a list") from None

    def read(self, value: Any, column: str) -> list[Message]:
        turns = structure(value, f"'{column}'") if value else None
        turns = [turns] if isinstance(turns, dict) else turns
        if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
            raise RowError(f"'{column}' is not a list of turns")
        messages: list[Message] = []
        for turn in turns:
            message = self._message(turn)
            is_bare_call = "tool_calls" in message and not message["content"] and "weight" not in message
            if is_bare_call and messages and messages[-1]["role"] == "assistant" and "weight" not in messages[-1]:
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # one reply, written as two
            else:
                messages.append(message)
        return messages

    def _message(self, turn: dict[str, Any]) -> Message:
        refuse_repeated(turn)
        if len(turn) == 2 and type(text := turn.get("content")) is str and turn.get("role") in ("user", "assistant"):
            return {"role": self._roles[turn["role"]], "content": as_text(text, "a turn")}
        given = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
        name = next((given[key.lower()] for key in self._role_keys if key.lower() in given), None)
        if name is None:
            raise RowError(f"a turn has no '{self._role_keys[0]}'; name its keys with `tags`")
        if (role := self._roles.get(str(name).strip().lower())) is None:
            raise RowError(f"unknown role {str(name)[:40]!r}; correct it, or name it with `tags`")
        content = next((given[key.lower()] for key in self._content_keys if key.lower() in given), None)
        calls = given.get("tool_calls") or given.get("function_call")
        if role == "function_call":
            role, content, calls = "assistant", None, content
            if isinstance(calls, str) and (thought := _THOUGHT.match(calls)):
                content, calls = thought[0], calls[thought.end() :]
        if media := next((key for key in ("audio", "image", "images") if given.get(key)), None):
            raise RowError(f"a turn holds {media}, and only text can be trained on")
        message: Message = {"role": role, "content": content_text(content, "a turn")}
        if calls:
            if role != "assistant":
                raise RowError(f"a {role} turn has tool calls")
            calls = structure(calls, "a tool call")
            message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        message |= {
            key: as_text(given[key], key) for key in ("name", "tool_call_id", *REASONING_KEYS) if given.get(key)
        }
        if role == "assistant" and not all(_is_trained(given[key]) for key in _WEIGHT_KEYS if key in given):
            message["weight"] = 0
        return message


def content_text(content: Any, what: str) -> str:
    """Text parts are joined, and an object is the JSON that it was written as."""
    if isinstance(content, dict):
        return dump_json(content)
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        return as_text(content, what)
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            if not _MEDIA_PART.search(str(part["type"])):
                raise RowError(f"{what} is a list with an item of type '{part['type']}'; write it as a string")
            raise RowError(f"{what} holds a part of type '{part['type']}', and only text can be trained on")
    return "".join(as_text(part.get("text"), what) for part in content)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = plain_json(structure(value, "the list of tools")) if value else None
    if not tools:
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RowError("the tools are not a list of objects")
    for index, tool in enumerate(tools):
        if "function" not in tool:
            tools[index] = tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if not (isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str)):
            raise RowError("a tool has no name")
    return tools


def read_transcript(text: str) -> list[Message] | None:
    """Anthropic's layout of a whole conversation as one string."""
    before, *parts = _TRANSCRIPT.split(text)
    if before or not parts:
        return None
    return [{"role": _ROLES[name.lower()], "content": said} for name, said in zip(parts[::2], parts[1::2], strict=True)]


def check_turns(messages: list[Message]) -> None:
    previous, asked, trained = None, False, False
    for message in messages:
        role = message["role"]
        if role == "assistant":
            if not asked:
                raise RowError("the assistant speaks before the user")
            if "weight" not in message:
                trained = True
                if not (message["content"].strip() or "tool_calls" in message):
                    raise RowError("an answer is empty")
        elif role == "user":
            asked = True
            if not message["content"].strip():
                raise RowError("a prompt is empty")
        elif role == "tool" and previous not in ("assistant", "tool"):
            raise RowError("a tool's result follows no assistant turn")
        previous = role
    if not trained:
        raise RowError("no assistant turn to learn from")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise RowError("a tool call has no name")
    written = function.get("arguments", function.get("parameters"))
    arguments = plain_json(structure(written or {}, "the text of a tool call's arguments"))
    if not isinstance(arguments, dict):
        raise RowError("a tool call's arguments are not a JSON object")
    identifier = {"id": as_text(call["id"], "a tool call's id")} if call.get("id") else {}
    name = as_text(function["name"], "a tool call's name")
    return identifier | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_trained(weight: Any) -> bool:
    spelt = str(weight).lower()
    if spelt not in ("0", "1", "0.0", "1.0", "true", "false"):
        raise RowError(f"a turn's weight is {spelt:.20}, and must be 0 or 1")
    return spelt in ("1", "1.0", "true")
