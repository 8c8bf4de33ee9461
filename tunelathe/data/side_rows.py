"""Splits rows off the training rows: validation rows to choose by, and calibration rows to set a threshold."""

import heapq
from array import array
from collections import Counter

import numpy as np

from tunelathe.data.prepare import Prepared
from tunelathe.data.seen import opening_key
from tunelathe.errors import InputError
from tunelathe.recipe.defer import calibration_rows
from tunelathe.work.defaults import Traffic

_VALIDATION_SHARE = 0.1
_MOST_VALIDATION_ROWS = 500
_SCRAMBLE = 0x9E3779B97F4A7C15
"""Multiplied by it, the hashes come in an order that has nothing to do with their own."""

_Ranked = list[tuple[int, int, Prepared]]


class SideRows:
    """Takes the prompts with the highest hashes, as the holdout takes the lowest, so that equal ones stay together."""

    def __init__(self, most_calibration_rows: int, traffic: Traffic | None) -> None:
        self._has_drifted = bool(traffic and traffic.changed)
        """Whether a fallback's answers have changed, which a file beside its log cannot know."""
        self._most_calibration_rows = most_calibration_rows
        self._judged: set[int] = set()
        self._openings = array("q")
        self._teaching_rows = 0
        self._for_validation: _Ranked = []
        self._for_calibration: _Ranked = []
        self._taken: set[int] = set()

    def add(self, row: Prepared) -> None:
        """Eval sources must come first: a prompt that the gate judges has no other job."""
        prompt = row.example.prompt_hash
        if row.is_held_out:
            self._judged.add(prompt)
            return
        self._openings.append(opening_key(row.example))
        only_teaches = row.example.only_teaches or (self._has_drifted and not row.example.is_logged)
        self._teaching_rows += only_teaches
        if prompt in self._judged:
            return
        self._rank(self._for_validation, _MOST_VALIDATION_ROWS, prompt, row)
        if not only_teaches:
            self._rank(self._for_calibration, self._most_calibration_rows, prompt * _SCRAMBLE % 2**64, row)

    def take_calibration(self) -> list[Prepared]:
        return self._take(self._for_calibration, calibration_rows(len(self._openings), self._teaching_rows))

    def take_validation(self, *, only_lone: bool) -> list[Prepared]:
        """With `only_lone` it takes no prompt that comes twice, so no row is lost to both. It may then take none."""
        counts = Counter(self._openings) if only_lone else Counter[int]()
        keyed = ((opening_key(each[-1].example), each) for each in self._for_validation)
        free = [each for key, each in keyed if key not in self._taken and counts[key] <= 1]
        taken = self._take(free, max(1, round(_VALIDATION_SHARE * len(self._openings))))
        if not (taken or only_lone):
            raise _too_few()
        return taken

    def order_without_them(self, order: np.ndarray | None) -> np.ndarray:
        """The order of the training rows without the prompts that were taken, in any case or spacing."""
        is_trained = ~np.isin(self._openings, list(self._taken))
        order = np.flatnonzero(is_trained) if order is None else order[is_trained[order]]
        if not len(order):
            raise _too_few()
        return order

    def _rank(self, ranked: _Ranked, most: int, key: int, row: Prepared) -> None:
        push = heapq.heappush if len(ranked) < most else heapq.heappushpop
        push(ranked, (key, -len(self._openings), row))

    def _take(self, ranked: _Ranked, count: int) -> list[Prepared]:
        rows = [row for *_, row in heapq.nlargest(count, ranked)]
        self._taken.update(opening_key(row.example) for row in rows)
        return rows


def _too_few() -> InputError:
    return InputError(
        "A search, `defer`, train.keep_best and train.early_stopping take training rows with at least two different "
        "prompts that are not held out, to train on some and choose by the others. Add rows, or remove those settings."
    )
