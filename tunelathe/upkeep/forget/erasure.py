"""Carries out `forget`.

What shows where a text went is deleted last, once the records say what is erased. So a try that is killed leaves a
whole store, in which the next try finds all that is left.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunelathe.data.erasing.logs import LogFiles, holding
from tunelathe.data.erasing.texts import Texts
from tunelathe.environment import home, now
from tunelathe.errors import DamagedStoreError, InputError, TunelatheError
from tunelathe.pipeline.records import record_file
from tunelathe.store import registry
from tunelathe.store.blobs import blob_name
from tunelathe.store.forgotten import fingerprint_file, fingerprints_in, remember
from tunelathe.store.leases import Lease, apart_from_writers
from tunelathe.store.storage import LocalStorage
from tunelathe.store.store import Store, open_storage
from tunelathe.upkeep.forget.copies import Copies
from tunelathe.upkeep.forget.prefect_database import database_file, erase_from_database
from tunelathe.upkeep.forget.reach import notices_of, out_of_reach
from tunelathe.upkeep.forget.receipt import LearnedVersion, Place, Receipt
from tunelathe.upkeep.forget.redaction import redacted_record
from tunelathe.upkeep.forget.rewriting import Rewriter
from tunelathe.upkeep.forget.search import Search
from tunelathe.upkeep.gc import FORGOTTEN_ROWS, discard, garbage_of, give_up, stored_files
from tunelathe.upkeep.home import Garbage
from tunelathe.upkeep.roots import History, Policy, Roots

_KINDS = {
    "files": "copies of sources",
    **dict.fromkeys(("replies", "predictions", "grades"), "replies and scores"),
    **dict.fromkeys(("adapter", "model", "weights", "checkpoint", "engine", "constraint"), "weights and engines"),
}
"""By the name of a step's output."""


def forget(store: Store, given: Sequence[str], log_places: Sequence[str], *, remove: bool) -> Receipt:
    """Find all that holds any of the texts, and `remove` it if asked."""
    texts = Texts.checked(given)
    logs = [_open_log(place) for place in log_places]
    fingerprints = texts.fingerprints(fingerprints_in(store))
    receipt = Receipt(removed=remove, when=now(), store=texts.redacted(store.url), texts=len(fingerprints))
    with apart_from_writers(store) if remove else contextlib.nullcontext() as marker:
        erasure = _Erasure(store, texts, marker)
        if marker:
            for fingerprint in fingerprints:
                remember(store, fingerprint)
            receipt.fingerprints = list(map(fingerprint_file, fingerprints))
        receipt.places += erasure.erase_copies()
        receipt.versions = list(erasure.mark_versions())
        receipt.places += erasure.rewrite_records()
        receipt.places += erasure.sweep()
    receipt.runs = [trace.record.run for trace in erasure.search.traces if trace.erased]
    receipt.places += _erase_from_logs(texts, log_places, remove=remove)
    if cells := erase_from_database(texts, remove=remove):
        receipt.places.append(Place(kind="Prefect's artifacts and logs", name=str(database_file()), entries=cells))
    for place in receipt.places:
        place.name = texts.redacted(place.name)
    receipt.notices = list(notices_of(receipt))
    is_remote = any("://" in url for url in (store.url, *log_places))
    receipt.out_of_reach = list(out_of_reach(erasure.search, erasure.history, logs, is_remote=is_remote))
    return receipt


