"""How each token of a reply is picked, and the picking itself for the runtimes whose logits we hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunelathe.data.constraint import Constraint
from tunelathe.inference.grammars import Grammars, Matcher


@dataclass(frozen=True)
class Sampling:
    """How each token is picked. At temperature 0 it is the likeliest."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    """0 for no limit."""
    seed: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Any of the session's `sampling_options`."""
    ignores_stop: bool = False
    """Whether a batch session writes on past any stop token, as it does when it is timed."""
    constraint: Constraint | None = None
    top_logprobs: int = 0
    """How many of the likeliest tokens are told with each one that is picked."""


GREEDY = Sampling()


@dataclass(frozen=True)
class Token:
    """A token that was picked. Its probabilities are the model's own, before any temperature or constraint."""

    id: int
    logprob: float
    likeliest: tuple[tuple[int, float], ...] = ()


class Picker:
    """Picks the tokens of one reply."""

    def __init__(self, sampling: Sampling, grammars: Grammars) -> None:
        self._sampling = sampling
        self._grammars = grammars
        self._matcher: Matcher | None = None
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def __call__(self, logits: np.ndarray) -> Token:
        best = int(logits.argmax())
        total = logits[best] + np.log(np.exp(logits - logits[best]).sum())
        picked = self._picked(logits, best)
        count = min(self._sampling.top_logprobs, len(logits))
        likeliest = np.argpartition(-logits, count - 1)[:count].tolist() if count else []
        told = sorted(((token, float(logits[token] - total)) for token in likeliest), key=lambda pair: -pair[1])
        return Token(picked, float(logits[picked] - total), tuple(told))

    def matcher(self, vocabulary: int) -> Matcher | None:
        """What follows the reply through its constraint, if it has one."""
        if self._matcher is None and self._sampling.constraint:
            self._matcher = self._grammars.matcher(self._sampling.constraint, vocabulary)
        return self._matcher

    def _picked(self, logits: np.ndarray, best: int) -> int:
        sampling = self._sampling
        matcher = self.matcher(len(logits))
        if matcher is None:
            return self._drawn(logits) if sampling.temperature else best
        if sampling.temperature:
            token = self._drawn(matcher.masked(logits))
        else:
            token = best if matcher.allows(best) else int(matcher.masked(logits).argmax())
        matcher.add(token)
        return token

    def _drawn(self, logits: np.ndarray) -> int:
        sampling = self._sampling
        order = np.argsort(-logits)[: sampling.top_k or None]
        totals = np.exp((logits[order] - logits.max()).astype(np.float64) / sampling.temperature).cumsum()
        nucleus = totals[np.searchsorted(totals, sampling.top_p * totals[-1])]
        return int(order[np.searchsorted(totals, self._random.random() * nucleus)])
