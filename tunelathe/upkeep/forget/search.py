"""Finds the runs whose files hold a text or came from files that do, and which of them learned it.

Token ids, checkpoints and weights cannot be searched, so whatever was made from such a file counts as holding the text.
"""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunelathe.data.erasing.contents import is_workbook, readings
from tunelathe.data.erasing.texts import Texts, as_searched
from tunelathe.data.widening import EARLIER_WIDENING, WIDENING
from tunelathe.errors import DamagedStoreError, DroppedError, InputError, TransientError
from tunelathe.models.encoder_folder import CLASSIFIER
from tunelathe.pipeline.records import RunRecord, StepRecord
from tunelathe.store.store import Manifest, Store
from tunelathe.upkeep.roots import History, base_version_of, keys_of
from tunelathe.work.step import DATA_FILES, FETCH_DATA, SPLIT

SOURCES = "files"
ROWS = "rows"
_TRAINED = frozenset({"adapter", "model", "checkpoint", "engine", "constraint"})
"""The outputs that stand for all training rows at once."""
_KEPT = frozenset({"weights", "tokenizer", "labels", WIDENING, EARLIER_WIDENING})
"""The outputs that are no rows. Every output that is in neither set is taken to hold some."""
_BLOCK_BYTES = 2**20
_OUR_NUMBERS = ("source", "line", "prompt_hash")


@dataclass
class Trace:
    """What is to be erased of one run."""

    record: RunRecord
    outputs: set[tuple[str, str]]
    """The name and the digest of each output that it has."""
    erased: set[str] = field(default_factory=set)
    """The digests of those that must go."""
    has_learned: bool = False

    def named(self, *names: str) -> set[str]:
        return {digest for name, digest in self.outputs if name in names}

    @property
    def row_outputs(self) -> set[str]:
        return {digest for name, digest in self.outputs if name not in _TRAINED | _KEPT}


