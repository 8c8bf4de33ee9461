"""Guesses a reply's next tokens, from the training answers and from the prompt, so that one pass can check several.

The table holds only what may be shared. It is fixed when the engine is built, and a request adds only its own
tokens, so none learns from another.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tunelathe.backends.onnx.label_guess import LabelGuess, next_token
from tunelathe.backends.onnx.shareable import SHAREABLE, Shareable, answers_in
from tunelathe.data import tokens
from tunelathe.files import read_json, write_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.privacy import FEWEST_SHARING_ROWS

DRAFTS_FILE = "drafts.json"
_START = -1
_CONTEXT, _MATCH = 4, 3
_LONGEST_DRAFT = 16
_MOST_ENTRIES = 50_000
_TRUST = 2  # how many tokens' worth of evidence the table's own chances count for

Guess = tuple[int, float]
"""A token, and the chance that it comes next."""


class Drafts:
    def __init__(self, tokenizer: ChatTokenizer, least_chance: float) -> None:
        self.least_chance = least_chance
        """A token that is less likely to be kept costs more time than it saves."""
        self.table: dict[tuple[int, ...], Guess] = {}
        """By the answer's last few tokens."""
        self.copying = [0.0] * _MATCH
        """The chance that a reply goes on as earlier text did, by how many of its last tokens that text matches."""
        self.labels: LabelGuess | None = None
        self.stop_ids = tokenizer.stop_ids
        self._tokenizer = tokenizer

    @classmethod
    def learn(
        cls, rows: Sequence[tokens.Sequence], tokenizer: ChatTokenizer, least_chance: float, prefix_length: int = 0
    ) -> Self:
        drafts = cls(tokenizer, least_chance)
        answers = list(answers_in(rows))
        shareable = Shareable(answers, tokenizer, prefix_length)
        if shareable.labels:
            drafts.labels = LabelGuess.learn(answers, shareable.labels, prefix_length)
        following = defaultdict[tuple[int, ...], Counter[int]](Counter)
        sharing_rows = defaultdict[tuple[tuple[int, ...], int], set[int]](set)
        tries = [0] * _MATCH
        hits = [0] * _MATCH
        for answer in answers:
            text = _Text(drafts, answer.prompt)
            shared_run = 1  # how many of the last tokens may be shared, with the mark of the start
            for token, may_share in zip(answer.tokens, shareable.flags(answer), strict=True):
                for context in (each for each in text.contexts([]) if len(each) <= shared_run):
                    following[context][token] += 1
                    if may_share:
                        sharing_rows[context, token].add(answer.row)
                if copied := text.copied([]):
                    guess, matched = copied
                    tries[matched - 1] += 1
                    hits[matched - 1] += guess == token
                text.add(token)
                shared_run = shared_run + 1 if may_share else 0
        for context in sorted(following, key=lambda each: (following[each].total(), each), reverse=True):
            ((token, count),) = following[context].most_common(1)
            if len(sharing_rows[context, token]) >= FEWEST_SHARING_ROWS and len(drafts.table) < _MOST_ENTRIES:
                drafts.table[context] = token, round(count / (following[context].total() + 1), 3)
        drafts.copying = [round(hit / (tried + 1), 3) for hit, tried in zip(hits, tries, strict=True)]
        return drafts

    @classmethod
    def load(cls, folder: Path, tokenizer: ChatTokenizer) -> Self:
        stored = read_json(folder / DRAFTS_FILE)
        drafts = cls(tokenizer, stored["least_chance"])
        drafts.table = {tuple(context): (token, chance) for context, token, chance in stored["table"]}
        drafts.copying = stored["copying"]
        if stored.get("labels"):
            drafts.labels = LabelGuess.from_json(stored["labels"])
        return drafts

    def save(self, folder: Path) -> None:
        table = [[context, *guess] for context, guess in self.table.items()]
        stored = {"least_chance": self.least_chance, "copying": self.copying, "table": table}
        labels = self.labels and self.labels.to_json()
        write_json(folder / DRAFTS_FILE, stored | {"labels": labels, SHAREABLE: True})

    def word(self, token: int) -> str:
        """A token without the mark of a space before it, which a copied value loses after an opening quote."""
        text = self._tokenizer.backend.id_to_token(token) or ""
        return text.lstrip("Ġ▁") or text


class _Text:
    """A prompt and its reply so far, indexed by each run of up to _MATCH words."""

    def __init__(self, drafts: Drafts, prompt: Sequence[int]) -> None:
        self._word, self._answer, self._words = drafts.word, [_START], list[str]()
        self._next: dict[tuple[str, ...], int] = {}
        for token in prompt:
            self._index(token)

    def add(self, token: int) -> None:
        self._answer.append(token)
        self._index(token)

    def written(self, draft: list[int]) -> tuple[int, ...]:
        return (*self._answer[1:], *draft)

    def contexts(self, draft: list[int]) -> list[tuple[int, ...]]:
        """The reply's last tokens, from the most to the fewest."""
        last = (self._answer[-_CONTEXT:] + draft)[-_CONTEXT:]
        return [tuple(last[start:]) for start in range(len(last))]

    def copied(self, draft: list[int]) -> tuple[int, int] | None:
        """What followed the longest earlier match of the last words, and that match's length."""
        last = [*self._words[-_MATCH:], *map(self._word, draft[-_MATCH:])][-_MATCH:]
        runs = (tuple(last[start:]) for start in range(len(last)))
        return next(((self._next[run], len(run)) for run in runs if run in self._next), None)

    def _index(self, token: int) -> None:
        for length in range(1, _MATCH + 1):
            self._next[tuple(self._words[-length:])] = token
        self._words.append(self._word(token))


class Drafter:
    """The drafts for one reply. They shorten, and then stop, where fewer tokens are kept than the table expects."""

    def __init__(self, drafts: Drafts, prompt: Sequence[int]) -> None:
        self._drafts, self._text = drafts, _Text(drafts, prompt)
        self._labels = drafts.labels.chances(prompt) if drafts.labels else {}
        self._kept = self._expected = float(_TRUST)

    def add(self, token: int) -> None:
        if guess := self._guess([]):
            self._kept, self._expected = self._kept + (guess[0] == token), self._expected + guess[1]
        self._text.add(token)

    def draft(self, most: int) -> list[int]:
        draft, chance, trust = list[int](), 1.0, min(1, self._kept / self._expected)
        while len(draft) < min(most, _LONGEST_DRAFT) and (guess := self._guess(draft)):
            chance *= guess[1] * trust
            if chance < self._drafts.least_chance or guess[0] in self._drafts.stop_ids:
                break
            draft.append(guess[0])
        return draft

    def _guess(self, draft: list[int]) -> Guess | None:
        if self._labels and (guess := next_token(self._labels, self._text.written(draft))):
            return guess
        table = self._drafts.table
        guesses = [table[context] for context in self._text.contexts(draft) if context in table][:1]
        if copied := self._text.copied(draft):
            guesses.append((copied[0], self._drafts.copying[copied[1] - 1]))
        return max(guesses, key=lambda guess: guess[1], default=None)
