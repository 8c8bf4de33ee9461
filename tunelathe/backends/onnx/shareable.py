"""Marks the tokens of training answers that an engine may hold, since they are no row's own text.

They are the template's control tokens, JSON's punctuation and usual keys, and labels. No value in JSON is, nor any
word of free text, however many rows have it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tunelathe.data import tokens
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.privacy import FEWEST_SHARING_ROWS

SHAREABLE = "holds_no_rows"
"""The key that marks a file which keeps to this rule. Those of 0.1.0 did not."""
_LONGEST_LABEL = 80
_LEAST_LABELLED_SHARE = 0.8
_LEAST_KEY_SHARE = 0.05  # rarer keys may be data, such as people's names
_JSON_PART = re.compile(r'"(?P<string>(?:[^"\\]|\\.)*+)"(?P<colon>\s*:)?|[][{},:\s]')


class Answer(NamedTuple):
    """One trained stretch of a row, after all that comes before it."""

    row: int
    """Rows that begin with the same prompt have one number."""
    prompt: list[int]
    tokens: list[int]


def answers_in(rows: Sequence[tokens.Sequence]) -> Iterator[Answer]:
    numbers: dict[tuple[int, ...], int] = {}
    for row in (row for row in rows if any(row.trained)):
        number = numbers.setdefault(tuple(row.input_ids[: row.trained.index(True)]), len(numbers))
        start = 0
        for is_trained, flags in itertools.groupby(row.trained):
            end = start + len(list(flags))
            if is_trained:
                yield Answer(number, row.input_ids[:start], row.input_ids[start:end])
            start = end


class Shareable:
    """What these answers share. `prefix_length` is how many tokens of each prompt are the template and the defaults."""

    def __init__(self, answers: Sequence[Answer], tokenizer: ChatTokenizer, prefix_length: int) -> None:
        self._tokenizer = tokenizer
        self._pieces = {token: self._piece(token) for token in {token for each in answers for token in each.tokens}}
        self._keys = self._usual_keys(answers)
        self.labels = self._labels_in(answers, prefix_length)

    def flags(self, answer: Answer) -> list[bool]:
        """Whether each of an answer's tokens may be shared."""
        if tuple(answer.tokens) in self.labels:
            return [True] * len(answer.tokens)
        text = self._text(answer)
        is_open = [False] * len(text)
        for part in _JSON_PART.finditer(text):
            is_open[part.start() : part.end()] = [True] * len(part[0])
            if part["string"] and not (part["colon"] and part["string"] in self._keys):
                is_open[part.start("string") : part.end("string")] = [False] * len(part["string"])
        ends = list(itertools.accumulate(len(self._pieces[token]) for token in answer.tokens))
        return [all(is_open[start:end]) for start, end in itertools.pairwise([0, *ends])]

    def _piece(self, token: int) -> str:
        return "" if token in self._tokenizer.control_tokens else self._tokenizer.decode([token])

    def _text(self, answer: Answer) -> str:
        return "".join(self._pieces[token] for token in answer.tokens)

    def _usual_keys(self, answers: Sequence[Answer]) -> set[str]:
        rows = defaultdict[str, set[int]](set)
        for answer in answers:
            for part in _JSON_PART.finditer(self._text(answer)):
                if part["colon"]:
                    rows[part["string"]].add(answer.row)
        fewest = max(FEWEST_SHARING_ROWS, _LEAST_KEY_SHARE * len({answer.row for answer in answers}))
        return {key for key, numbers in rows.items() if len(numbers) >= fewest}

    def _labels_in(self, answers: Sequence[Answer], prefix_length: int) -> set[tuple[int, ...]]:
        """The short answers that many rows have, if nearly all have one. One that prompts spell is no label."""
        alike = defaultdict[tuple[int, ...], list[Answer]](list)
        for answer in answers:
            alike[tuple(answer.tokens)].append(answer)
        shared = {
            tokens: group
            for tokens, group in alike.items()
            if len({answer.row for answer in group}) >= FEWEST_SHARING_ROWS and _is_short_text(self._text(group[0]))
        }
        if sum(map(len, shared.values())) < _LEAST_LABELLED_SHARE * len(answers):
            return set()

        def is_copied(group: list[Answer]) -> bool:
            decode = self._tokenizer.decode
            label = decode([token for token in group[0].tokens if self._pieces[token]]).strip().casefold()
            return sum(label in decode(each.prompt[prefix_length:]).casefold() for each in group) > len(group) / 2

        return {tokens for tokens, group in shared.items() if not is_copied(group)}


def _is_short_text(text: str) -> bool:
    return len(text) <= _LONGEST_LABEL and not re.search(r'[\[{]\s*"', text)
