"""How sure a mean score is, and how sure the difference between two models on the same rows."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.959964  # 95%, two-sided
_ONE_SIDED_Z = 1.644854
_RESAMPLES = 2000
_MOST_ROWS = 10**7


def share_interval(share: float, rows: int) -> list[float]:
    """Wilson's 95% interval."""
    prior = _Z**2 / rows
    centre, spread = share + prior / 2, math.sqrt(prior * (share * (1 - share) + prior / 4))
    return [max(0.0, round((centre + side * spread) / (1 + prior), 12)) for side in (-1, 1)]


def mean_interval(scores: Sequence[float]) -> list[float]:
    """The 95% interval of the mean of scores between 0 and 1.

    It is Wilson's for scores that are right or wrong, or all alike, of which resampling would be too certain.
    Otherwise it is a percentile bootstrap, seeded so that a stored figure can be made again.
    """
    if set(scores) <= {0, 1} or len(set(scores)) == 1:
        return share_interval(math.fsum(scores) / len(scores), len(scores))
    import numpy as np

    values, generator = np.array(scores), np.random.RandomState(0)
    means = [values[generator.randint(len(values), size=len(values))].mean() for _ in range(_RESAMPLES)]
    return [float(bound) for bound in np.percentile(means, [2.5, 97.5]).clip(0, 1)]


@dataclass(frozen=True)
class Difference:
    """The mean difference of paired scores between 0 and 1.

    A bootstrap would be certain of three rows that happen to agree. This interval, Agresti and Min's (2005), counts
    half a win, half a loss and a tie beside the real rows, so it stays wide until there are enough.
    """

    rows: int
    mean: float
    mean_square: float

    @classmethod
    def of(cls, differences: Sequence[float]) -> "Difference":
        rows = len(differences)
        return cls(rows, math.fsum(differences) / rows, math.fsum(each * each for each in differences) / rows)

    def interval(self, rows: int | None = None, *, one_sided: bool = False) -> tuple[float, float]:
        """The 95% interval. With `one_sided` it is each end by itself that holds at 95%."""
        z = _ONE_SIDED_Z if one_sided else _Z
        rows = rows or self.rows
        centre = rows * self.mean / (rows + 2)
        spread = z * math.sqrt(((rows * self.mean_square + 1) / (rows + 2) - centre**2) / (rows + 2))
        return max(-1.0, centre - spread), min(1.0, centre + spread)

    def rows_to_clear(self, bound: float, *, one_sided: bool = False) -> int | None:
        """How many rows like these would put the whole interval on the mean's side of `bound`, if any number would."""

        def is_clear(rows: int) -> bool:
            low, high = self.interval(rows, one_sided=one_sided)
            return low > bound if self.mean > bound else high < bound

        counts = range(self.rows, _MOST_ROWS)
        index = bisect.bisect_left(counts, True, key=is_clear)
        return counts[index] if index < len(counts) else None
