"""Rewrites what stays of runs and versions, so that it holds no text and works without their rows."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from tunelathe.backends.onnx.drafts import DRAFTS_FILE
from tunelathe.backends.onnx.shareable import SHAREABLE
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.data.constraint import CONSTRAINT_FILE
from tunelathe.data.erasing.sources import copy_without, copy_without_lines
from tunelathe.data.familiarity import FAMILIARITY_FILE, read_familiarity
from tunelathe.data.fetch import source_at
from tunelathe.data.readers import File
from tunelathe.data.trained_answers import LABELS_FILE
from tunelathe.errors import DamagedStoreError
from tunelathe.files import files_under, write_json
from tunelathe.models.encoder_folder import CLASSIFIER
from tunelathe.pipeline.records import RunRecord, trained_rows
from tunelathe.recipe.model import Recipe
from tunelathe.store import registry
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.upkeep.forget.redaction import redacted_record, redacted_value
from tunelathe.upkeep.forget.search import ROWS, Search, Trace
from tunelathe.work.step import DATA_FILES, FETCH_DATA, FINETUNE, TOKENIZE

_WITH_LABELS = ("labels", "constraint", "tokenizer", "model", "engine")
"""The outputs in which a model's labels, its closed sets of values or its drafts are spelt out."""


class Rewriter:
    def __init__(self, store: Store, search: Search) -> None:
        self._store = store
        self._search = search
        self._texts = search.texts
        self._cleaned = functools.cache(self._cleaned_folder)
        self._sources: dict[tuple[str, str], str] = {}
        self._spelt = {trace.record.run for trace in search.traces if self._spells_a_text(trace)}
        """The runs with a label, a value or a system prompt that holds a text."""

    def rewrite_log(self, log: registry.Log) -> None:
        """The summary is written last, since it is what the next try would read."""
        changes = [redacted_record(self._texts, change).model_copy(deep=True) for change in log.changes]
        for version in (change.added for change in changes if change.added):
            if version.number in log.stored and f"{log.name}@{version.number}" in self._search.learned:
                is_spelt = version.run in self._spelt
                version.folders = {name: self._cleaned(each, is_spelt) for name, each in version.folders.items()}
        if changes != log.changes:
            for number, change in enumerate(changes, 1):
                if change != log.changes[number - 1]:
                    self._store.write(registry.change_file(log.name, number), change)
            log.changes = changes
            self._store.write(registry.summary_file(log.name), log)

    def rewritten(self, trace: Trace, *, has_version: bool) -> RunRecord:
        """A run's record without what is erased. `has_version` says whether a version that it made stays."""
        record = trace.record.model_copy(deep=True)
        record.learned_forgotten_rows = trace.has_learned
        erased = set(trace.erased)
        is_usable = has_version or (FINETUNE in record.done and not trace.has_learned)
        if is_usable and TOKENIZE in record.done and erased:
            self._note_what_rows_tell(record)
        if is_usable and not trace.has_learned and record.digest(DATA_FILES) in erased:
            record.done[FETCH_DATA].outputs[DATA_FILES.name] = self._clean_sources(trace)
        is_spelt = record.run in self._spelt
        for step in record.steps if is_spelt or (trace.has_learned and has_version) else ():
            for name in step.outputs.keys() & _WITH_LABELS:
                old = step.outputs[name]
                new = step.outputs[name] = self._cleaned(old, is_spelt)
                if new != old:
                    erased |= {old, new} if old in erased else {old}
        record.erased = sorted({*record.erased, *erased})
        return redacted_record(self._texts, record)

    def _spells_a_text(self, trace: Trace) -> bool:
        folders = trace.named("labels", "constraint", "defaults")
        return any(self._search.occurrences(folder, only_text=True) for folder in folders)

    def _note_what_rows_tell(self, record: RunRecord) -> None:
        """Record the defaults and the labels of an earlier release's run, which were found in its rows each time."""
        step = record.done[TOKENIZE]
        rows = trained_rows(self._store, record)
        with contextlib.suppress(DamagedStoreError), scratch_folder() as scratch:
            if "labels" not in step.outputs:
                step.metrics["defaults"] = rows.defaults().model_dump()
                write_json(scratch / LABELS_FILE, self._without_labels(rows.labels()))
                step.outputs["labels"] = self._store.blobs.put_folder(scratch)

    def _clean_sources(self, trace: Trace) -> str:
        """The run's training files without those rows. A later search must still know what its model learned."""
        record = trace.record
        folder = record.digest(DATA_FILES)
        key = (folder, json.dumps(record.recipe["data"]))
        if key not in self._sources:
            data = Recipe.model_validate(record.recipe).data
            files = self._store.blobs.listing(folder)
            rows = [row for digest in trace.named(ROWS) for _, row in self._search.rows_holding(digest)]
            with scratch_folder() as scratch:
                for name in self._search.occurrences(folder):
                    entry = files.pop(name)
                    if name.startswith("train/"):
                        path = self._store.blobs.verified(entry["sha256"], name)
                        lines = {row["line"] for row in rows if name.endswith(f"/{row.get('source')}")}
                        if not copy_without_lines(self._texts, path, lines, scratch / name):
                            copy_without(self._texts, path, File(name, source_at(data, name)), scratch)
                self._sources[key] = self._store.blobs.put_files(files_under(scratch), files)
        return self._sources[key]

    def _cleaned_folder(self, folder: str, is_spelt: bool) -> str:
        """The digest of a folder of a model's, without the texts, and without tokens or words that may be theirs."""
        blobs = self._store.blobs
        try:
            files = blobs.listing(folder)
        except DamagedStoreError:
            return folder
        with scratch_folder() as scratch:
            for name in files.keys() & {DRAFTS_FILE, PREFIX_FILE, CONSTRAINT_FILE, LABELS_FILE, CLASSIFIER}:
                values = json.loads(blobs.read_file(folder, name))
                if name in (DRAFTS_FILE, PREFIX_FILE):
                    if is_spelt or SHAREABLE not in values:  # an engine works without them
                        del files[name]
                elif self._texts.are_in_value(values):
                    write_json(scratch / name, self._without_texts(name, values))
            if FAMILIARITY_FILE in files:
                self._keep_shared_words(folder, scratch)
            return blobs.put_files(files_under(scratch), files)

    def _keep_shared_words(self, folder: str, scratch: Path) -> None:
        """A version's familiarity has each training prompt's words, as hashes that a dictionary can undo."""
        (scratch / FAMILIARITY_FILE).write_bytes(self._store.blobs.read_file(folder, FAMILIARITY_FILE))
        if familiarity := read_familiarity(scratch):
            familiarity.shareable().save(scratch)

    def _without_texts(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        if name == CLASSIFIER:  # whose head has an output for each label
            return values | {"labels": redacted_value(self._texts, values["labels"])}
        return self._without_labels(values) if name == LABELS_FILE else {}

    def _without_labels(self, labels: dict[str, bool]) -> dict[str, bool]:
        return {label: is_shared for label, is_shared in labels.items() if not self._texts.are_in(label)}
