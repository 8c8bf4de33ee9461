"""Finds the rows that were added, removed and relabelled between the data of two runs.

Rows are matched by their prompts, whatever their file, line or job. Only hashes of them are kept in memory.
"""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from pydantic import BaseModel

from tunelathe.data.example import Example
from tunelathe.data.origins import origin_of
from tunelathe.data.seen import example_key, systems_are_questions
from tunelathe.data.taught import PLACEHOLDER
from tunelathe.errors import DroppedError
from tunelathe.pipeline.records import RunRecord, trained_rows
from tunelathe.store.store import Store

_LISTED = 10
_MOST_SYSTEM_PROMPTS = 1000

ReadExamples = Callable[[], Iterable[Example]]
"""Gives the same rows in the same order each time."""


class DataRow(BaseModel):
    file: str
    line: int
    id: str | int | None
    """Only rows that may be scored are stored with theirs."""
    question: str
    answer: str


class RelabelledRow(DataRow):
    """A row as the later run has it."""

    old_answer: str


class Relabelling(BaseModel):
    """How many rows went from one answer to another."""

    before: str
    after: str
    rows: int


class RowChanges(BaseModel):
    added: int = 0
    removed: int = 0
    relabelled: int = 0
    first_added: list[DataRow] = []
    first_removed: list[DataRow] = []
    """With the files and lines that the earlier run read."""
    first_relabelled: list[RelabelledRow] = []
    relabellings: list[Relabelling] = []
    """The commonest first."""


def row_changes(store: Store, before: RunRecord | None, after: RunRecord | None) -> RowChanges | None:
    """None unless runs made both models, and their rows are still stored."""
    if before is None or after is None:
        return None
    old = trained_rows(store, before)
    new = trained_rows(store, after)
    if old.key == new.key:
        return RowChanges()

    def examples(record: RunRecord) -> Iterator[Example]:
        rows = trained_rows(store, record)
        return itertools.chain(rows.examples("training"), rows.examples("held_out"))

    try:
        return changes_between(functools.partial(examples, before), functools.partial(examples, after))
    except DroppedError:
        return None


def changes_between(read_old: ReadExamples, read_new: ReadExamples) -> RowChanges:
    """Each side is read once to count, and again as far as the last row that is listed."""
    old = _Hashes(read_old())
    new = _Hashes(read_new())
    with_system = old.systems_are_questions or new.systems_are_questions
    old_prompts = old.prompts(with_system)
    new_prompts = new.prompts(with_system)

    old_same, new_same = _matched(_mixed(old_prompts, old.answers), _mixed(new_prompts, new.answers))
    old_rest = np.delete(np.arange(len(old_prompts)), old_same)
    new_rest = np.delete(np.arange(len(new_prompts)), new_same)
    old_paired, new_paired = _matched(old_prompts[old_rest], new_prompts[new_rest])
    removed = np.delete(old_rest, old_paired)
    added = np.delete(new_rest, new_paired)
    relabelled = np.stack([old_rest[old_paired], new_rest[new_paired]], axis=1)
    # An earlier release's rows are read again without their teacher's answers, which may well be the same.
    unknown = hash(PLACEHOLDER)
    are_known = (old.answers[relabelled[:, 0]] != unknown) & (new.answers[relabelled[:, 1]] != unknown)
    relabelled = relabelled[are_known]

    moves = _mixed(old.answers[relabelled[:, 0]], new.answers[relabelled[:, 1]])
    _, firsts, counts = np.unique(moves, return_index=True, return_counts=True)
    commonest = np.lexsort((firsts, -counts))[:_LISTED]
    first_pairs = relabelled[:_LISTED]
    commonest_pairs = relabelled[firsts[commonest]]

    old_rows = _rows_at(read_old, {*removed[:_LISTED], *first_pairs[:, 0], *commonest_pairs[:, 0]})
    new_rows = _rows_at(read_new, {*added[:_LISTED], *first_pairs[:, 1], *commonest_pairs[:, 1]})
    return RowChanges(
        added=len(added),
        removed=len(removed),
        relabelled=len(relabelled),
        first_added=[new_rows[place] for place in added[:_LISTED]],
        first_removed=[old_rows[place] for place in removed[:_LISTED]],
        first_relabelled=[
            RelabelledRow(**dict(new_rows[now]), old_answer=old_rows[was].answer) for was, now in first_pairs
        ],
        relabellings=[
            Relabelling(before=old_rows[was].answer, after=new_rows[now].answer, rows=int(rows))
            for (was, now), rows in zip(commonest_pairs, counts[commonest], strict=True)
        ],
    )


class _Hashes:
    """Of each row's prompt and answer, in the rows' order."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._asked = array("q")
        self._with_system = array("q")
        answers = array("q")
        systems: set[int] = set()
        for example in examples:
            key = example_key(example)
            self._asked.append(key.asked)
            self._with_system.append(key.with_system)
            answers.append(hash(example.taught_text))
            if len(systems) < _MOST_SYSTEM_PROMPTS:
                systems.add(hash(example.system))
        self.answers = np.asarray(answers)
        self.systems_are_questions = systems_are_questions(len(systems - {hash(None)}), len(answers))

    def prompts(self, with_system: bool) -> np.ndarray:
        return np.asarray(self._with_system if with_system else self._asked)


def _matched(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of equal hashes, side by side in the order of `new`. Each repeat needs a partner of its own."""
    _, old_places, new_places = np.intersect1d(_numbered(old), _numbered(new), return_indices=True)
    order = np.argsort(new_places)
    return old_places[order], new_places[order]


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Each hash, mixed with how often it has come before."""
    order = np.argsort(hashes, kind="stable")
    ordered = hashes[order]
    repeats = np.empty_like(hashes)
    repeats[order] = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    return _mixed(hashes, repeats)


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One hash for each pair. The factor is odd, so the overflow loses nothing."""
    return np.asarray(first * 0x2545F4914F6CDD1D + second)


def _rows_at(read: ReadExamples, places: set[int]) -> dict[int, DataRow]:
    needed = itertools.islice(read(), max(places) + 1) if places else ()
    return {place: _shown(example) for place, example in enumerate(needed) if place in places}


def _shown(example: Example) -> DataRow:
    question = example.prompts[-1] if example.prompts else example.text or ""
    origin = origin_of(example.source, example.line, example.columns)
    return DataRow(**origin, question=question, answer=example.taught_text)
