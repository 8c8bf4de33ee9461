"""What a session and its batcher send each other."""

from dataclasses import dataclass, field

import numpy as np

from tunelathe.inference.sampling import GREEDY, Sampling, Token


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    steps: int
    """The most tokens to write."""
    sampling: Sampling = GREEDY
    answer: list[int] | None = None
    """If given, nothing is written, and the result is the logits at each of this answer's places."""


@dataclass(frozen=True)
class Step:
    """What one pass did for a request."""

    tokens: list[Token] = field(default_factory=list)
    is_last: bool = True
    logits: np.ndarray | None = None
    error: Exception | None = None
