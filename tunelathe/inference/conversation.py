"""Reads a caller's messages as training read its rows, and settles which system prompt they are asked under."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tunelathe.data.defaults import Defaults, Turns
from tunelathe.data.example import Message, RowError
from tunelathe.data.shapes import read_options
from tunelathe.data.turns import TurnReader, read_tools
from tunelathe.errors import InputError
from tunelathe.recipe.data import Tags

TURNS = TurnReader(Tags(), lambda key: None)
"""Training's reader. Callers keep keys of their own in turns, such as a time, which no template reads."""

SystemMark = Literal["replaced", "foreign"]
"""`replaced`: another version's prompt gave way to this one's. `foreign`: it was asked under one it never saw."""


@dataclass(frozen=True)
class SystemPrompts:
    """The system prompt that a version was trained with, and those of its model's other versions."""

    own: str | None
    others: frozenset[str] = frozenset()

    def settle(self, given: list[str]) -> tuple[bool, SystemMark | None]:
        """Whether a request's system prompts give way to the version's own, and what its reply says of that."""
        texts = {text.strip() for text in given}
        own = set() if self.own is None else {self.own.strip()}
        if texts <= own:
            return True, None
        if texts <= own | {other.strip() for other in self.others}:
            return True, "replaced"
        return False, "foreign"


@dataclass(frozen=True)
class Conversation:
    """What a caller asks, with the version's defaults filled in."""

    messages: Turns
    tools: Turns | None
    options: dict[str, Any]
    """The chat_template_kwargs."""
    system_mark: SystemMark | None


def read_conversation(
    messages: Turns,
    tools: Turns | None,
    options: Mapping[str, Any] | None,
    defaults: Defaults,
    system_prompts: SystemPrompts | None,
) -> Conversation:
    """Read OpenAI-style messages. `system_prompts` is None for a version that has no one prompt to compare with."""
    if not all(isinstance(turn, Mapping) for turn in messages):
        raise InputError("Each message must be a mapping with a `role` and its `content`.")
    try:
        turns: list[Message] = TURNS.read([dict(turn) for turn in messages], "messages")
        offered = None if tools is None else read_tools(list(tools)) or []
        arguments = read_options(dict(options or {}))
    except RowError as error:
        raise InputError(f"The request cannot be read: {error}.") from None
    mark = None
    if system_prompts:
        gives_way, mark = system_prompts.settle([turn["content"] for turn in turns if turn["role"] == "system"])
        if gives_way:
            turns = [turn for turn in turns if turn["role"] != "system"]
    if not turns:
        raise InputError("The request has only a system prompt. Add the user's message.")
    return Conversation(*defaults.fill(turns, offered, arguments), mark)
