"""The one type that every file's rows become, and the account of a row that did not."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from tunelathe.data.tokens import Sequence
from tunelathe.work.defaults import Traffic

Message = dict[str, Any]
"""OpenAI-style, with string `content` and decoded tool `arguments`. `weight: 0` marks an untrained turn."""
UNTRAINED = "untrained"
"""The key of a turn that lists the [start, end) spans of its text that are given and not learned."""
Job = Literal["training", "held_out"]


class LoggedRow(dict[str, Any]):
    """A row that was made from the log that `serve` writes."""

    answer: Message | None = None
    """The reply that its teacher gave as the server's fallback, as the API spells it."""
    only_teaches = False
    traffic: Traffic | None = None


@dataclass(slots=True)
class Example:
    """One usable row. Its `repr` is its content alone, which tells duplicates."""

    source: str = field(repr=False)
    line: int = field(repr=False)
    messages: list[Message] = field(default_factory=list)
    """A conversation; the prompt alone where there is a `chosen` answer; empty for text and tokens."""
    tools: list[dict[str, Any]] | None = None
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    label: bool | None = None
    text: str | None = None
    tokens: list[Sequence] | None = None
    """Of a data set that came tokenized."""
    chat_template_kwargs: dict[str, Any] | None = None
    is_taught: bool = field(default=False, repr=False)
    """Whether its answer is a teacher's."""
    is_unanswered: bool = field(default=False, repr=False)
    """Whether its teacher gave no usable answer, which the teacher's step has counted already."""
    is_logged: bool = field(default=False, repr=False)
    """Whether it comes from the log that `serve` writes."""
    only_teaches: bool = field(default=False, repr=False)
    """Whether it was deferred or corrected, and so is no random sample of the traffic."""
    job: Job | None = field(default=None, repr=False)
    """Every stored row has one. Before that, a row has one only if its file has a split of its own."""
    prompt_hash: int = field(default=0, repr=False)
    """Of a stored row's first prompt, below 2**64."""
    columns: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The row as the file has it. It is stored only for rows that may be scored."""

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

    @property
    def prompts(self) -> list[str]:
        return [turn["content"].strip() for turn in self.messages if turn["role"] == "user"]

    @property
    def prompt_ids(self) -> list[int]:
        """Of a tokenized row: what precedes its answer, or all of it if it is plain text."""
        assert self.tokens
        ids = self.tokens[0].input_ids
        first = self.tokens[0].trained.index(True)
        return ids[:first] if first > 1 else ids

    @property
    def answer(self) -> Message | None:
        """The last turn that it teaches, if it teaches one."""
        turns = () if self.label is False else reversed(self.messages + (self.chosen or []))
        return next(filter(_is_taught, turns), None)

    @property
    def taught_text(self) -> str:
        """All that it teaches in reply to its prompt. Plain text teaches no reply."""
        if self.tokens:
            return " ".join(map(str, self.tokens[0].input_ids[len(self.prompt_ids) :]))
        text = "\n".join(_said(turn) for turn in self.messages + (self.chosen or []) if _is_taught(turn))
        return f"(undesirable) {text}" if self.label is False else text

    @property
    def before_answer(self) -> list[Message]:
        """The turns that lead up to its `answer`."""
        answer = self.answer
        return list(itertools.takewhile(lambda turn: turn is not answer, self.messages))

    def as_json(self, sequences: list[Sequence] | None) -> dict[str, Any]:
        """Its origin and its text, with these tokens."""
        names = ("source", "line", "messages", "text", "tools", "chosen", "rejected", "label", "chat_template_kwargs")
        values = {name: getattr(self, name) for name in names}
        values["sequences"] = [sequence.as_json() for sequence in sequences or ()]
        return {name: value for name, value in values.items() if value not in (None, [])}


def _is_taught(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def _said(turn: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return " ".join([turn["content"], *calls]).strip()


@dataclass(frozen=True, slots=True)
class Rejection:
    source: str
    line: int
    reason: str
    is_passed_over: bool = False
    """Whether its own file says not to use it. It is then counted, but is no fault of the file."""

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.reason}"


class RowError(Exception):
    """One row cannot be used. The message is the reason given for it."""

    def at(self, source: str, line: int) -> Rejection:
        return Rejection(source, line, str(self), isinstance(self, PassedOverError))


class PassedOverError(RowError):
    """A row's file says not to use it."""
