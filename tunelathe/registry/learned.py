"""Finds the held-out rows that a model was trained on, which no comparison with it may count."""

from collections.abc import Iterator, Sequence

from tunelathe.data.seen import SeenPrompts, case_key
from tunelathe.data.tokens import CASES, Case, parse_cases
from tunelathe.errors import DroppedError
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, made_by, trained_rows
from tunelathe.store.registry import find_in_history
from tunelathe.store.store import Store
from tunelathe.work.step import TOKENIZE

LearnedRows = set[str | int]
"""Each by its prompt and by its place, as `distinct_pairs` takes them."""


def stored_cases(store: Store, folder: str) -> list[Case]:
    return parse_cases(store.blobs.read_file(folder, CASES))


def learned_rows(store: Store, record: RunRecord | None, cases: Sequence[Case]) -> LearnedRows:
    """The cases that a run trained on, or the version that it went on from.

    Nothing is known of an imported model, nor of a run whose rows were erased.
    """
    keys = [case_key(case) for case in cases]
    learned: LearnedRows = set()
    for each in with_ancestors(store, record):
        try:
            seen = SeenPrompts(trained_rows(store, each).examples("training")).has(keys)
        except DroppedError:
            continue
        places = [place for place, is_seen in enumerate(seen) if is_seen]
        learned.update(places, (cases[place].prompt_text for place in places))
    return learned


def with_ancestors(store: Store, record: RunRecord | None) -> Iterator[RunRecord]:
    """A run, the run that made its base model, and so on."""
    while record and TOKENIZE in record.done:
        yield record
        record = maker_of(store, Pins.model_validate(record.pins).model.registered)


def maker_of(store: Store, reference: str | None) -> RunRecord | None:
    """The run that made NAME@NUMBER."""
    return made_by(store, find_in_history(store, reference)[1]) if reference else None
