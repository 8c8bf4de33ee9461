"""Checks every record and blob of a store, names what is damaged and what that costs, and mends what it can."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError
from tunelathe.files import file_sha256
from tunelathe.pipeline.deployed import Deployed, InUse
from tunelathe.pipeline.handover import StoredRequest
from tunelathe.pipeline.records import EVALUATIONS, LatestKeys, RunRecord
from tunelathe.store import registry
from tunelathe.store.answers import ANSWERS, PACK_SUFFIX, StoredAnswer, read_pack
from tunelathe.store.blobs import DROPPED, blob_name
from tunelathe.store.forgotten import FORGOTTEN, StoredFingerprint
from tunelathe.store.storage import LocalStorage
from tunelathe.store.store import Manifest, Record, Store

R = TypeVar("R", bound=Record)

_ASK = "`tunelathe verify --repair` deals with it."
_RECORDS: dict[str, tuple[type[Record], str]] = {
    "runs": (RunRecord, "That run leaves the history; what it made stays stored."),
    EVALUATIONS: (RunRecord, "What that evaluation made stays stored."),
    ANSWERS: (StoredAnswer, "The endpoint is asked again when the answer is needed."),
    FORGOTTEN: (StoredFingerprint, "Later runs no longer leave out that text's rows. Run `tunelathe forget` again."),
    "recipes": (LatestKeys, "It only explained reruns."),
    "requests": (StoredRequest, "A retry writes it again."),
    "deployed": (Deployed, "Run `tunelathe deploy` again."),
    "deployments": (InUse, "Run `tunelathe deploy` again before any `gc`."),
}


@dataclass(frozen=True)
class Damage:
    name: str
    fault: str
    repaired: bool
    outcome: str


@dataclass
class Verification:
    store: Store
    repair: bool
    damaged: list[Damage] = field(default_factory=list)
    records: int = 0
    blobs: int = 0
    bytes: int = 0

    def check(self) -> None:
        """Check the whole store.

        Records are read before blobs are listed. Runs write in the other order, so theirs never look incomplete.
        """
        manifests = self._records(Manifest, "steps", "The next run that needs the step does it again.")
        for folder, (kind, cost) in _RECORDS.items():
            self._records(kind, folder, cost)
        logs = [self._log(name) for name in registry.model_names(self.store)]
        whole = self._whole_blobs()
        spare = frozenset(self.store.storage.names(DROPPED))
        for name, manifest in manifests.items():
            if (lost := self._lost(manifest.outputs, whole)) and self.store.storage.exists(name):
                fault = f"(a {manifest.identity['stage']} step) has lost {lost}"
                remake = (
                    "fetches it again, if its source is still there" if not manifest.identity["inputs"] else "redoes it"
                )
                self._note(name, fault, self.store.set_aside, f"Set aside: the next run that needs it {remake}.")
        for log in logs:
            for number, version in log.stored.items():
                if lost := self._lost(version.folders, whole, spare):
                    way = f"Running the recipe of {version.run}" if version.run else f"Importing {version.source}"
                    outcome = f"{way} again brings it back if that gives the same bytes; otherwise promote another."
                    self.damaged.append(Damage(f"{log.name}@{number}", f"has lost {lost}", False, outcome))
        self._check_cache()

    def _note(self, name: str, fault: str, mend: Callable[[str], object], outcome: str) -> None:
        if self.repair:
            mend(name)
        self.damaged.append(Damage(name, fault, self.repair, outcome if self.repair else _ASK))

    def _records(self, kind: type[R], folder: str, cost: str) -> dict[str, R]:
        def read(name: str) -> R | None:
            try:
                if name.endswith(PACK_SUFFIX):
                    read_pack(self.store, name)
                    return None
                return self.store.read(kind, name)
            except DamagedStoreError:
                self._note(name, "is damaged", self.store.set_aside, f"Set aside. {cost}")
                return None

        names = list(self.store.storage.walk(folder))
        self.records += len(names)
        with ThreadPoolExecutor(8) as pool:
            return {name: record for name, record in zip(names, pool.map(read, names), strict=True) if record}

    def _log(self, name: str) -> registry.Log:
        """Check a model's log, whose numbered changes and summary each mend the other."""
        store, log, summary_file = self.store, registry.Log(name=name), registry.summary_file(name)
        try:
            summary, has_summary = store.read(registry.Log, summary_file) or log.model_copy(deep=True), True
        except DamagedStoreError:
            summary, has_summary = log.model_copy(deep=True), False
        for index in range(max(len(summary.changes), registry.last_change(store, name))):
            file = registry.change_file(name, index + 1)
            self.records += 1
            change = store.read_if_whole(registry.Change, file)
            if change is None and index >= len(summary.changes):
                self.damaged.append(Damage(file, "is damaged or missing", False, "Bring it back from a backup."))
                return log
            log.changes.append(change or summary.changes[index])
            if change is None:
                self._note(file, "is damaged or missing", lambda f: store.write(f, log.changes[-1]), "Written again.")
        if not has_summary:
            self._note(summary_file, "is damaged", lambda file: store.write(file, log), "Written again.")
        return log

    def _whole_blobs(self) -> set[str]:
        blobs, whole = self.store.blobs, set()

        def check(name: str) -> None:
            digest = Path(name).name
            try:
                is_whole = blobs.stored_sha256(digest) == digest
            except FileNotFoundError:  # gc took it meanwhile
                return
            if not is_whole and self.repair and (is_whole := blobs.restore_from_cache(digest)):
                self.damaged.append(Damage(name, "did not match its SHA-256", True, "Restored from the cache."))
            if is_whole:
                whole.add(digest)
            else:
                self._note(name, "does not match its SHA-256", lambda _: blobs.set_aside(digest), "Set aside.")

        found = {
            name: stat for name, stat in self.store.storage.walk("blobs").items() if name == blob_name(Path(name).name)
        }
        self.blobs, self.bytes = len(found), sum(stat.size for stat in found.values())
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, found))
        return whole

    def _lost(self, folders: dict[str, str], whole: set[str], spare: frozenset[str] = frozenset()) -> str:
        """What is missing of these folders. Merged weights that are among the `spare` blobs can be made again."""
        lost = []
        for role, digest in folders.items():
            files = self.store.blobs.listing(digest) if digest in whole else None
            lost += [f"its {role}"] if files is None else []
            for name, entry in (files or {}).items():
                if entry["sha256"] not in whole and not (role == "model" and entry["sha256"] in spare):
                    if self.repair and self.store.blobs.restore_from_cache(entry["sha256"]):
                        whole.add(entry["sha256"])
                        self.damaged.append(Damage(blob_name(entry["sha256"]), "was missing", True, "Restored."))
                    else:
                        lost.append(f"{role}/{name}")
        return ", ".join(lost)

    def _check_cache(self) -> None:
        cache = LocalStorage(home() / "cache")
        for path in (cache.root / name for name in cache.walk("blobs")):
            if file_sha256(path) != path.name:
                outcome = "Removed; it is downloaded again when needed."
                self._note(str(path), "does not match its SHA-256", lambda name: Path(name).unlink(), outcome)
