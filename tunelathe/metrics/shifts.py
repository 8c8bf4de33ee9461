"""How each label or JSON field differs between two models, and which of those differences are more than chance."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunelathe.metrics.fields import Leaves, field_counts, leaves_of, reply_leaves
from tunelathe.metrics.prediction import Pair

_FALSE_ALARMS = 0.05
"""How often chance alone may make some label or field seem to fall, however many there are."""


@dataclass(frozen=True)
class Shift:
    """One label's recall, or one field's F1."""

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
    """Every held-out label, the largest fall first. In each pair, ours is the later model."""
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


def field_shifts(pairs: Sequence[Pair]) -> list[Shift]:
    """Every field of the answers that are JSON, the largest fall first. In each pair, ours is the later model."""
    rows, better, worse = (Counter[str]() for _ in range(3))
    before, after = _FieldTally(), _FieldTally()
    for ours, theirs in pairs:
        answer = leaves_of(ours.label_pair[0])
        if not answer:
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
