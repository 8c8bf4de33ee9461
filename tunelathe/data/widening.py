"""Chooses the prompts that the default holdout takes beyond its usual share, so that the gate has enough to judge by.

The share that is needed shrinks as data grows. So each choice is stored, and the next split starts from it.
"""

from array import array
from pathlib import Path

import numpy as np

from tunelathe.data.example import Example
from tunelathe.data.tags import tags_in
from tunelathe.data.trained_answers import LabelFinder, label_in
from tunelathe.files import read_json, write_json

USUAL_SHARE = 0.05
WIDENING = "widening"
"""The split step's output with all prompts that were ever chosen, and its input with those of earlier runs."""
EARLIER_WIDENING = "earlier_widening"
"""That input as an output, so that it is kept for as long as the step is."""
WIDENING_FILE = "prompts.json"
_WANTED_PROMPTS = 200
_MOST_SHARE = 0.2
_WANTED_OF_A_LABEL = 3
_MOST_SHARE_OF_A_LABEL = 0.25
_MOST_ABSENT = 50_000
"""How many chosen prompts are remembered after they have left the data."""


class Widening:
    """Is told of each row that its hash gave a job. Choosing again from its own result chooses nothing more."""

    def __init__(self, earlier: Path | None) -> None:
        self.chosen: set[int] = set(read_json(earlier / WIDENING_FILE)["hashes"]) if earlier else set()
        self._finder = LabelFinder()
        self._label_numbers: dict[str, int] = {}
        self._hashes = array("Q")
        self._labels = array("i")
        """Each use of a label or a tag, by its number, for as long as the answers may be such."""
        self._labelled = array("Q")
        """The hash of the row of each of those."""

    def holds_out(self, prompt_hash: int) -> bool:
        return prompt_hash < USUAL_SHARE * 2**64 or prompt_hash in self.chosen

    def add(self, example: Example) -> None:
        self._hashes.append(example.prompt_hash)
        answer = None if self._finder.is_ruled_out else example.answer
        if answer is None:
            return
        text = label_in(answer["content"])
        self._finder.add(text, example.prompt_hash)
        tags = tags_in(text)
        for label in [text] if tags is None else tags:
            self._labels.append(self._label_numbers.setdefault(label, len(self._label_numbers)))
            self._labelled.append(example.prompt_hash)

    def widen(self, *, knows_answers: bool) -> bool:
        """Choose more prompts if too few are held out, and say whether any were chosen."""
        before = len(self.chosen)
        by_label = self._prompts_by_label() if knows_answers and self._finder.labels else []
        if sum(map(len, by_label)) < 2 * len(by_label):  # free text, which only repeated rows make look like labels
            by_label = []
        spared = {self._last_taught(prompts) for prompts in by_label}
        prompts = np.unique(self._hashes)
        self._top_up(prompts, min(_WANTED_PROMPTS, int(_MOST_SHARE * len(prompts))), spared)
        for prompts in by_label:
            self._top_up(prompts, min(_WANTED_OF_A_LABEL, int(_MOST_SHARE_OF_A_LABEL * len(prompts))), spared)
        return len(self.chosen) > before

    def save(self, folder: Path) -> Path:
        chosen = np.array(sorted(self.chosen), np.uint64)
        is_present = np.isin(chosen, self._hashes)
        kept = np.union1d(chosen[is_present], chosen[~is_present][:_MOST_ABSENT])
        write_json(folder / WIDENING_FILE, {"hashes": kept.tolist()})
        return folder

    def _prompts_by_label(self) -> list[np.ndarray]:
        """Each label's different hashes, lowest first. The labels are in order, so that the rows' order has no say."""
        labels = np.array(self._labels)
        order = np.argsort(labels)
        starts = np.searchsorted(labels[order], range(len(self._label_numbers) + 1))
        hashes = np.array(self._labelled)[order]
        return [np.unique(hashes[starts[n] : starts[n + 1]]) for _, n in sorted(self._label_numbers.items())]

    def _last_taught(self, prompts: np.ndarray) -> int | None:
        return next((each for each in map(int, prompts[::-1]) if not self.holds_out(each)), None)

    def _top_up(self, prompts: np.ndarray, wanted: int, spared: set[int | None]) -> None:
        """Choose the lowest of these sorted hashes, until `wanted` of them are held out."""
        held_out = 0
        for prompt in map(int, prompts):
            held_out += self.holds_out(prompt)
            if held_out >= wanted:
                return
        for prompt in map(int, prompts):
            if not self.holds_out(prompt) and prompt not in spared:
                self.chosen.add(prompt)
                held_out += 1
                if held_out == wanted:
                    return
