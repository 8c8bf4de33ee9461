"""Picks out the part in which two texts differ, since their beginnings often look alike."""

import os
from dataclasses import dataclass

from tunelathe.data.tags import tags_in
from tunelathe.metrics.fields import field_values, reply_leaves, wrong_fields

WIDTH = 80
_CONTEXT = 20
_MISSING = "(missing)"


@dataclass(frozen=True)
class DifferingPart:
    """One field of two JSON texts, or else one stretch of two texts."""

    field: str | None
    before: str
    after: str
    answer: str
    """The same part of the right answer."""

    @property
    def move(self) -> str:
        field = f"{shortened(self.field)}: " if self.field else ""
        return f"{field}{self.before} → {self.after}"


def differing_parts(before: str, after: str, answer: str = "", width: int = WIDTH) -> list[DifferingPart]:
    """Each field that differs if both texts are JSON, and otherwise the stretch where they first differ."""
    old = reply_leaves(before)
    new = reply_leaves(after)
    are_lists = tags_in(before) is not None and tags_in(after) is not None  # which have no fields to name
    if are_lists or not (old and new) or old == new:
        return [differing_stretch(before, after, answer, width)]
    sides = [field_values(leaves) for leaves in (old, new, reply_leaves(answer))]
    parts = []
    for field in wrong_fields(old, new):
        was, now, due = (values.get(field, _MISSING) for values in sides)
        parts.append(differing_stretch(was, now, due, width, field))
    return parts


def differing_stretch(
    before: str, after: str, answer: str = "", width: int = WIDTH, field: str | None = None
) -> DifferingPart:
    """Short texts stay whole. Long ones begin a little before the first character that differs."""
    shared = os.path.commonprefix([before, after])  # noqa: RUF071 (they are no paths)
    are_short = max(len(before), len(after)) <= width
    start = 0 if are_short or before == after else max(0, len(shared) - _CONTEXT)
    answer_start = start if answer.startswith(shared[:start]) else 0
    return DifferingPart(
        field, _cut(before, start, width), _cut(after, start, width), _cut(answer, answer_start, width)
    )


def shortened(text: str, width: int = WIDTH) -> str:
    """A text's two ends, since prompts from one template differ only at one of them."""
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"


def _cut(text: str, start: int, width: int) -> str:
    rest = f"…{text[start:]}" if start else text
    return rest if len(rest) <= width else f"{rest[: width - 1]}…"
