"""Compares a candidate's predictions with an incumbent's, row by row."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tunelathe.gate.limits import ROUNDING
from tunelathe.intervals import Difference
from tunelathe.metrics.built_in import Answer, chrf
from tunelathe.metrics.labels import are_labels
from tunelathe.metrics.prediction import Prediction, distinct_pairs
from tunelathe.pipeline.verdict import Finding, FindingFigures
from tunelathe.privacy import FEWEST_SHARING_ROWS

_NEXT_TO_NOTHING = 0.1


def comparisons(
    metric: str, margin: float, incumbent: str, ours: Sequence[Prediction], theirs: Sequence[Prediction]
) -> list[Finding]:
    """Compare two models' predictions for the same rows. A repeated row is no new evidence, so it counts once."""
    distinct = distinct_pairs(ours, theirs)

    def compared(name: str, score: Callable[[Prediction], float | None]) -> Finding:
        return within_margin(name, margin, incumbent, *([score(pair[side]) for pair in distinct] for side in (0, 1)))

    finding = compared(metric, lambda row: row.scores.get(metric))
    if distinct and (repeats := len(ours) - len(distinct)):
        finding.text += f" {repeats:,} rows that repeat another were not counted."
    lowest_gain, _ = finding.figures.interval or (0, 0)
    is_blind = finding.passed and lowest_gain <= 0 and (finding.figures.rival or 0) <= _NEXT_TO_NOTHING
    if not is_blind or metric == "chrf" or ours[0].compared is None:
        return [finding]
    second = compared("chrf", _chrf_of)
    second.text = f"Both score so little by {metric} that it cannot tell them apart. {second.text}"
    return [finding, second]


def _chrf_of(row: Prediction) -> float | None:
    return chrf(Answer(row.compared.reply), Answer(row.compared.answer)) if row.compared else None


def label_drop(limit: float, incumbent: str, ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> Finding:
    """Refuse a version if some label's recall falls by more than the limit, on too many rows for that to be chance."""
    pairs = [(one.label_pair, other.label_pair) for one, other in distinct_pairs(ours, theirs)]
    if not (pairs and are_labels([row.label_pair[0] for row in ours])):
        cause = "The held-out answers are no closed set of labels" if pairs else f"{incumbent} was not scored"
        return Finding(rule="max_label_drop", passed=False, text=f"{cause}, so gate.max_label_drop fails.")
    hits = defaultdict[str, list[tuple[bool, bool]]](list)
    for (answer, reply), (their_answer, their_reply) in pairs:
        hits[their_answer].append((reply == answer, their_reply == their_answer))
    lost, unsure = dict[str, str](), dict[str, str]()
    for label, rows in sorted(hits.items()):
        difference = Difference.of([new - old for new, old in rows])
        if -difference.mean > limit + ROUNDING:
            new, old = map(sum, zip(*rows, strict=True))
            (lost if difference.interval()[1] < 0 else unsure)[label] = f"from {old} to {new} of {len(rows)}"
    allowed = f"the {100 * limit:g} points of gate.max_label_drop against {incumbent}"

    def worded(unnamed: Collection[str]) -> str:
        def listed(falls: dict[str, str]) -> str:
            return ", ".join(f"{'a rare label' if each in unnamed else each} {fall}" for each, fall in falls.items())

        if lost:
            text = f"Recall falls by more than {allowed}: {listed(lost)} rows right."
        else:
            text = f"No label's recall is shown to fall by more than {allowed}."
        if unsure:
            text += f" These fall further, on too few rows to tell it from chance: {listed(unsure)}."
        return text

    rare = {label for label in lost | unsure if len(hits[label]) < FEWEST_SHARING_ROWS}
    figures = FindingFigures(limit=limit, lost=list(lost), unsure=list(unsure))
    outline = worded(rare) if rare else None
    return Finding(rule="max_label_drop", passed=not lost, text=worded(()), figures=figures, outline=outline)


def within_margin(
    metric: str, margin: float, incumbent: str, ours: Sequence[float | None], theirs: Sequence[float | None]
) -> Finding:
    """Judge whether our scores are within the margin of theirs.

    The two lists are scores on the same rows, in the same order.
    """
    rows = zip(ours, theirs, strict=True) if ours and theirs else ()
    pairs = [(one, other) for one, other in rows if one is not None and other is not None]
    if not pairs:
        text = f"{incumbent} has no {metric} score on today's rows, so a regression cannot be ruled out."
        return Finding(rule="no_regression", passed=False, text=text)
    difference = Difference.of([one - other for one, other in pairs])
    low, high = difference.interval()
    new = sum(one for one, _ in pairs) / len(pairs)
    old = sum(other for _, other in pairs) / len(pairs)
    passed = low > -margin
    needed = None
    text = (
        f"{metric} is {new:.1%} against {old:.1%} for {incumbent} on {len(pairs):,} rows: {100 * difference.mean:+.1f} "
        f"points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}. "
    )
    allowed = f"the margin of {100 * margin:g} points"
    if passed:
        text += f"That rules out a loss of more than {allowed}."
    elif high < -margin:
        text += f"That is worse by more than {allowed}."
    elif difference.mean < -margin:
        needed = difference.rows_to_clear(-margin)
        text += f"A loss of more than {allowed} cannot be ruled out"
        text += f"; about {needed:,} rows like these would settle it." if needed else "."
    elif needed := difference.rows_to_clear(-margin):
        text += f"These are too few rows to tell whether that is within {allowed}; about {needed:,} would do."
    else:
        text += f"No number of rows like these would show that to be within {allowed}. Raise gate.margin."
    figures = FindingFigures(value=new, rival=old, interval=[low, high], rows=len(pairs), rows_needed=needed)
    return Finding(rule="no_regression", passed=passed, text=text, figures=figures)
