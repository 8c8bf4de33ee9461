"""A caller's conversation, the reader of its turns, and which system prompt it is asked under."""

from dataclasses import dataclass
from typing import Any, Literal

from tunelathe.data.traffic import system_digest
from tunelathe.data.turns import TurnReader
from tunelathe.recipe.data import Tags
from tunelathe.work.defaults import Turns

TURNS = TurnReader(Tags(), lambda key: None)
"""Training's reader. Callers keep keys of their own in turns, such as a time, which no template reads."""

SystemMark = Literal["replaced", "foreign"]
"""`replaced`: another version's prompt gave way to this one's. `foreign`: it was asked under one it never saw."""


@dataclass(frozen=True)
class SystemPrompts:
    """The system prompt that a version was trained with, and those of its model's other versions."""

    own: str | None
    others: frozenset[str] = frozenset()
    task: str = ""
    """That of the traffic which it learned, whose callers may send a longer prompt than its own."""

    def settle(self, given: list[str]) -> tuple[bool, SystemMark | None]:
        """Whether a request's system prompts give way to the version's own, and what its reply says of that."""
        texts = {text.strip() for text in given}
        own = set() if self.own is None else {self.own.strip()}
        if texts <= own:
            return True, None
        if texts <= own | {other.strip() for other in self.others} or self.task.startswith(system_digest(given)):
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
