"""How each label, tag or JSON field differs between two models, and which of those differences are more than chance."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunelathe.metrics.fields import Leaves, f1, field_counts, leaves_of, reply_leaves
from tunelathe.metrics.prediction import Pair, have_tags

_FALSE_ALARMS = 0.05
"""How often chance alone may make some label or field seem to fall, however many there are."""


@dataclass(frozen=True)
class Shift:
    """One label's recall, or the F1 of one tag or field."""

    name: str
    rows: int
    """Those whose answer has it."""
    before: float
    after: float
    better_rows: int
    worse_rows: int
    is_beyond_chance: bool = False

    @property
    def change(self) -> float:
        return self.after - self.before


def label_shifts(pairs: Sequence[Pair]) -> list[Shift]:
    """Every held-out label or tag, the largest fall first. In each pair, ours is the later model."""
    if have_tags(pairs):
        return _tag_shifts(pairs)
    rows, before, after, better, worse = (Counter[str]() for _ in range(5))
    for ours, theirs in pairs:
        label, reply = ours.label_pair
        their_label, their_reply = theirs.label_pair
        is_right = reply == label
        was_right = their_reply == their_label
        rows[their_label] += 1
        after[their_label] += is_right
        before[their_label] += was_right
        better[their_label] += is_right > was_right
        worse[their_label] += is_right < was_right
    return _tested(
        [Shift(name, n, before[name] / n, after[name] / n, better[name], worse[name]) for name, n in rows.items()]
    )


def _tag_shifts(pairs: Sequence[Pair]) -> list[Shift]:
    """Rows that have a tag are tested apart from those that lack it.

    Together they could cancel: a model that never gives a tag also never gives it wrongly.
    """
    rows = Counter[str]()
    ours_right, ours_wrong, theirs_right, theirs_wrong = (Counter[str]() for _ in range(4))
    better, worse = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
    for ours, theirs in pairs:
        answer, reply = ours.label_sets
        their_reply = theirs.label_sets[1]
        rows.update(answer)
        ours_right.update(reply & answer)
        ours_wrong.update(reply - answer)
        theirs_right.update(their_reply & answer)
        theirs_wrong.update(their_reply - answer)
        for tag in reply ^ their_reply:
            is_due = tag in answer
            moved = better if (tag in reply) == is_due else worse
            moved[tag, is_due] += 1

    def part(tag: str, is_due: bool) -> Shift:
        before = f1(theirs_right[tag], rows[tag], theirs_right[tag] + theirs_wrong[tag])
        after = f1(ours_right[tag], rows[tag], ours_right[tag] + ours_wrong[tag])
        return Shift(tag, rows[tag], before, after, better[tag, is_due], worse[tag, is_due])

    parts = _tested([part(tag, is_due) for tag in rows for is_due in (True, False)])
    return list(map(_joined, parts[::2], parts[1::2]))  # a tag's two parts are sorted side by side


def _joined(one: Shift, other: Shift) -> Shift:
    return replace(
        one,
        better_rows=one.better_rows + other.better_rows,
        worse_rows=one.worse_rows + other.worse_rows,
        is_beyond_chance=one.is_beyond_chance or other.is_beyond_chance,
    )


def field_shifts(pairs: Sequence[Pair]) -> list[Shift]:
    """Every field of the answers that are JSON, the largest fall first. In each pair, ours is the later model."""
    rows, better, worse = (Counter[str]() for _ in range(3))
    before, after = _FieldTally(), _FieldTally()
    for ours, theirs in pairs:
        answer = leaves_of(ours.label_pair[0])
        if not answer or ours.has_tags:
            continue
        rows.update(field_counts(answer).keys())
        errors = after.add(reply_leaves(ours.label_pair[1]), answer)
        their_errors = before.add(reply_leaves(theirs.label_pair[1]), answer)
        better.update((their_errors - errors).keys())
        worse.update((errors - their_errors).keys())
    return _tested(
        [Shift(name, n, before.f1(name), after.f1(name), better[name], worse[name]) for name, n in rows.items()]
    )


class _FieldTally:
    """One model's right and wrong leaves in each field."""

    def __init__(self) -> None:
        self._right = Counter[str]()
        self._errors = Counter[str]()

    def add(self, reply: Leaves, answer: Leaves) -> Counter[str]:
        """Count one row, and return its errors: leaves that are missing, and leaves that are not due."""
        errors = field_counts(reply ^ answer)
        self._right.update(field_counts(reply & answer))
        self._errors.update(errors)
        return errors

    def f1(self, field: str) -> float:
        return 2 * self._right[field] / (2 * self._right[field] + self._errors[field])


def _tested(shifts: list[Shift]) -> list[Shift]:
    """Give each a sign test on its changed rows, with Tarone's (1990) correction for testing many.

    That is Bonferroni's, but it does not count those that changed on too few rows ever to be found.
    """
    changed = [shift.better_rows + shift.worse_rows for shift in shifts]

    def can_be_found(level: float) -> int:
        return sum(0.5**rows <= level for rows in changed)

    tests = next(count for count in itertools.count(1) if can_be_found(_FALSE_ALARMS / count) <= count)
    tested = [replace(shift, is_beyond_chance=_sign_test(shift) <= _FALSE_ALARMS / tests) for shift in shifts]
    return sorted(tested, key=lambda shift: (shift.change, shift.name))


def _sign_test(shift: Shift) -> float:
    """The chance that its changed rows would lean this far its way if each were a coin toss."""
    from scipy.special import bdtr

    against = shift.better_rows if shift.change < 0 else shift.worse_rows
    return float(bdtr(against, shift.better_rows + shift.worse_rows, 0.5))
