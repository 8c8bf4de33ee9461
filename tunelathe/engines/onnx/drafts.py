"""Guesses a reply's next tokens, from the training answers and from the prompt, so that one pass can check several.

The table is fixed when the engine is built, and a request adds only its own tokens, so none learns from another.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tunelathe.engines.onnx.labels import LabelGuesser
from tunelathe.files import read_json, write_json

if TYPE_CHECKING:
    from tunelathe.data import tokens
    from tunelathe.models.tokenizer import ChatTokenizer

DRAFTS_FILE = "drafts.json"
_START = -1
_CONTEXT, _MATCH = 4, 3
_LONGEST_DRAFT = 16
_MOST_ENTRIES = 50_000
_TRUST = 2  # how many tokens' worth of evidence the table's own chances count for

Guess = tuple[int, float]
"""A token, and the chance that it comes next."""


class Drafts:
    def __init__(self, tokenizer: "ChatTokenizer", least_chance: float) -> None:
        self.least_chance = least_chance
        """A token that is less likely to be kept costs more time than it saves."""
        self.table: dict[tuple[int, ...], Guess] = {}
        """By the answer's last few tokens."""
        self.copying = [0.0] * _MATCH
        """The chance that a reply goes on as earlier text did, by how many of its last tokens that text matches."""
        self.labels = LabelGuesser()
        self.shared_tokens = 0
        """How many tokens prompts begin with alike. A system prompt names every label, and so tells of none."""
        self.stop_ids = tokenizer.stop_ids
        self._tokenizer = tokenizer

    @classmethod
    def learn(
        cls, rows: Sequence["tokens.Sequence"], tokenizer: "ChatTokenizer", least_chance: float, shared_tokens: int = 0
    ) -> Self:
        drafts, following = cls(tokenizer, least_chance), defaultdict[tuple[int, ...], Counter[int]](Counter)
        tries, hits = [0] * _MATCH, [0] * _MATCH
        answered = list(itertools.chain.from_iterable(map(_answers, rows)))
        for prompt, answer in answered:
            text = _Text(drafts, prompt)
            for token in answer:
                for context in text.contexts([]):
                    following[context][token] += 1
                if copied := text.copied([]):
                    tries[copied[1] - 1] += 1
                    hits[copied[1] - 1] += copied[0] == token
                text.add(token)
        # What one answer alone holds is neither evidence nor ours to ship.
        usual = [(counts.total(), context, *counts.most_common(1)[0]) for context, counts in following.items()]
        usual = sorted((each for each in usual if each[3] > 1), reverse=True)[:_MOST_ENTRIES]
        drafts.table = {context: (token, round(count / (total + 1), 3)) for total, context, token, count in usual}
        drafts.copying = [round(hit / (tried + 1), 3) for hit, tried in zip(hits, tries, strict=True)]
        drafts.shared_tokens = shared_tokens
        drafts.labels = LabelGuesser.learn((drafts.own_words(prompt), tuple(answer)) for prompt, answer in answered)
        return drafts

    @classmethod
    def load(cls, folder: Path, tokenizer: "ChatTokenizer") -> Self:
        stored = read_json(folder / DRAFTS_FILE)
        drafts = cls(tokenizer, stored["least_chance"])
        drafts.table = {tuple(context): (token, chance) for context, token, chance in stored["table"]}
        drafts.copying = stored["copying"]
        drafts.labels, drafts.shared_tokens = LabelGuesser(**stored.get("labels", {})), stored.get("shared_tokens", 0)
        return drafts

    def save(self, folder: Path) -> None:
        table = [[context, *guess] for context, guess in self.table.items()]
        stored = {"least_chance": self.least_chance, "copying": self.copying, "table": table}
        labels = {"labels": dataclasses.asdict(self.labels), "shared_tokens": self.shared_tokens}
        write_json(folder / DRAFTS_FILE, stored | labels)

    def own_words(self, prompt: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.word(token).lower() for token in prompt[self.shared_tokens :])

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
        self._kept = self._expected = float(_TRUST)
        self._label = drafts.labels.guess(drafts.own_words(prompt))
        """What is left of the guessed label, while the reply follows it."""

    def add(self, token: int) -> None:
        if guess := self._guess([]):
            self._kept, self._expected = self._kept + (guess[0] == token), self._expected + guess[1]
        self._label = self._label[1:] if self._label[:1] == [token] else []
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
        table = self._drafts.table
        guesses = [table[context] for context in self._text.contexts(draft) if context in table][:1]
        if copied := self._text.copied(draft):
            guesses.append((copied[0], self._drafts.copying[copied[1] - 1]))
        if len(draft) < len(self._label) and self._label[: len(draft)] == draft:
            guesses.append((self._label[len(draft)], self._drafts.labels.chance))
        return max(guesses, key=lambda guess: guess[1], default=None)


def _answers(row: "tokens.Sequence") -> Iterator[tuple[list[int], list[int]]]:
    """Each trained stretch of a row, after all that comes before it."""
    start = 0
    for is_trained, flags in itertools.groupby(row.trained):
        end = start + len(list(flags))
        if is_trained:
            yield row.input_ids[:start], row.input_ids[start:end]
        start = end
