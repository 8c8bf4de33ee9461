"""How one reply is scored against its reference, from 0 to 1."""

from collections.abc import Callable

from tunelathe.recipe.benchmark import Metric


def exact_match(reply: str, reference: str) -> float:
    """Only white space at either end is forgiven."""
    return float(reply.strip() == reference.strip())


METRICS: dict[Metric, Callable[[str, str], float]] = {"exact_match": exact_match}
