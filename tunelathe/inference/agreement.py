"""How closely one model's next-token predictions follow another's."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tunelathe.inference.session import NextTokens

_SMALLEST_REST = 1e-7  # a server's probabilities are float32, so their sum is no more exact than this


def agreement(pairs: Iterable[tuple[NextTokens, NextTokens]]) -> dict[str, Any]:
    """Over pairs of expected and actual: the share of equal choices, and the mean KL divergence in nats or None."""
    same: list[bool] = []
    divergences: list[float] = []
    for expected, actual in pairs:
        same += [one == other for one, other in zip(expected.best, actual.best, strict=True)]
        if actual.log_probabilities is not None:
            divergences += _divergences(expected.log_probabilities, actual.log_probabilities)
    return {"top1": float(np.mean(same)), "kl": float(np.mean(divergences)) if divergences else None}


def _divergences(expected: Any, actual: Any) -> list[float]:
    """The KL divergence at each place.

    Tokens that `actual` leaves out count as one, which can only lower the result.
    """
    padded = np.full(expected.shape, np.nan)
    padded[:, : actual.shape[1]] = actual[:, : expected.shape[1]]
    known = ~np.isnan(padded)
    rest = np.where(known, 0, np.exp(expected)).sum(-1)
    actual_rest = np.maximum(1 - np.nansum(np.exp(padded), axis=-1), _SMALLEST_REST)
    of_known = np.where(known, np.exp(expected) * (expected - padded), 0).sum(-1)
    of_rest = rest * np.log(np.maximum(rest, _SMALLEST_REST) / actual_rest)
    return list(np.maximum(of_known + of_rest, 0))
