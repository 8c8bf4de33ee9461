"""Turns, tool calls and tool lists in anyone's spelling become OpenAI's."""

import contextlib
import re
from typing import Any

from tunelathe.data.call_syntax import PYTHON_CALLS
from tunelathe.data.example import UNTRAINED, Message, RowError
from tunelathe.data.parts import Content, Fields, Note, plain_key, read_call, read_content, untrained_spans
from tunelathe.data.values import as_text, plain_json, refuse_repeated, structure
from tunelathe.models.template import REASONING_KEYS, TOOL_LIST_KEYS
from tunelathe.recipe.data import Tags

MOST_TURNS = 5000
WEIGHT_IN = "a weight in"
"""How the note begins for a turn that asks to be trained, and is not the assistant's."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "environment"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
_LANGCHAIN_KIND = re.compile(r"(human|ai|system|tool)(message(chunk)?)?", re.I)
_LANGCHAIN_NOTES = ("type", "id", "example", "status", "artifact", "additional_kwargs", "usage_metadata")
_WRITTEN_KIND = re.compile(r"""(?:type["']\s*:\s*["']|["'](?=\w+Message["']))(human|ai|system)""", re.I)
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.S)
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")


class TurnReader:
    def __init__(self, tags: Tags, note: Note) -> None:
        self._note = note
        self._usual = (lambda turn: turn) if tags.role else usual_turn
        self._role_keys = (tags.role,) if tags.role else ("role", "from")
        self._content_keys = (tags.content,) if tags.content else ("content", "value", "text", "parts")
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
        first = first if "parts" in first else self._usual(first)  # parts alone may be either side's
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
        names = self._written_role.findall(text) or _WRITTEN_KIND.findall(text)
        roles = [self._roles.get(name.lower()) for name in names]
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
        if len(turns) > MOST_TURNS:
            raise RowError(f"{len(turns):,} turns, over the limit of {MOST_TURNS:,}")
        messages: list[Message] = []
        for message in (message for turn in turns for message in self._messages(turn)):
            is_bare_call = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
            before = messages[-1] if messages else {}
            if is_bare_call and before.get("role") == "assistant" and not {"weight", "function_calls"} & before.keys():
                before.setdefault("tool_calls", []).extend(message["tool_calls"])  # one reply, written as two
            else:
                messages.append(message)
        return messages

    def _messages(self, turn: dict[str, Any]) -> list[Message]:
        """The turn, after any tools' results that it holds."""
        refuse_repeated(turn)
        if len(turn) == 2 and type(text := turn.get("content")) is str and turn.get("role") in ("user", "assistant"):
            return [{"role": self._roles[turn["role"]], "content": as_text(text, "a turn")}]
        given = Fields(self._usual(turn))
        if (name := given.take(*map(plain_key, self._role_keys))) is None:
            raise RowError(f"a turn has no '{self._role_keys[0]}'; name its keys with `tags`")
        if (role := self._roles.get(str(name).strip().lower())) is None:
            raise RowError(f"unknown role {str(name)[:40]!r}; correct it, or name it with `tags`")
        if media := next((key for key in ("audio", "image", "images") if given.get(key)), None):
            raise RowError(f"a turn holds {media}, and only text can be trained on")
        said = given.take(*map(plain_key, self._content_keys))
        calls = given.take(*filter(given.get, ("toolcalls", "functioncall")))
        if role == "function_call":
            role, said, calls = "assistant", None, said
            if isinstance(calls, str) and (thought := _THOUGHT.match(calls)):
                said, calls = thought[0], calls[thought.end() :]
        content = read_content(said, "a turn", self._note, are_parts=said is not None and said is given.get("parts"))
        message: Message = {"role": role, "content": content.text}
        message |= self._calls(content, calls, given)
        if "tool_calls" in message and role != "assistant":
            raise RowError(f"a {role} turn has tool calls")
        for key in ("name", "tool_call_id"):
            message |= {key: as_text(value, key)} if (value := given.take(plain_key(key))) else {}
        if role == "assistant":
            message |= _reasoning(content, given) | _masks(content, given, "tool_calls" in message)
        elif given.is_trained() or content.reasoning:  # only data.train_on can train a prompt
            self._note(f"{'reasoning in' if content.reasoning else WEIGHT_IN} a {role} turn")
        for key in TOOL_LIST_KEYS if role != "assistant" else ():
            message |= {key: tools} if (tools := given.take(key)) else {}
        given.note_rest(self._note)
        return content.results + ([message] if content.text or not content.results else [])

    def _calls(self, content: Content, listed: Any, given: Fields) -> Message:
        """Read a turn's tool calls.

        Olmo 3's `function_calls` stay beside the calls that they spell, for a template that reads them.
        """
        written = given.take("functioncalls")
        if isinstance(written, str) and written.strip() and not _LIST_OF_OBJECTS.match(written):
            rest, spelt = PYTHON_CALLS.read(as_text(written, "function_calls"), {})
            if rest.strip():
                raise RowError("function_calls does not hold calls written as name(key=value), one on a line")
            return {"tool_calls": [{"type": "function", "function": call} for call in spelt], "function_calls": written}
        listed = structure(listed or written or [], "a tool call")
        listed = listed if isinstance(listed, list) else [listed]
        calls = content.calls + [read_call(call, self._note) for call in listed]
        return {"tool_calls": calls} if calls else {}


def usual_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn with its `role`, where Gemini leaves the user's out, or LangChain gives a type instead."""
    if "role" in turn:
        return turn
    if turn.keys() == {"parts"}:
        return {"role": "user"} | turn
    is_serialized = "lc" in turn and isinstance(turn.get("id"), list) and turn["id"]
    kind = _LANGCHAIN_KIND.fullmatch(str(turn["id"][-1] if is_serialized else turn.get("type")))
    fields = turn.get("kwargs") or turn.get("data") or turn
    if not (kind and isinstance(fields, dict) and "content" in fields):
        return turn
    more = fields.get("additional_kwargs")
    own = {key: value for key, value in fields.items() if key not in _LANGCHAIN_NOTES and value not in (None, [])}
    return {"role": _ROLES[kind[1].lower()]} | (more if isinstance(more, dict) else {}) | own


def is_role(value: Any) -> bool:
    return str(value).strip().lower() in _ROLES


def take_tools(messages: list[Message]) -> list[dict[str, Any]] | None:
    """The tools that turns list. A system turn's own text of them stays, for a template that reads it there."""
    tools: list[dict[str, Any]] = []
    for turn in messages:
        for key in TOOL_LIST_KEYS if len(turn) > 2 else ():
            tools += [tool for tool in read_tools(turn.get(key)) or () if tool not in tools]
            if not (turn["role"] == "system" and isinstance(turn.get(key), str)):
                turn.pop(key, None)
    return tools or None


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Read a list of tools in OpenAI's, Anthropic's, Gemini's or Bedrock's spelling."""
    listed = plain_json(structure(value, "the list of tools")) if value else None
    if isinstance(listed, dict):
        listed = listed.get("tools", [listed])
    if not listed:
        return None
    if not (isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed)):
        raise RowError("the tools are not a list of objects")
    declared = [each for tool in listed for each in Fields(tool).get("functiondeclarations") or [tool]]
    return list(map(_tool, declared))


def _tool(tool: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        if "function" not in tool:
            function = {key: value for key, value in tool.get("toolSpec", tool).items() if key != "type"}
            if schema := function.pop("input_schema", None) or function.pop("inputSchema", None):
                function["parameters"] = schema.get("json", schema)
            tool = {"type": "function", "function": function}
        if isinstance(tool["function"].get("name"), str):
            return dict(tool)
    raise RowError("a tool has no name")


def read_transcript(text: str) -> list[Message] | None:
    """Read a whole conversation from one string, as Anthropic's data sets write it."""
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


def _reasoning(content: Content, given: Fields) -> Message:
    found = {key: as_text(text, key) for key in REASONING_KEYS if (text := given.take(plain_key(key)))}
    if content.reasoning and content.reasoning not in found.values():
        found["parts" if found else REASONING_KEYS[0]] = content.reasoning
    if len({text.strip() for text in found.values()}) > 1:
        raise RowError(f"a turn holds different reasoning under {' and '.join(found)}; keep one")
    return found


def _masks(content: Content, given: Fields, has_calls: bool) -> Message:
    """`weight: 0` for a turn of which nothing is trained, or else the spans of its text that are not."""
    is_trained, details = given.is_trained(), given.take("traindetail", "trainingdetail", "traindetails")
    spans = untrained_spans(details, len(content.text)) if details else content.untrained
    left = len("".join(content.text.split())) - sum(len("".join(content.text[a:b].split())) for a, b in spans)
    if (spans and left <= 0 and not has_calls) or (is_trained is False and not details):
        return {"weight": 0}
    return {UNTRAINED: spans} if spans else {}
