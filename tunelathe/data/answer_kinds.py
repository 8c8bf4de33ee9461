"""Tells whether a data set's answers are labels, JSON or free text, and which settings cannot apply to them."""

import functools
from collections.abc import Collection
from typing import Literal

from tunelathe.data.example import Example
from tunelathe.data.fences import unfenced
from tunelathe.data.replies import ReplyParser
from tunelathe.data.sequences import Tokens
from tunelathe.data.taught import PLACEHOLDER
from tunelathe.data.trained_answers import LONGEST_LABEL, MOST_LABELS, LabelFinder, Labels
from tunelathe.models.tokenizer import ChatTokenizer

AnswerKind = Literal["labels", "json", "text"]
"""Tags count as labels."""

WHAT_LABELS_ARE = (
    f"Labels are single lines of up to {LONGEST_LABEL} characters, of 2 to {MOST_LABELS:,} kinds, that come twice "
    "each on average. Tags are JSON lists of such labels. Few answers may be anything else."
)


class AnswerKindFinder:
    """Is told of each row that is used."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._parse = functools.lru_cache(MOST_LABELS)(ReplyParser.of(tokenizer).parse_answer)
        self._trained = LabelFinder()
        self._held_out = LabelFinder()
        self._has_held_out = False
        self._has_json = False
        self._is_unknown = False

    def add(self, example: Example, tokens: Tokens) -> None:
        self._is_unknown |= bool(example.tokens)
        if not tokens.last:
            return
        answer = tokens.last.messages[-1]
        self._is_unknown |= example.is_taught and answer["content"] == PLACEHOLDER
        if example.job == "held_out":
            text = self._parse(answer["content"]).content
            self._held_out.add(text, example.prompt_hash)
            self._has_held_out = True
            self._has_json |= bool(answer.get("tool_calls")) or unfenced(text).lstrip().startswith(("{", "["))
        elif not self._trained.is_ruled_out:
            self._trained.add(self._parse(answer["content"]).content, example.prompt_hash)

    @property
    def labels(self) -> Labels:
        """Those of the training answers."""
        return self._trained.labels

    @property
    def kind(self) -> AnswerKind | None:
        """None if nothing is scored, if rows came tokenized, or if a teacher has yet to answer."""
        if self._is_unknown or not self._has_held_out:
            return None
        if self.labels or self._held_out.labels:
            return "labels"
        return "json" if self._has_json else "text"


def answer_problems(kind: AnswerKind | None, metrics: Collection[str], limits_label_drop: bool) -> list[str]:
    """A problem for each setting that needs another kind of answer."""
    problems = []
    if limits_label_drop and kind == "text":
        problems.append(
            "gate.max_label_drop is for answers that are labels or JSON, and these are free text. Remove it, or "
            f"repair the answers. {WHAT_LABELS_ARE}"
        )
    if "macro_f1" in metrics and kind in ("json", "text"):
        found, other = ("JSON", "json_fields") if kind == "json" else ("free text", "chrf")
        problems.append(
            f"The metric macro_f1 is for answers that are labels, and these are {found}. Use another metric, such as "
            f"{other}. {WHAT_LABELS_ARE}"
        )
    return problems
