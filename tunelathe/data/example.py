"""The one type that every file's rows become, and the account of a row that did not."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
"""OpenAI-style, with string `content`."""


@dataclass(frozen=True, slots=True)
class Example:
    source: str
    line: int
    messages: list[Message]


@dataclass(frozen=True, slots=True)
class Rejection:
    source: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.reason}"


class RowError(Exception):
    """One row cannot be used. The message is the reason given for it."""
