"""Tells whether a model was trained on a prompt, whatever its case or spacing."""

import functools
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tunelathe.data.example import Example, Message
from tunelathe.data.tokens import Case

FEW_SYSTEM_PROMPTS = 50


class PromptKey(NamedTuple):
    """Stands for a prompt within one process. It is never stored."""

    asked: int
    """The user's turns."""
    with_system: int


def folded(text: str) -> str:
    """A text without its case and its white space."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def example_key(example: Example) -> PromptKey:
    """The key of a row's whole prompt."""
    return _keys_of(example)[-1]


def opening_key(example: Example) -> int:
    """Stands for the user's first turn, which all conversations that teach each other's prompts share."""
    return _keys_of(example)[0].asked


def case_key(case: Case) -> PromptKey:
    return _conversation_keys(case.messages)[-1] if case.messages else _text_key(str(case.prompt_ids))


def systems_are_questions(different: int, rows: int) -> bool:
    """Whether so many rows have a system prompt of their own that it is a part of the question."""
    return different > min(FEW_SYSTEM_PROMPTS, max(1, rows // 2))


class SeenPrompts:
    """The prompts of some training rows. A conversation also teaches each of its beginnings."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._rows = 0
        self._systems: set[int] = set()
        self._asked = array("q")
        self._with_system = array("q")
        for example in examples:
            self.add(example)

    def add(self, example: Example) -> None:
        self._rows += 1
        if len(self._systems) <= FEW_SYSTEM_PROMPTS:
            self._systems.add(hash(example.system))
        for key in _keys_of(example):
            self._asked.append(key.asked)
            self._with_system.append(key.with_system)

    def has(self, keys: Sequence[PromptKey]) -> list[bool]:
        """Whether each prompt was seen."""
        if systems_are_questions(len(self._systems), self._rows):
            found = np.isin([key.with_system for key in keys], self._with_system)
        else:
            found = np.isin([key.asked for key in keys], self._asked)
        return list(map(bool, found))


def _keys_of(example: Example) -> list[PromptKey]:
    if example.tokens:
        return [_text_key(str(example.prompt_ids))]
    return [_text_key(example.text)] if example.text else _conversation_keys(example.messages)


def _text_key(text: str) -> PromptKey:
    key = hash(folded(text))
    return PromptKey(key, key)


def _conversation_keys(messages: list[Message]) -> list[PromptKey]:
    """A key for the conversation up to each of the user's turns."""
    system = _system_key(messages[0]["content"] if messages[0]["role"] == "system" else "")
    keys = []
    asked = 0
    for turn in messages:
        if turn["role"] == "user":
            asked = hash((asked, folded(turn["content"])))
            keys.append(PromptKey(asked, hash((asked, system))))
    return keys or [PromptKey(system, system)]


@functools.lru_cache(FEW_SYSTEM_PROMPTS)
def _system_key(text: str) -> int:
    return hash(folded(text))
