"""How like a generator's training prompts a request is, by its words. A model can be sure of a reply to anything."""

import heapq
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Self

import numpy as np

from tunelathe.data.example import Example
from tunelathe.files import read_json, write_json
from tunelathe.privacy import FEWEST_SHARING_ROWS

FAMILIARITY_FILE = "familiarity.json"
"""Beside the constraint. It has each word only as a hash, but a dictionary would give the prompts' words back."""
_WORD = re.compile(r"[^\W\u0e00-\u109f\u2e80-\u9fff]+|\w")
"""In scripts that have no spaces, each character counts as a word."""
_MOST_PROMPTS = 2000
_FEWEST_PROMPTS = 100
_MOST_CHARACTERS = 2000
_NEIGHBOURS = 10
_UNUSUAL_SHARE = 0.03
_STEEPNESS = 8


class Familiarity:
    """A prompt's nearness is its mean cosine to its nearest training prompts, with rare words weighing most."""

    def __init__(self, prompts: list[list[int]], floor: float = 0) -> None:
        """`floor` is the nearness that all but the most unusual training prompts have to the others."""
        self._prompts = prompts
        self._floor = floor
        holders = defaultdict(list)
        for number, words in enumerate(prompts):
            for word in words:
                holders[word].append(number)
        self._holders = {word: np.array(numbers) for word, numbers in holders.items()}
        self._lengths = np.array([self._length(words, 0) for words in prompts])

    @classmethod
    def learned(cls, prompts: list[list[int]]) -> Self:
        unmeasured = cls(prompts)
        nearness = [unmeasured._nearness(words, number) for number, words in enumerate(prompts)]
        return cls(prompts, round(float(np.quantile(nearness, _UNUSUAL_SHARE)), 6))

    def __call__(self, question: str) -> float:
        """1 for a usual request, and towards 0 for one that is less near than the floor."""
        return _scale(self._nearness(_words(question)), self._floor)

    def shareable(self) -> "SharedWords":
        return SharedWords.learned(self._prompts)

    def _nearness(self, words: list[int], own_number: int | None = None) -> float:
        """A training prompt is measured as if it were new."""
        own = int(own_number is not None)
        products = np.zeros(len(self._prompts))
        for word in filter(self._holders.__contains__, words):
            products[self._holders[word]] += self._weight(word, own) * self._weight(word, 0)
        if own_number is not None:
            products[own_number] = 0
        cosines = products / (self._lengths * self._length(words, own))
        return float(np.partition(cosines, -_NEIGHBOURS)[-_NEIGHBOURS:].mean())

    def _weight(self, word: int, own: int) -> float:
        holders = len(self._holders.get(word, ())) - own
        return 1 + math.log((1 + len(self._prompts)) / (1 + holders))

    def _length(self, words: list[int], own: int) -> float:
        return math.hypot(*(self._weight(word, own) for word in words)) or 1

    def save(self, folder: Path) -> None:
        write_json(folder / FAMILIARITY_FILE, {"floor": self._floor, "prompts": self._prompts})


class SharedWords:
    """An export's familiarity. It knows only the words that many prompts share, and not which came together.

    A request's nearness is the share of its words that are among them.
    """

    def __init__(self, words: Iterable[int], floor: float) -> None:
        self._words = frozenset(words)
        self._floor = floor

    @classmethod
    def learned(cls, prompts: list[list[int]]) -> Self:
        holders = Counter(word for words in prompts for word in words)
        shared = {word for word, count in holders.items() if count >= FEWEST_SHARING_ROWS}
        by_others = {word for word in shared if holders[word] > FEWEST_SHARING_ROWS}  # as if each prompt were new
        nearness = [_share_in(by_others, words) for words in prompts]
        return cls(shared, float(np.quantile(nearness, _UNUSUAL_SHARE, method="lower")))

    def __call__(self, question: str) -> float:
        return _scale(_share_in(self._words, _words(question)), self._floor)

    def shareable(self) -> Self:
        return self

    def save(self, folder: Path) -> None:
        write_json(folder / FAMILIARITY_FILE, {"floor": self._floor, "words": sorted(self._words)})


AnyFamiliarity = Familiarity | SharedWords


class FamiliarityFinder:
    """Keeps a sample of the training prompts: those whose last question has the lowest hash."""

    def __init__(self) -> None:
        self._ranked: list[int] = []
        self._questions: dict[int, str] = {}

    def add(self, example: Example) -> None:
        for question in example.prompts[-1:]:
            key = _key(question)
            if key not in self._questions:
                self._questions[key] = question[:_MOST_CHARACTERS]
                heapq.heappush(self._ranked, key)
            if len(self._ranked) > _MOST_PROMPTS:
                del self._questions[heapq.heappop(self._ranked)]

    def remove(self, examples: Iterable[Example]) -> None:
        """Take out rows that are to calibrate, and so must be as new to it as any request. Add none afterwards."""
        for example in examples:
            for question in example.prompts[-1:]:
                self._questions.pop(_key(question), None)

    @property
    def familiarity(self) -> Familiarity | None:
        """None if the prompts are too few to show what is usual."""
        prompts = [_words(question) for _, question in sorted(self._questions.items())]
        return Familiarity.learned(prompts) if len(prompts) >= _FEWEST_PROMPTS else None


def read_familiarity(folder: Path) -> AnyFamiliarity | None:
    stored = read_json(folder / FAMILIARITY_FILE)
    if "words" in stored:
        return SharedWords(**stored)
    return Familiarity(**stored) if stored else None


def _scale(nearness: float, floor: float) -> float:
    return 1.0 if nearness >= floor else round((nearness / floor) ** _STEEPNESS, 6)


def _share_in(known: Set[int], words: list[int]) -> float:
    return len(known & set(words)) / max(1, len(words))


def _key(question: str) -> int:
    return -zlib.crc32(question.encode(errors="replace"))


def _words(text: str) -> list[int]:
    return sorted({zlib.crc32(word.encode()) for word in _WORD.findall(text.strip()[:_MOST_CHARACTERS].casefold())})
