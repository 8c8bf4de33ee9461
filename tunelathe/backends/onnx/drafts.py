"""What an engine knows for guessing a reply's next tokens, so that one pass can check several.

A guess comes from a table of what answers share, or goes on as the prompt or the reply did earlier. The table goes by a
reply's outline: its last tokens, with one mark for each run of those that may not be shared. So it can tell which key
follows a value without holding any value. It is fixed when the engine is built, and no request learns from another.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tunelathe.backends.onnx.label_guess import LabelGuess
from tunelathe.backends.onnx.shareable import SHAREABLE, Answer, Shareable, answers_in
from tunelathe.data import tokens
from tunelathe.files import read_json, write_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.privacy import FEWEST_SHARING_ROWS

DRAFTS_FILE = "drafts.json"
_OWN_TEXT = -2
_CONTEXT = 10
_MATCH = 3
_MOST_CONTEXTS = 10_000
_MOST_LEARNED_TOKENS = 100_000

Outline = tuple[int, ...]
Guess = tuple[int, float]
"""A token, and the chance that it comes next."""
START: Outline = (-1,)


def extended(outline: Outline, token: int, *, is_shared: bool) -> Outline:
    if not is_shared and outline[-1] == _OWN_TEXT:
        return outline
    return (*outline[1 - _CONTEXT :], token if is_shared else _OWN_TEXT)


def contexts(outline: Outline) -> list[Outline]:
    """Its ends, from the longest to the shortest."""
    return [outline[start:] for start in range(len(outline))]


class EarlierText:
    """A prompt and its reply so far, indexed by each run of up to _MATCH words."""

    def __init__(self, tokenizer: ChatTokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._words: list[str] = []
        self._next: dict[tuple[str, ...], int] = {}
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        for length in range(1, _MATCH + 1):
            self._next[tuple(self._words[-length:])] = token
        self._words.append(self._word(token))

    def copied(self, draft: list[int]) -> tuple[int, int] | None:
        """What followed the longest earlier match of the last words, and that match's length."""
        last = [*self._words[-_MATCH:], *map(self._word, draft[-_MATCH:])][-_MATCH:]
        runs = (tuple(last[start:]) for start in range(len(last)))
        return next(((self._next[run], len(run)) for run in runs if run in self._next), None)

    def _word(self, token: int) -> str:
        """A token without the mark of a space before it, which a copied value loses after an opening quote."""
        text = self._tokenizer.backend.id_to_token(token) or ""
        return text.lstrip("Ġ▁") or text


@dataclass
class _Tally:
    """What followed one context in the training answers."""

    count: int = 0
    shared: Counter[int] = field(default_factory=Counter)
    copies: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """By the length of the match, and whether the copy was right."""

    @property
    def guess(self) -> Guess | None:
        token, count = max(self.shared.items(), key=lambda item: item[1], default=(0, 0))
        return (token, round(count / (self.count + 1), 3)) if count >= FEWEST_SHARING_ROWS else None

    def copying(self, matched: int) -> float | None:
        tries = self.copies[matched, True] + self.copies[matched, False]
        return round(self.copies[matched, True] / (tries + 1), 3) if tries >= FEWEST_SHARING_ROWS else None


class Drafts:
    def __init__(self, tokenizer: ChatTokenizer, least_chance: float) -> None:
        self.tokenizer = tokenizer
        self.least_chance = least_chance
        """A token that is less likely to be kept costs more time than it saves."""
        self.table: dict[Outline, Guess] = {}
        self.copying: dict[Outline, list[float | None]] = {}
        """The chance that a copy is right, by the length of its match. The empty context stands for any."""
        self.labels: LabelGuess | None = None

    @functools.cached_property
    def shared_tokens(self) -> set[int]:
        return {token for context in (*self.table, *self.copying) for token in context}

    @classmethod
    def learn(
        cls, rows: Sequence[tokens.Sequence], tokenizer: ChatTokenizer, least_chance: float, prefix_length: int = 0
    ) -> Self:
        drafts = cls(tokenizer, least_chance)
        answers = list(answers_in(rows))
        shareable = Shareable(answers, tokenizer, prefix_length)
        if shareable.labels:
            drafts.labels = LabelGuess.learn(answers, shareable.labels, prefix_length)
        tallies = _tallies(answers, shareable, tokenizer)
        for context, tally in sorted(tallies.items(), key=lambda item: (-item[1].count, item[0]))[:_MOST_CONTEXTS]:
            if context and tally.guess:
                drafts.table[context] = tally.guess
            chances = [tally.copying(matched) for matched in range(1, _MATCH + 1)]
            if any(chance is not None for chance in chances):
                drafts.copying[context] = chances
        return drafts

    @classmethod
    def load(cls, folder: Path, tokenizer: ChatTokenizer) -> Self:
        stored = read_json(folder / DRAFTS_FILE)
        drafts = cls(tokenizer, stored["least_chance"])
        drafts.table = {tuple(context): (token, chance) for context, token, chance in stored["table"]}
        drafts.copying = {tuple(context): chances for context, chances in stored.get("copying_after", [])}
        drafts.copying[()] = stored["copying"]
        if stored.get("label_guess"):
            drafts.labels = LabelGuess.from_json(stored["label_guess"])
        return drafts

    def save(self, folder: Path) -> None:
        stored = {
            SHAREABLE: True,
            "least_chance": self.least_chance,
            "table": [[context, *guess] for context, guess in self.table.items()],
            "copying": self.copying.get((), [None] * _MATCH),
            "copying_after": [[context, chances] for context, chances in self.copying.items() if context],
            "label_guess": self.labels and self.labels.to_json(),
        }
        write_json(folder / DRAFTS_FILE, stored)

    def guess(self, outline: Outline, copied: tuple[int, int] | None) -> Guess | None:
        """The likelier of the table's guess and the copy, each by the longest context that is known."""
        known = contexts(outline)
        guesses = [self.table[context] for context in known if context in self.table][:1]
        if copied:
            token, matched = copied
            chances = [self.copying[context][matched - 1] for context in (*known, ()) if context in self.copying]
            guesses += [(token, chance) for chance in chances if chance is not None][:1]
        return max(guesses, key=lambda guess: guess[1], default=None)


def _tallies(answers: list[Answer], shareable: Shareable, tokenizer: ChatTokenizer) -> dict[Outline, _Tally]:
    tallies = defaultdict[Outline, _Tally](_Tally)
    for answer in answers:
        text = EarlierText(tokenizer, answer.prompt)
        outline = START
        for token, may_share in zip(answer.tokens, shareable.flags(answer), strict=True):
            copied = text.copied([])
            for context in (*contexts(outline), ()):
                tally = tallies[context]
                tally.count += 1
                if may_share:
                    tally.shared[token] += 1
                if copied:
                    tally.copies[copied[1], copied[0] == token] += 1
            text.add(token)
            outline = extended(outline, token, is_shared=may_share)
        if tallies[()].count > _MOST_LEARNED_TOKENS:
            break
    return tallies
