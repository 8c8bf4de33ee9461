"""Judges whether a candidate has fallen behind a version that was released before it."""

from collections.abc import Sequence

from tunelathe.gate.comparison import Comparison, points, telling
from tunelathe.metrics.prediction import Pair
from tunelathe.pipeline.verdict import Finding

MORE_ROWS = "Add rows to data.eval, or raise data.holdout."


def regression_findings(
    pairs: Sequence[Pair], metric: str, rival: str, margin: float, *, strict: bool = False
) -> list[Finding]:
    """One finding by the metric, and a second by chrF where the first could not have told a loss.

    Which few texts match exactly is luck, so a clear gain by chrF overrules that.
    """
    comparison = Comparison.of(pairs, metric)
    if comparison is None:
        text = f"{rival} has no {metric} score on today's rows, so a regression cannot be ruled out."
        return [Finding(rule="no_regression", passed=False, undecided=True, text=text)]
    finding = _within_margin(comparison, rival, margin, strict=strict)
    by_text = telling(pairs, metric)
    if not (by_text and by_text.in_place_of):
        return [finding]
    second = _within_margin(by_text, rival, margin, strict=strict)
    if finding.passed:
        return [finding, second]
    return [second] if metric == "exact_match" and by_text.is_proven_better else [finding]


def _within_margin(comparison: Comparison, rival: str, margin: float, *, strict: bool) -> Finding:
    """Pass what is proven to be within the margin and, unless `strict`, what is likely to be no worse at all.

    Proof alone would refuse most retrains that are just as good, unless there are many hundreds of rows.
    """
    difference = comparison.difference
    low, high = difference.interval(one_sided=not strict)
    is_proven = low > -margin
    is_likely = not strict and (comparison.is_ahead or comparison.loses_nothing)
    is_worse = high < -margin
    allowed = f"the margin of {points(margin)}"
    figures = comparison.figures
    figures.rows_needed = None
    if low > 0:
        found = "That gain is more than chance."
    elif is_proven:
        found = f"That rules out a loss of more than {allowed}."
    elif is_likely:
        found = f"So it is likely to be as good, but that is not proven: it could still be {points(-low)} worse."
    elif is_worse:
        found = f"That is worse by more than {allowed}."
    else:
        figures.rows_needed = difference.rows_to_clear(-margin, one_sided=not strict)
        found = f"These are too few rows to tell whether that is within {allowed}"
        if figures.rows_needed:
            found += f"; about {figures.rows_needed:,} would do. {MORE_ROWS}"
        else:
            found += ", and it is so near the margin that more would hardly help. Raise gate.margin to accept it."
    passed = is_proven or is_likely
    text = f"{comparison.described(rival)} {found}"
    return Finding(rule="no_regression", passed=passed, undecided=not (passed or is_worse), text=text, figures=figures)


def becomes_reference(pairs: Sequence[Pair], metric: str) -> bool:
    """Whether a promoted candidate takes the reference's place: it is proven better, or the two cannot be compared."""
    comparison = telling(pairs, metric)
    return comparison is None or comparison.is_proven_better