class Search:
    """One search of a store. Runs share most of their files, and each file is read once."""

    def __init__(self, store: Store, history: History, texts: Texts) -> None:
        self._store = store
        self._history = history
        self.texts = texts
        self.encodings = [*sorted(set(_encodings(self._settings()))), None]
        self.occurrences = functools.cache(self._occurrences)
        self.rows_holding = functools.cache(self._rows_holding)
        self._count = functools.cache(self._count_in)
        self.learned = {f"{log.name}@{number}" for log in history.logs for number in log.forgotten}
        """The versions that learned such rows, now or at an earlier search, each as NAME@NUMBER."""
        # Oldest first, so that a version is judged before the runs that went on from it.
        self.traces = [self._trace(history.records[run]) for run in sorted(history.records)]
        self._follow_given_inputs()

    def _settings(self) -> list[dict[str, Any]]:
        """The runs' recipes, and the settings of the evaluations' steps, which have no recipe."""
        records = self._history.records.values()
        manifests = self._history.manifests(key for each in records if each.is_evaluation for key in keys_of(each))
        return [*(each.recipe for each in records), *(each.identity["settings"] for each in manifests.values())]

    def _trace(self, record: RunRecord) -> Trace:
        steps: list[StepRecord | Manifest] = [*record.steps, *self._history.manifests(keys_of(record)).values()]
        outputs = {output for step in steps for output in step.outputs.items() if output[1] not in record.erased}
        trace = Trace(record, outputs)
        sources = {digest for digest in trace.named(SOURCES) if self.occurrences(digest)}
        rows = {digest for digest in trace.named(ROWS) if sources or self.rows_holding(digest)}
        if sources or rows:
            trace.erased = trace.row_outputs - (trace.named(SOURCES) - sources)
        else:
            others = trace.row_outputs - trace.named(SOURCES, ROWS)
            trace.erased = {digest for digest in others if self.occurrences(digest, only_text=True)}
        trace.has_learned = record.learned_forgotten_rows or base_version_of(record) in self.learned
        trace.has_learned = trace.has_learned or (bool(sources or rows) and self._has_learned(trace))
        if trace.has_learned:
            self._add_what_it_learned(trace)
        return trace

    def _add_what_it_learned(self, trace: Trace) -> None:
        """A rare label is a row's own answer, so the labels go too, unless a version that serves needs them."""
        logs = self._history.logs
        made = [(log, n) for log in logs for n, version in log.versions.items() if version.run == trace.record.run]
        self.learned |= {f"{log.name}@{number}" for log, number in made}
        trace.erased |= trace.named(*_TRAINED)
        if not any(number in log.aliases.values() for log, number in made):
            trace.erased |= trace.named("labels") | set(filter(self._has_labels, trace.named("tokenizer")))

    def _has_labels(self, tokenizer: str) -> bool:
        with contextlib.suppress(DamagedStoreError):
            return CLASSIFIER in self._store.blobs.listing(tokenizer)
        return False

    def _has_learned(self, trace: Trace) -> bool:
        """Whether a training row holds a text. One does, unless held-out rows account for every one.

        Only those keep all their columns in the store, so a text in a training row's unused column shows by the count.
        """
        record = trace.record
        if record.is_evaluation or FETCH_DATA not in record.done:
            return False
        held_out = {}
        for name, row in (found for digest in trace.named(ROWS) for found in self.rows_holding(digest)):
            is_taught_unsplit = "labelled_by" in row and SPLIT not in record.done  # as 0.1.0 stored a teacher's rows
            if row.get("job") == "training" or is_taught_unsplit:
                return True
            if row.get("job") and name.startswith("train"):
                held_out[name, row["source"], row["line"]] = self.texts.count(as_searched(row.get("columns")))
        found = self.occurrences(record.digest(DATA_FILES))
        return sum(count for name, count in found.items() if not name.startswith("eval/")) > sum(held_out.values())

    def _follow_given_inputs(self) -> None:
        """Add what a run made from another's files, as an evaluation does from held-out rows, or from a version."""
        gone = {digest for trace in self.traces for digest in (*trace.erased, *trace.record.erased)}
        gone -= {digest for trace in self.traces for _, digest in trace.outputs if digest not in trace.erased}
        for trace in self.traces:
            own = {digest for _, digest in trace.outputs} | set(trace.record.erased)
            for manifest in self._history.manifests(keys_of(trace.record)).values():
                given = {name for name, digest in manifest.identity["inputs"].items() if digest in gone - own}
                if given - _TRAINED - _KEPT:
                    trace.erased |= trace.row_outputs
                elif given and manifest.identity["kind"] == "FetchModel":
                    trace.erased.add(manifest.outputs["weights"])
            trace.erased -= set(trace.record.erased)

    def _occurrences(self, folder: str, *, only_text: bool = False) -> dict[str, float]:
        """How often the texts are in each of a folder's files that has any. What is damaged may hold any number."""
        try:
            files = self._store.blobs.listing(folder)
        except DroppedError:
            return {}
        except DamagedStoreError:
            return {"": math.inf}
        names = [name for name in files if not only_text or name.endswith((".json", ".jsonl"))]
        counts = {name: self._count(files[name]["sha256"], Path(name).name, only_text) for name in names}
        return {name: count for name, count in counts.items() if count}

    def _count_in(self, blob: str, name: str, is_ours: bool) -> float:
        try:
            path = self._store.blobs.verified(blob, name)
            found = readings(path, name, () if is_ours else self.encodings)
            count = max((sum(map(self.texts.count, pieces)) for pieces in found), default=0)  # they repeat each other
        except DroppedError:
            return 0
        except (DamagedStoreError, InputError) as error:
            if isinstance(error, TransientError):
                raise
            return math.inf
        return math.inf if count and is_workbook(path) else count  # it stores equal cells once

    def _rows_holding(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        """The stored rows that hold a text, each with the name of its file."""
        found = []
        for name, lines in self.lines_of(folder):
            for row in (json.loads(lines[place]) for place in self.texts.places(lines)):
                if self.texts.are_in_value([value for key, value in row.items() if key not in _OUR_NUMBERS]):
                    found.append((name, row))
        return found

    def lines_of(self, folder: str) -> Iterator[tuple[str, list[bytes]]]:
        """The lines of a folder's JSONL files, a block at a time. Those that are lost hold nothing."""
        with contextlib.suppress(DamagedStoreError):
            for name, entry in self._store.blobs.listing(folder).items():
                if name.endswith(".jsonl"):
                    with self._store.blobs.verified(entry["sha256"], name).open("rb") as file:
                        while lines := file.readlines(_BLOCK_BYTES):
                            yield name, lines


def _encodings(settings: Any) -> Iterator[str]:
    """The `encoding` of each source, at any depth of some settings."""
    if isinstance(settings, dict) and isinstance(settings.get("encoding"), str):
        yield settings["encoding"]
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _encodings(value)
