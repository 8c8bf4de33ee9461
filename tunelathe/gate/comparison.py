"""Sets two models side by side on the same rows, and says how sure their difference is."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tunelathe.intervals import Difference
from tunelathe.metrics.built_in import METRICS, Answer
from tunelathe.metrics.prediction import Pair, Prediction, paired_values
from tunelathe.pipeline.verdict import FindingFigures

ROUNDING = 1e-9
_NEXT_TO_NOTHING = 0.1


@dataclass(frozen=True)
class Comparison:
    """Ours is the candidate's side."""

    metric: str
    ours: float
    theirs: float
    better_rows: int
    worse_rows: int
    difference: Difference
    in_place_of: str | None = None
    """The metric that was asked for, where it was blind."""

    @classmethod
    def of(cls, pairs: Sequence[Pair], metric: str) -> Self | None:
        """None if no row has a score on both sides."""
        values = paired_values(pairs, metric)
        if not values:
            return None
        ours, theirs = map(statistics.fmean, zip(*values, strict=True))
        scores = ((one.scores.get(metric), other.scores.get(metric)) for one, other in pairs)
        gains = [one - other for one, other in scores if one is not None and other is not None]
        better = sum(gain > ROUNDING for gain in gains)
        worse = sum(gain < -ROUNDING for gain in gains)
        return cls(metric, ours, theirs, better, worse, Difference.of([one - other for one, other in values]))

    @property
    def is_ahead(self) -> bool:
        return self.difference.mean > ROUNDING

    @property
    def loses_nothing(self) -> bool:
        return not self.worse_rows and self.difference.mean > -ROUNDING

    @property
    def is_proven_better(self) -> bool:
        return self.difference.interval(one_sided=True)[0] > 0

    @property
    def is_proven_worse(self) -> bool:
        return self.difference.interval()[1] < 0

    @property
    def is_blind(self) -> bool:
        """Whether the metric gives too little to tell them apart, as exact_match does on free text."""
        return self.theirs <= _NEXT_TO_NOTHING and not (self.is_proven_better or self.is_proven_worse)

    @property
    def figures(self) -> FindingFigures:
        interval = list(self.difference.interval())
        return FindingFigures(value=self.ours, rival=self.theirs, interval=interval, rows=self.difference.rows)

    def described(self, rival: str) -> str:
        """What was compared, and what was found."""
        blind = self.in_place_of
        reason = f"Both score so little by {blind} that it cannot tell them apart. " if blind else ""
        return reason + (
            f"{self.metric} is {self.ours:.1%} against {self.theirs:.1%} for {rival} on {self.difference.rows:,} rows: "
            f"better on {self.better_rows:,}, and worse on {self.worse_rows:,}."
        )


def rescored(pairs: Sequence[Pair], metric: str) -> list[Pair]:
    """The pairs with a score by a built-in metric of their text, which the run need not have asked for."""

    def scored(row: Prediction) -> Prediction:
        if metric in row.scores or row.compared is None:
            return row
        score = METRICS[metric](Answer(row.compared.reply), Answer(row.compared.answer))
        return row.model_copy(update={"scores": row.scores | {metric: score}})

    return [(scored(ours), scored(theirs)) for ours, theirs in pairs]


def telling(pairs: Sequence[Pair], metric: str) -> Comparison | None:
    """The comparison by the metric, or by chrF where the metric cannot tell the two apart."""
    comparison = Comparison.of(pairs, metric)
    if comparison is None or not comparison.is_blind or metric == "chrf":
        return comparison
    by_text = Comparison.of(rescored(pairs, "chrf"), "chrf")
    return replace(by_text, in_place_of=metric) if by_text else comparison


def points(share: float) -> str:
    number = f"{round(100 * share, 1):g}"
    return f"{number} point{'' if number == '1' else 's'}"
