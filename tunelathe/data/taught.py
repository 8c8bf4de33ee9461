"""Reads a source that has a teacher: each row without an answer gets the one that the teacher gave its prompt."""

from pathlib import Path
from typing import Any

from tunelathe.data.example import Example, LoggedRow, Message, Rejection, RowError
from tunelathe.data.fences import unfenced
from tunelathe.data.predictions import stream_rows
from tunelathe.data.shapes import Shaper
from tunelathe.data.tags import tags_answer
from tunelathe.files import canonical_json, sha256
from tunelathe.recipe.data import Source

TAUGHT_ROWS, LEFT_OUT_ROWS = "rows.jsonl", "left_out.jsonl"
PLACEHOLDER = "(the teacher's answer)"
_PENDING = {"role": "assistant", "content": PLACEHOLDER}

TaughtAnswers = dict[str, Message]
"""By `question_key`."""


def question_key(messages: list[Message], tools: Any, options: Any) -> str:
    return sha256(canonical_json([messages, tools, options]))


def taught_row(example: Example, answer: Message) -> dict[str, Any]:
    """A row of the teacher's step, which can be trained on as it is."""
    given = {key: value for key in ("tools", "chat_template_kwargs") if (value := getattr(example, key))}
    return {"messages": [*example.messages[:-1], answer]} | given | {"labelled_by": "model"}


def read_answers(folder: Path) -> TaughtAnswers:
    return {
        question_key(row["messages"][:-1], row.get("tools"), row.get("chat_template_kwargs")): row["messages"][-1]
        for row in stream_rows(folder / TAUGHT_ROWS)
    }


def logged_reply(example: Example) -> Message | None:
    """What the teacher has already replied to a row, as the fallback of a server."""
    return example.columns.answer if isinstance(example.columns, LoggedRow) else None


def _foreseen(reply: Message | None) -> Message:
    """What stands for an answer before the teacher's step has run."""
    text = reply and not reply.get("tool_calls") and reply.get("content")
    return {"role": "assistant", "content": unfenced(text).strip()} if isinstance(text, str) and text else _PENDING


class TaughtShaper(Shaper):
    """Without `answers` the teacher has not been asked yet, and a placeholder stands for each that no log has."""

    def __init__(self, source: Source, answers: TaughtAnswers | None) -> None:
        super().__init__(source, "sft")
        self._answers = answers

    def examples(self, row: Any, name: str, line: int) -> list[Example | Rejection]:
        own = super().examples(row, name, line)
        if any(isinstance(each, Example) and self._is_answered(each) for each in own):
            return own
        try:
            example = self.question(row, name, line)
        except RowError as error:
            return [error.at(name, line)]
        answer: Message | None = _foreseen(logged_reply(example))
        if self._answers is not None:
            answer = self._answers.get(question_key(example.messages, example.tools, example.chat_template_kwargs))
        example.is_unanswered = answer is None
        example.messages.append(dict(answer or _PENDING))
        example.is_taught = True
        return [example]

    def _is_answered(self, example: Example) -> bool:
        """Beside a teacher, a row without tags is one that has yet to get them."""
        if example.tokens:
            return True
        last = example.messages[-1]
        lacks_tags = self._source.columns.says("tags") and last["content"] == tags_answer([])
        return last["role"] == "assistant" and not lacks_tags
