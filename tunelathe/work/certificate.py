"""How a version turns what it knows of a reply into a confidence, and below which confidence it defers."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

Evidence = Sequence[float]
"""Three numbers that speak for a reply. The first is its own log-odds, and each is higher for a surer reply.

A generator's may have a fourth, its request's familiarity. That scales the confidence, and is not fitted, since no
validation row is a stray request.
"""

CERTIFICATE_FILE = "certificate.json"
"""Beside a trained classifier."""
OWN_ODDS = (1.0, 0.0, 0.0)


class Certificate(BaseModel):
    """Unfitted, it gives the model's own probability of its reply."""

    weights: tuple[float, ...] = OWN_ODDS
    bias: float = 0
    max_error: float | None = None
    """None for a version that never defers."""
    threshold: float | None = None
    """None beside a `max_error` defers everything."""

    def confidence(self, evidence: Evidence | None, *, is_whole: bool = True) -> float | None:
        """The chance that a reply is right. One that was cut off never is."""
        if evidence is None:
            return None
        fitted, unfitted = evidence[: len(self.weights)], evidence[len(self.weights) :]
        log_odds = self.bias + sum(weight * value for weight, value in zip(self.weights, fitted, strict=True))
        return math.prod(unfitted) * (1 + math.tanh(log_odds / 2)) / 2 if is_whole else 0.0

    def defers(self, confidence: float | None) -> bool:
        if self.max_error is None:
            return False
        return self.threshold is None or confidence is None or confidence < self.threshold
