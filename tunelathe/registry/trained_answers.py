"""Finds a version's labels, and the cap on its replies for a run that recorded none."""

import contextlib
import json

from tunelathe.data.replies import ReplyParser
from tunelathe.data.sequences import ID_BYTES, unpack_ids
from tunelathe.data.trained_answers import LABELS_FILE, LabelFinder, reply_cap, stored_answers
from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError
from tunelathe.files import read_json, write_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.store.registry import Version
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.work.step import DATA_REPORT, EVAL_ROWS, TOKENIZE, TOKENIZER, TRAINING_ROWS


def cap_from_stored_rows(store: Store, record: RunRecord) -> int | None:
    """The cap on a reply, from a run's tokenized rows. They are read once on each machine."""
    remembered = home() / "cache" / "reply-caps" / record.done[TOKENIZE].key
    if not remembered.exists():
        longest = 0
        with contextlib.suppress(DamagedStoreError), scratch_folder() as scratch:  # the version must still open
            for rows in (TRAINING_ROWS, EVAL_ROWS):
                answers = stored_answers(store.blobs.get_folder(record.digest(rows), scratch / rows.name))
                longest = max(longest, max(map(len, answers), default=0) // ID_BYTES)
            write_json(remembered, {"tokens": reply_cap(longest)})
    return read_json(remembered).get("tokens")


def labels_of(store: Store, version: Version) -> list[str]:
    """The labels that a version was trained on. Empty if its answers are not labels, or it was imported."""
    record = made_by(store, version)
    if record is None:
        return []
    report = record.digest(DATA_REPORT)
    if LABELS_FILE in store.blobs.listing(report):
        return list(json.loads(store.blobs.read_file(report, LABELS_FILE)))
    return _labels_from_stored_rows(store, record)


def _labels_from_stored_rows(store: Store, record: RunRecord) -> list[str]:
    finder = LabelFinder()
    texts: dict[bytes, str] = {}
    with scratch_folder() as scratch:
        tokenizer = ChatTokenizer(store.blobs.get_folder(record.digest(TOKENIZER), scratch / "tokenizer"))
        parser = ReplyParser.of(tokenizer)
        for ids in stored_answers(store.blobs.get_folder(record.digest(TRAINING_ROWS), scratch / "rows")):
            if ids not in texts:
                written = parser.without_stop(tokenizer.decode(unpack_ids(ids)))
                texts[ids] = parser.parse_answer(written).content
            finder.add(texts[ids])
            if finder.is_ruled_out:
                break
    return finder.labels
