"""The prompts that a training samples replies to, and the groups of rewarded replies that it learns from."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunelathe.data import tokens
from tunelathe.data.predictions import COLUMNS, stream_rows

_LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class Prompt:
    case: tokens.Case
    columns: dict[str, Any]
    """The row as its file has it."""
    place: str
    """How a message names the row."""


@dataclass(frozen=True)
class SampledReply:
    prompt: Prompt
    token_ids: list[int]
    """Without the stop token."""


Rewarder = Callable[[Sequence[SampledReply]], list[float | None]]
"""Gives each reply its reward, or None where no metric applies."""


class Prompts:
    def __init__(self, rows: Path, columns: Path, place_of: Callable[[int], str]) -> None:
        self._cases = tokens.read_cases(rows)
        self._columns = list(stream_rows(columns / COLUMNS))
        self._place_of = place_of

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, number: int) -> Prompt:
        return Prompt(self._cases[number], self._columns[number], self._place_of(number))


@dataclass(frozen=True)
class Group:
    """One prompt's replies."""

    prompt_ids: list[int]
    replies: list[list[int]]
    """Each with its stop token, unless it was cut off."""
    rewards: list[float | None]

    @property
    def counted(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    @property
    def differs(self) -> bool:
        return len(set(self.counted)) > 1

    @functools.cached_property
    def advantages(self) -> list[float]:
        """Each reply's reward less the group's mean, over the group's deviation. It is 0 for one that has none."""
        if not self.differs:
            return [0.0] * len(self.replies)
        mean = statistics.fmean(self.counted)
        deviation = statistics.stdev(self.counted) + _LEAST_DEVIATION
        return [0.0 if reward is None else (reward - mean) / deviation for reward in self.rewards]

    @property
    def sequences(self) -> list[tokens.Sequence]:
        given = [False] * len(self.prompt_ids)
        return [tokens.Sequence(self.prompt_ids + reply, given + [True] * len(reply)) for reply in self.replies]
