"""Decides what a store still needs: for the registry, for deployments, for kept runs and for running steps."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tunelathe.errors import DamagedStoreError, DroppedError
from tunelathe.pipeline.deployed import Deployed, InUse
from tunelathe.pipeline.merging import merge_request, weight_blobs
from tunelathe.pipeline.records import EVALUATIONS, RunRecord, StepRecord, run_file, run_ids
from tunelathe.pipeline.result import RunResult
from tunelathe.store import registry
from tunelathe.store.blobs import DAMAGED
from tunelathe.store.leases import live_holders
from tunelathe.store.store import Manifest, Store, manifest_file
from tunelathe.store.version import Version
from tunelathe.work.step import MERGE

_UPLOAD = re.compile(r"/uploads/([0-9a-f]{64})")


@dataclass(frozen=True)
class Policy:
    """What the user has asked to keep. The default is every run and every version."""

    keep: float = float("inf")
    """How many of each recipe's newest runs."""
    days: float = 0
    versions: int | None = None
    """How many of each name's last versions."""


class History:
    """All of a store's logs, records and manifests. One that cannot be read raises, since what it names is unknown."""

    def __init__(self, store: Store) -> None:
        self.as_of = time.time()
        self.holders = live_holders(store)
        self.logs = [registry.read_log(store, name) for name in registry.model_names(store)]
        names = [*map(run_file, run_ids(store)), *reversed(store.storage.walk(EVALUATIONS))]
        self.records = {record.run: record for record in store.read_all(RunRecord, names).values()}
        """Runs and then evaluations, each newest first."""
        self._store = store
        self._manifests: dict[str, Manifest | None] = {}

    def manifests(self, keys: Iterable[str]) -> dict[str, Manifest]:
        """Those of the steps that are done, by key."""
        wanted = set(keys)
        unread = wanted - self._manifests.keys()
        found = self._store.read_all(Manifest, map(manifest_file, unread)) if unread else {}
        self._manifests |= {key: found.get(manifest_file(key)) for key in unread}
        return {key: manifest for key in wanted if (manifest := self._manifests[key])}

    def maker_of(self, reference: str | None) -> RunRecord | None:
        """The run that made NAME@NUMBER."""
        name, _, number = (reference or "").partition("@")
        log = next((log for log in self.logs if log.name == name), None)
        return self.records.get(log.versions[int(number)].run or "") if log else None


def keys_of(record: RunRecord) -> set[str]:
    """The keys of all steps that a run has begun or reused."""
    return {*record.begun.values(), *(step.key for step in record.steps)}


def base_version_of(record: RunRecord) -> str | None:
    """The NAME@NUMBER that a run went on from."""
    reference: str | None = record.pins.get("model", {}).get("registered")
    return reference