class _Erasure:
    """The work on the store. Without a `marker`, each part changes only what is in memory."""

    def __init__(self, store: Store, texts: Texts, marker: Lease | None) -> None:
        self._store = store
        self._texts = texts
        self._marker = marker
        self._files = stored_files(store)
        self.history = History(store)
        if marker and (working := [name for name in self.history.holders if name.startswith(("run.", "step."))]):
            who = f"Run {working[0].removeprefix('run.')}" if working[0].startswith("run.") else "A step"
            raise TunelatheError(
                f"{who} is at work, and could store those rows again. Nothing was removed. "
                "Try again once it has ended, or cancel it."
            )
        self.search = Search(store, self.history, texts)
        self._listed: set[str] = set()

    def erase_copies(self) -> list[Place]:
        return self._discarded(list(Copies(self._store, self._files, self.history, self.search)))

    def mark_versions(self) -> Iterator[LearnedVersion]:
        """Mark the versions that learned the rows, and give up the files of those that no alias names."""
        for log in self.history.logs:
            numbers = [number for number in log.stored if f"{log.name}@{number}" in self.search.learned]
            for number in numbers:
                self._mark(log, number)
            for number in numbers:  # after all marks, since a marked version is no longer the gate's reference
                is_removed = give_up(self._store, log, number, FORGOTTEN_ROWS, for_good=bool(self._marker))
                yield LearnedVersion(
                    version=self._texts.redacted(f"{log.name}@{number}"),
                    aliases=[self._texts.redacted(alias) for alias, held in log.aliases.items() if held == number],
                    files="removed" if is_removed else "kept",
                )

    def _mark(self, log: registry.Log, number: int) -> None:
        mark = registry.Change(action="forget", version=number, why="Asked for with `tunelathe forget`.")
        if number in log.forgotten:
            return
        if self._marker:
            log.changes = registry.update(self._store, log.name, lambda _: mark)[0].changes
        else:
            log.changes.append(mark)

    def rewrite_records(self) -> Iterator[Place]:
        """Note in each run what it has lost, and take the texts out of all that stays."""
        rewriter = Rewriter(self._store, self.search) if self._marker else None
        for log in self.history.logs:
            if redacted_record(self._texts, log) is not log:
                yield Place(kind="records", name=f"{registry.FOLDER}/{log.name}")
            if rewriter:
                rewriter.rewrite_log(log)
        makers = {version.run for log in self.history.logs for version in log.stored.values()}
        for trace in self.search.traces:
            old = trace.record
            if redacted_record(self._texts, old) is not old:
                yield Place(kind="records", name=record_file(old))
            if rewriter:
                new = rewriter.rewritten(trace, has_version=old.run in makers)
                if new != old:
                    self._store.write(record_file(new), new)
            else:
                new = old.model_copy(update={"erased": [*old.erased, *trace.erased]})
            self.history.records[old.run] = new

    def sweep(self) -> list[Place]:
        """Delete all that no record keeps any more. That includes what killed steps left, which no record names."""
        roots = Roots(self._store, self.history, Policy())
        kinds = self._kinds_of_blobs()
        garbage = garbage_of(self._store, self._files, roots, even_if_busy=True)
        return self._discarded([replace(item, kind=kinds.get(item.name, item.kind)) for item in garbage])

    def _kinds_of_blobs(self) -> dict[str, str]:
        """What each erased blob is, in the user's words."""
        kinds: dict[str, str] = {}
        for name, folder in {each for trace in self.search.traces for each in trace.outputs if each[1] in trace.erased}:
            with contextlib.suppress(DamagedStoreError):
                blobs = [folder, *(entry["sha256"] for entry in self._store.blobs.listing(folder).values())]
                kinds |= dict.fromkeys(map(blob_name, blobs), _KINDS.get(name, "rows and token ids"))
        return kinds

    def _discarded(self, garbage: list[Garbage]) -> list[Place]:
        garbage = [item for item in garbage if item.name not in self._listed]
        self._listed |= {item.name for item in garbage}
        if self._marker:
            discard(self._store, garbage, self._marker)
        return [Place(kind=item.kind, name=item.name, bytes=item.bytes) for item in garbage]


def _open_log(place: str) -> LogFiles:
    """A mistyped place must not pass for a log that holds nothing."""
    if "://" in place and not place.startswith("s3://"):
        raise InputError(f"The log {place} is neither a folder nor an s3://BUCKET/PREFIX address.")
    storage = open_storage(place)
    if isinstance(storage, LocalStorage) and not storage.root.is_dir():
        raise InputError(f"The log {place} is no folder. Give the place that `serve --log` was given.")
    storage.check()
    log = LogFiles(storage)
    if not (log.names or log.packed):
        raise InputError(f"There is no request log at {place}. Give the place that `serve --log` was given.")
    return log


def _erase_from_logs(texts: Texts, places: Sequence[str], *, remove: bool) -> Iterator[Place]:
    """The outboxes come first, and each log is listed anew, since lines move from the one to the other meanwhile."""
    unwanted = functools.partial(holding, texts)
    for place in (str(home() / "outbox"), *places):
        log = LogFiles(open_storage(place))
        for name, lines in (log.remove(unwanted) if remove else log.count(unwanted)).items():
            yield Place(kind="request logs", name=f"{log.url}/{name}", entries=lines)
