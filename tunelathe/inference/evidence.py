"""What speaks for a reply, from its tokens' probabilities or from a classifier's logits."""

import math
from collections.abc import Sequence

import numpy as np

from tunelathe.work.certificate import Evidence

_SUREST = 1e-6
"""Float32 tells no smaller doubts apart."""


def token_evidence(logprobs: Sequence[float]) -> Evidence | None:
    """The odds of the whole reply and of its weakest token, and how short it is. The stop token counts too."""
    if not logprobs:
        return None
    whole, weakest = _log_odds(np.array([sum(logprobs), min(logprobs)])).tolist()
    return [whole, weakest, -math.log(len(logprobs))]


def label_evidence(logits: np.ndarray, *, are_tags: bool) -> np.ndarray:
    """For each row: its reply's odds, how far it is from another reply, and the highest logit.

    That last is how near the text lies to any label's rows, so it is low for a request unlike them all.
    """
    logits = logits.astype(np.float64)
    highest = logits.max(1)
    if are_tags:
        logprob = -np.logaddexp(0, -np.abs(logits)).sum(1)
        gap = np.abs(logits).min(1)
    else:
        logprob = -np.log(np.exp(logits - highest[:, None]).sum(1))
        gap = highest - np.partition(logits, -2, axis=1)[:, -2]
    return np.stack([_log_odds(logprob), gap, highest], axis=1)


def _log_odds(logprobs: np.ndarray) -> np.ndarray:
    log_odds: np.ndarray = np.maximum(logprobs, -100) - np.log(np.maximum(-np.expm1(logprobs), _SUREST))
    return log_odds