class Roots:
    """The runs, steps and blobs that are needed. All else is garbage."""

    def __init__(self, store: Store, history: History, policy: Policy) -> None:
        self._store = store
        self._policy = policy
        self.history = history
        self.running_keys = {name.split(".")[1] for name in history.holders if name.startswith("step.")}
        self.runs: dict[str, RunRecord] = {}
        """Those whose records stay."""
        self.reported: set[str] = set()
        """Those of them that keep their reports too."""
        self.keys = set(self.running_keys)
        self.folders = defaultdict[str, set[str]](set)
        """By their owner, which is NAME@NUMBER, or the name of a recipe for its other runs."""
        self._folders_without_weights: dict[str, str] = {}
        self.folders[""] = {digest for holder in history.holders.values() for digest in holder.folders}
        self.folders[""] |= _outputs(history.manifests(self.running_keys).values())
        self._add_versions()
        self._add_runs()

        whole = set().union(*self.folders.values())
        manifests = history.manifests(self.keys)
        self.unfinished_keys = (self.keys - manifests.keys()) | self.running_keys
        self.keys -= {key for key, manifest in manifests.items() if not whole.issuperset(manifest.outputs.values())}
        self.named = _outputs(step for record in self.runs.values() for step in record.steps)
        """The digests that kept records name, whether or not their blobs stay."""
        self.named |= {digest for log in history.logs for v in log.versions.values() for digest in v.folders.values()}
        self.blobs_of = self._blobs_by_owner(whole)
        self.blobs = set().union(*self.blobs_of.values())

        in_use = store.read_all(InUse, store.storage.walk("deployments")).values()
        self.deployed = {digest for each in in_use for digest in each.digests}
        deployments = store.read_all(Deployed, (f"deployed/{digest}.json" for digest in self.deployed))
        texts = [deployed.model_dump_json() for deployed in deployments.values()]
        texts += [self.runs[run].model_dump_json(include={"pins"}) for run in self.reported]
        self.uploads = {digest for text in texts for digest in _UPLOAD.findall(text)}

    def _add_versions(self) -> None:
        for log in self.history.logs:
            for number, version in log.stored.items():
                owner = f"{log.name}@{number}"
                folders = dict(version.folders)
                is_old = self._policy.versions is not None and number not in log.aliases.values()
                if is_old and version.engine and self._can_merge_again(version):
                    self._folders_without_weights[owner] = folders.pop("model")
                self.folders[owner] |= set(folders.values())

    def _can_merge_again(self, version: Version) -> bool:
        """Whether today's code made its merged weights, and so would give the same."""
        record = self.history.records.get(version.run or "")
        if not (record and MERGE in record.done) or record.learned_forgotten_rows:
            return False
        return merge_request(record).key == record.done[MERGE].key

    def _add_runs(self) -> None:
        """Keep a recent run whole. An older one that made a version loses what it built and did not ship."""
        logs = self.history.logs
        owners = {version.run: f"{log.name}@{n}" for log in logs for n, version in log.stored.items()}
        makers = {version.run for log in logs for version in log.versions.values()}
        removals = {log.versions[n].digest: change.when for log in logs for n, change in log.removed.items()}
        since = datetime.now(UTC) - timedelta(days=min(self._policy.days, 36500))
        seen = Counter[tuple[str, bool]]()
        for record in self.history.records.values():
            kind = (record.name, record.rejected)  # so that rejected runs never push real ones out
            seen[kind] += 1
            is_live = f"run.{record.run}" in self.history.holders
            is_young = datetime.fromisoformat(record.started) > since
            is_recent = is_young or seen[kind] <= self._policy.keep
            if not (is_live or is_recent or record.run in makers):
                continue
            self.runs[record.run] = record
            # A run that found a version's files in the store must not keep them after it.
            is_removed = any(record.started <= removals.get(digest, "") for digest in _outputs(record.steps))
            if is_removed and not is_live and record.run not in owners:
                continue
            self.reported.add(record.run)
            is_whole = is_live or is_young or (is_recent and self._policy.versions is None)
            spare = [] if is_whole else [step for step in record.steps if _is_built(step)]
            if seen[kind] == 1 and record.run not in owners:  # it may yet be promoted by hand
                spare = _without_shipped(record, spare)
            self._add_steps(record, owners.get(record.run, record.name), spare)
        for record in self._witnesses():
            others = [step for step in record.steps if step.subject.kind != "data"]
            self._add_steps(record, owners.get(record.run, record.name), others)

    def _add_steps(self, record: RunRecord, owner: str, spare: list[StepRecord]) -> None:
        """Keep a run's outputs, other than those of the `spare` steps and those that were erased."""
        spare_keys = {step.key for step in spare}
        keys = keys_of(record)
        manifests = self.history.manifests(keys - spare_keys)
        steps = [step for step in record.steps if step.key not in spare_keys]
        self.folders[owner] |= _outputs([*steps, *manifests.values()]) - set(record.erased)
        self.keys |= keys if record.run in self.reported else keys - spare_keys

    def _witnesses(self) -> list[RunRecord]:
        """The runs whose rows the gate reads, even once their versions are removed.

        Those are the ancestors of kept runs, and both sides of each rollback.
        """
        history = self.history
        waiting = [base_version_of(self.runs[run]) for run in self.reported]
        for log in history.logs:
            rollbacks = (change for change in log.changes if change.action == "rollback")
            waiting += [f"{log.name}@{number}" for each in rollbacks for number in (each.version, each.replaced)]
        found: dict[str, RunRecord] = {}
        while waiting:
            record = history.maker_of(waiting.pop())
            if record and record.run not in found:
                found[record.run] = record
                waiting.append(base_version_of(record))
        return [record for record in found.values() if not record.learned_forgotten_rows]

    def _blobs_by_owner(self, whole: set[str]) -> dict[str, set[str]]:
        registered = {d for log in self.history.logs for v in log.stored.values() for d in v.folders.values()}
        known_lost = set(self._store.storage.names(f"{DAMAGED}/blobs")) - registered
        contents: dict[str, set[str]] = {}
        for folder in whole | set(self._folders_without_weights.values()):
            try:
                contents[folder] = {folder, *(entry["sha256"] for entry in self._store.blobs.listing(folder).values())}
            except DroppedError:
                contents[folder] = set()
            except DamagedStoreError:
                if folder not in known_lost:
                    raise
                contents[folder] = {folder}
        self.named.update(*(contents[folder] for folder in registered))
        blobs = {owner: set().union(*map(contents.__getitem__, folders)) for owner, folders in self.folders.items()}
        for owner, folder in self._folders_without_weights.items():
            blobs[owner] |= contents[folder] - weight_blobs(self._store, folder)
        return blobs


def _outputs(steps: Iterable[StepRecord | Manifest]) -> set[str]:
    return {digest for step in steps for digest in step.outputs.values()}


def _is_built(step: StepRecord) -> bool:
    """Whether its output is as large as the model, and is made from the adapter without training."""
    return step.id == MERGE or step.role in ("engine", "checkpoint")


def _without_shipped(record: RunRecord, steps: list[StepRecord]) -> list[StepRecord]:
    """The steps other than those whose outputs the run would ship."""
    shipped = RunResult.of(record).shipped() if steps else None
    return [step for step in steps if step.id != MERGE and not (shipped and step.name == shipped.name)]
