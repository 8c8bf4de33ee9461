"""A version's constraint, familiarity and labels as an export gets them, which is without any row's own text."""

import contextlib
import json
from collections import Counter
from pathlib import Path

from tunelathe.data.answer_shape import find_constraint
from tunelathe.data.constraint import CONSTRAINT_FILE, Constraint, literal, read_constraint
from tunelathe.data.familiarity import read_familiarity
from tunelathe.errors import DroppedError
from tunelathe.files import write_json
from tunelathe.models.encoder_folder import is_classifier
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.records import RunRecord, predictions_of
from tunelathe.privacy import FEWEST_SHARING_ROWS
from tunelathe.registry.defaults import labels_of
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.step import TOKENIZE, TUNED, Output, StepId, Subject

_MOST_RARE = 0.05
"""Where rare labels make up more of the answers than this, they are the task, as with three rows for each label."""


def write_learned(store: Store, version: Version, record: RunRecord, measured: Path) -> None:
    """Put the constraint and the familiarity beside the tokenizer that was scored."""
    if "constraint" not in version.folders:
        return
    with scratch_folder() as scratch:
        learned = store.blobs.get_folder(version.folders["constraint"], scratch / "learned")
        if familiarity := read_familiarity(learned):
            familiarity.shareable().save(measured)
        if read_constraint(learned):
            rows = store.blobs.get_folder(record.digest(Output(TOKENIZE, "train")), scratch / "rows")
            subject = Subject("engine", version.title) if version.engine else TUNED
            replies = []
            with contextlib.suppress(DroppedError):  # `forget` has erased a held-out row, and they never come back
                replies = [row.reply for row in predictions_of(store, record.done.get(StepId(subject, "scores")))]
            constraint = shareable_constraint(rows, ChatTokenizer(measured), replies)
            write_json(measured / CONSTRAINT_FILE, constraint.model_dump() if constraint else {})


def shareable_constraint(rows: Path, tokenizer: ChatTokenizer, replies: list[str]) -> Constraint | None:
    """The rows' constraint without its rare labels, values and keys, except those that the held-out `replies` have.

    The model gives those to prompts that it never saw, so they are no row's own. Keeping them keeps every scored
    reply, since ruling out what was not picked changes no pick.
    """
    said = "\n".join(replies)

    def is_said(text: str) -> bool:
        return text in said or json.dumps(text) in said or json.dumps(text, ensure_ascii=False) in said

    def naming(counts: Counter[str]) -> list[str]:
        rare = sum(count for count in counts.values() if count < FEWEST_SHARING_ROWS)
        fewest = FEWEST_SHARING_ROWS if rare <= _MOST_RARE * counts.total() else 2
        return sorted(text for text, count in counts.items() if count >= fewest or is_said(text))

    return find_constraint(rows, tokenizer, naming)


def shareable_labels(store: Store, version: Version, measured: Path) -> dict[str, bool]:
    """Of a version's labels, those that many rows share, or that its export names anyway."""
    constraint = read_constraint(measured)
    grammar = (constraint and constraint.grammar) or ""
    has_all = is_classifier(measured)
    labels = labels_of(store, version).items()
    return {label: is_shared for label, is_shared in labels if is_shared or has_all or literal(label) in grammar}
