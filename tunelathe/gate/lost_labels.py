"""Judges whether a candidate has lost a label, a tag or a JSON field, which its average could hide."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from tunelathe.data.trained_answers import Labels
from tunelathe.gate.comparison import ROUNDING, points
from tunelathe.metrics.prediction import Pair, Prediction, have_tags
from tunelathe.metrics.shifts import Shift, field_shifts, label_shifts
from tunelathe.pipeline.verdict import Finding, FindingFigures
from tunelathe.privacy import FEWEST_SHARING_ROWS

_RULE = "max_label_drop"
_MOST_LISTED = 5
_FEWEST_UNTAUGHT_ROWS = 10
_ACCEPT = "If that is meant, use `tunelathe promote`."


def fall_finding(
    pairs: Sequence[Pair], rival: str, limit: float, *, has_labels: bool, dropped: Collection[str] = ()
) -> Finding | None:
    """Refuse a fall of more than the limit that is beyond chance. None if there are no labels and no fields.

    The fall of a label that was `dropped` from the training rows is never chance.
    """
    shifts = label_shifts(pairs) if has_labels else field_shifts(pairs)
    if not shifts:
        return None
    falls = [shift for shift in shifts if -shift.change > limit + ROUNDING]
    lost = [shift for shift in falls if shift.is_beyond_chance or shift.name in dropped]
    suspects = [shift for shift in falls if shift not in lost and shift.worse_rows > 1]
    unsure = sorted(suspects, key=lambda shift: shift.better_rows - shift.worse_rows)[:_MOST_LISTED]
    noun = "tag" if have_tags(pairs) else "label" if has_labels else "field"
    by_recall = noun == "label"
    allowed = f"by more than the {points(limit)} of gate.max_label_drop against {rival}"

    def worded(name_of: Callable[[Shift], str]) -> str:
        def listed(some: list[Shift]) -> str:
            return _listed([f"{name_of(each)} {_fall(each, by_recall=by_recall)}" for each in some])

        if lost:
            text = f"{'Recall' if by_recall else 'F1'} falls {allowed}, and that is more than chance: {listed(lost)}."
            text += f" Check the training rows of {f'that {noun}' if len(lost) == 1 else f'those {noun}s'}."
        else:
            text = f"No {noun} is shown to fall {allowed}."
        if unsure:
            text += f" These fall further, on too few rows to tell it from chance: {listed(unsure)}."
        return text

    def is_rare(shift: Shift) -> bool:
        return shift.rows < FEWEST_SHARING_ROWS and shift.name not in dropped

    names = [[shift.name for shift in some] for some in (lost, unsure)]
    figures = FindingFigures(limit=limit, lost=names[0], unsure=names[1])
    finding = Finding(rule=_RULE, passed=not lost, text=worded(lambda shift: shift.name), figures=figures)
    if any(map(is_rare, lost + unsure)):
        finding.outline = worded(lambda shift: f"a rare {noun}" if is_rare(shift) else shift.name)
    return finding


def dropped_labels(ours: Labels, theirs: Labels) -> list[str]:
    """The labels that many of a rival's training rows had, and none of ours has."""
    return [label for label, is_common in theirs.items() if ours and is_common and label not in ours]


def dropped_finding(dropped: list[str], rival: str) -> Finding | None:
    """Refuse a training that lacks a label. No score need show it, since the held-out rows may lack it too."""
    if not dropped:
        return None
    text = (
        f"No training row has these labels, which {rival} was trained on, so it would never give them: "
        f"{_listed(dropped)}. Bring their rows back. {_ACCEPT}"
    )
    return Finding(rule=_RULE, passed=False, text=text, figures=FindingFigures(lost=dropped))


def untaught_finding(ours: Labels, predictions: Sequence[Prediction]) -> Finding | None:
    """Refuse a first version that was never taught a label which many held-out rows have, and never gives it."""
    rows = {row.prompt: row.label_sets for row in predictions}.values()
    known = {*ours, *(label for _, reply in rows for label in reply)}
    counts = Counter(label for answer, _ in rows for label in sorted(answer - known))
    untaught = {label: count for label, count in counts.most_common() if count >= _FEWEST_UNTAUGHT_ROWS}
    if not (ours and untaught):
        return None
    listed = _listed([f"{label} (0 of {count:,} rows right)" for label, count in untaught.items()])
    text = f"No training row has these held-out labels, so it never gives them: {listed}. Add rows for them. {_ACCEPT}"
    return Finding(rule=_RULE, passed=False, text=text, figures=FindingFigures(lost=list(untaught)))


def _fall(shift: Shift, *, by_recall: bool) -> str:
    if by_recall:
        before, after = (round(share * shift.rows) for share in (shift.before, shift.after))
        return f"from {before:,} to {after:,} of {shift.rows:,} rows right"
    return f"from {shift.before:.0%} to {shift.after:.0%} on {shift.rows:,} rows"


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f", and {more:,} more" if more > 0 else "")
