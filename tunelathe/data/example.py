"""The one type that every file's rows become, and the account of a row that did not."""

from dataclasses import dataclass, field
from typing import Any

from tunelathe.data.tokens import Sequence

Message = dict[str, Any]
"""OpenAI-style, with string `content` and decoded tool `arguments`. `weight: 0` marks an untrained turn."""
UNTRAINED = "untrained"
"""The key of a turn that lists the [start, end) spans of its text that are given and not learned."""


class LoggedRow(dict[str, Any]):
    """A row that was made from the log that `serve` writes."""


@dataclass(slots=True)
class Example:
    source: str
    line: int
    messages: list[Message]
    """A conversation; the prompt alone where there is a `chosen` answer; empty for text and tokens."""
    tools: list[dict[str, Any]] | None = None
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    label: bool | None = None
    text: str | None = None
    tokens: list[Sequence] | None = None
    """Of a data set that came tokenized."""
    chat_template_kwargs: dict[str, Any] | None = None
    is_taught: bool = False
    """Whether its answer is a teacher's."""
    is_unanswered: bool = field(default=False, repr=False)
    """Whether its teacher gave no usable answer, which the teacher's step has counted already."""
    is_logged: bool = field(default=False, repr=False)
    """Whether it comes from the log that `serve` writes."""
    is_held_out: bool | None = field(default=None, repr=False)
    """What its file says, if that has a split of its own."""
    columns: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The row as the file has it."""

    @property
    def origin(self) -> str:
        return f"{self.source}, line {self.line}"

    @property
    def system(self) -> str | None:
        has_one = self.messages and self.messages[0]["role"] == "system"
        return self.messages[0]["content"] if has_one else None

    @property
    def characters(self) -> int:
        return len(self.text or "") + sum([len(turn["content"]) for turn in self.messages + (self.chosen or [])])

    def as_json(self) -> dict[str, Any]:
        names = ("source", "line", "messages", "text", "tools", "chosen", "rejected", "label", "chat_template_kwargs")
        return {name: value for name in names if (value := getattr(self, name)) not in (None, [])}


@dataclass(frozen=True, slots=True)
class Rejection:
    source: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.reason}"


class PassedOver(Rejection):
    """A row that its own file says not to use. It is counted, but is no fault of the file."""

    __slots__ = ()


class RowError(Exception):
    """One row cannot be used. The message is the reason given for it."""

    def at(self, source: str, line: int) -> Rejection:
        return Rejection(source, line, str(self))


class PassedOverError(RowError):
    """A row's file says not to use it."""

    def at(self, source: str, line: int) -> Rejection:
        return PassedOver(source, line, str(self))
