"""Splits validation rows off the training rows, for a search to choose by."""

import heapq
from array import array

import numpy as np

from tunelathe.data.prepare import Prepared
from tunelathe.errors import InputError

_SHARE = 0.1
_MOST_ROWS = 500


class ValidationSplit:
    """Takes the prompts with the highest hashes, as the holdout takes the lowest, so that equal ones stay together."""

    def __init__(self) -> None:
        self._judged: set[int] = set()
        self._hashes = array("Q")
        self._highest: list[tuple[int, int, Prepared]] = []

    def add(self, row: Prepared) -> None:
        """Eval sources must come first: a prompt that the gate judges is never chosen by."""
        prompt = row.example.prompt_hash
        if row.is_held_out:
            self._judged.add(prompt)
        elif prompt in self._judged:
            self._hashes.append(0)
        else:
            self._hashes.append(prompt)
            push = heapq.heappush if len(self._highest) < _MOST_ROWS else heapq.heappushpop
            push(self._highest, (prompt, -len(self._hashes), row))

    def split(self, order: np.ndarray | None) -> tuple[list[Prepared], np.ndarray]:
        """The validation rows, and the order of the training rows without any that have one of their prompts."""
        taken = heapq.nlargest(max(1, round(_SHARE * len(self._hashes))), self._highest)
        order = np.arange(len(self._hashes)) if order is None else order
        if not taken or not len(order := order[np.array(self._hashes)[order] < np.uint64(taken[-1][0])]):
            raise InputError(
                "A search takes training rows with at least two different prompts that are not held out, "
                "to train on some and choose by the others. Add rows, or remove `search`."
            )
        return [row for *_, row in taken], order
