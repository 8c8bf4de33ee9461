"""Finds what nothing needs, in a store and on this machine, and removes it."""

import contextlib
import functools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tunelathe.errors import InputError, TunelatheError
from tunelathe.pipeline.handover import StoredRequest
from tunelathe.pipeline.records import EVALUATIONS
from tunelathe.store import registry
from tunelathe.store.answers import ANSWERS
from tunelathe.store.blobs import DAMAGED, DROPPED, blob_name
from tunelathe.store.leases import Lease, apart_from_writers
from tunelathe.store.storage import Stat
from tunelathe.store.store import Store
from tunelathe.upkeep.home import Garbage, garbage_at_home
from tunelathe.upkeep.roots import History, Policy, Roots
from tunelathe.upkeep.usage import Usage, usage_of

# In the order of removal: whatever names a thing goes before it, so a kill half-way leaves a whole store.
_KINDS = {
    "runs": "runs",
    EVALUATIONS: "evaluations",
    "reports": "reports",
    "requests": "requests to pools",
    "steps": "steps",
    "logs": "logs of steps",
    "blobs": "blobs",
    "checkpoints": "checkpoints",
    "deployed": "old deployments",
    "uploads": "deployed files",
    "leases": "expired leases",
    DAMAGED: "damaged files",
    DROPPED: "notes of dropped files",
}
_SMALL_WRITE_SECONDS = 3600
FORGOTTEN_ROWS = "It learned rows that were forgotten."

Files = dict[str, dict[str, Stat]]
"""By the store's folder."""


class Collection(NamedTuple):
    versions: list[str]
    """Those that lose their files, each as NAME@NUMBER."""
    garbage: list[Garbage]
    usage: list[Usage]
    """What takes the room once the garbage is gone."""


def collect(store: Store, policy: Policy, *, whole_cache: bool, remove: bool) -> Collection:
    """Find the garbage, and `remove` it if asked."""
    with apart_from_writers(store) if remove else contextlib.nullcontext() as marker:
        # Listed before the roots are, so that nothing written meanwhile is a candidate.
        files = stored_files(store)
        history = History(store)
        versions = []
        for log in history.logs:
            for number, why in _given_up(log, policy.versions).items():
                if give_up(store, log, number, why, for_good=remove):
                    versions.append(f"{log.name}@{number}")
        roots = Roots(store, history, policy)
        garbage = garbage_of(store, files, roots, whole_cache=whole_cache)
        usage = usage_of(store, files, roots, garbage)
        if marker:
            discard(store, garbage, marker)
    return Collection(versions, garbage, usage)


def remove_version(store: Store, reference: str) -> Collection:
    """Remove the files that only one version needs, and no other garbage."""
    if not registry.is_reference(reference):
        raise InputError(f"'{reference}' is not a version. Write NAME@NUMBER, as `tunelathe models` lists them.")
    found, version = registry.find_in_history(store, reference)
    name = f"{found.name}@{version.number}"
    with apart_from_writers(store) as marker:
        files = stored_files(store)
        history = History(store)
        (log,) = (log for log in history.logs if log.name == found.name)
        others = {item.name for item in garbage_of(store, files, Roots(store, history, Policy()))}
        is_given_up = give_up(store, log, version.number, "Removed by hand.", for_good=True)
        if version.number not in log.removed:
            raise InputError(
                f"{name} is {log.needed[version.number]}, so its files are needed. "
                "Put another version there with `tunelathe promote` first."
            )
        garbage = garbage_of(store, files, Roots(store, history, Policy()))
        garbage = [item for item in garbage if item.name not in others]
        discard(store, garbage, marker)
    return Collection([name] if is_given_up else [], garbage, [])


def give_up(store: Store, log: registry.Log, number: int, why: str, *, for_good: bool) -> bool:
    """Note that a version loses its files, unless they are needed. Only what is `for_good` reaches the store."""
    if for_good:
        newest, change = registry.update(store, log.name, lambda newest: newest.removal(number, why))
        log.changes = newest.changes
    elif change := log.removal(number, why):
        log.changes.append(change)
    return change is not None


def _given_up(log: registry.Log, last: int | None) -> dict[int, str]:
    """The versions that may lose their files, each with the reason."""
    older = [] if last is None else list(reversed(log.usable))[last:]
    reasons = dict.fromkeys(sorted(older), f"It is not among the last {last}.")
    return reasons | dict.fromkeys(sorted(log.forgotten & log.stored.keys()), FORGOTTEN_ROWS)


def stored_files(store: Store) -> Files:
    return {folder: store.storage.walk(folder) for folder in _KINDS}


def garbage_of(
    store: Store, files: Files, roots: Roots, *, whole_cache: bool = False, even_if_busy: bool = False
) -> list[Garbage]:
    stored = {Path(name).name for folder in ("blobs", DROPPED) for name in files[folder]}
    at_home = garbage_at_home(roots, stored, whole_cache=whole_cache, even_if_busy=even_if_busy)
    return [*_in_store(store, files, roots), *_abandoned_uploads(store, roots), *at_home]


def discard(store: Store, garbage: Iterable[Garbage], marker: Lease) -> None:
    for item in garbage:
        if not marker.is_safely_held:
            raise TunelatheError(f"The hold on {store.url} could not be kept, so this stopped. Run it again.")
        item.remove()


def _in_store(store: Store, files: Files, roots: Roots) -> Iterator[Garbage]:
    open_runs = {run for run, record in roots.runs.items() if record.finished is None}  # whose steps may be on pools
    waiting = store.read_all(StoredRequest, files["requests"]) if open_runs else {}
    wanted = {
        "runs": roots.runs.keys(),
        EVALUATIONS: roots.runs.keys(),
        "reports": roots.reported,
        "requests": {Path(name).stem for name, request in waiting.items() if request.run in open_runs},
        "steps": roots.keys,
        "logs": roots.keys,
        "blobs": roots.blobs,
        "checkpoints": roots.unfinished_keys,
        "deployed": roots.deployed,
        "uploads": roots.uploads,
        "leases": roots.history.holders.keys(),
        DAMAGED: {digest for digest in roots.blobs if blob_name(digest) not in files["blobs"]},
        DROPPED: roots.named,
    }
    for folder, kind in _KINDS.items():
        # A listing goes before its files, so that no folder is ever found with some of them.
        for name in sorted(files[folder], key=lambda name: Path(name).name not in roots.named):
            parts = name.split("/")
            subject = parts[1] if folder in ("checkpoints", "uploads") else parts[-1]
            if re.sub(r"\.(json|html|txt)$", "", subject) not in wanted[folder]:
                is_named = folder == "blobs" and subject in roots.named
                remove = functools.partial(_drop, store) if is_named else store.storage.delete
                yield Garbage(kind, name, files[folder][name].size, functools.partial(remove, name))


def _drop(store: Store, blob: str) -> None:
    """Delete a blob that a record names, and leave a note that this was meant."""
    store.storage.write(f"{DROPPED}/{Path(blob).name}", b"")
    store.storage.delete(blob)


def _abandoned_uploads(store: Store, roots: Roots) -> Iterator[Garbage]:
    """Find uploads that nobody will finish.

    Blobs are written only by those whom gc waits for, and checkpoints only by running steps.
    """
    for upload in store.storage.unfinished():
        folder, _, rest = upload.name.partition("/")
        is_old = time.time() - upload.stat.modified > _SMALL_WRITE_SECONDS
        if folder == "checkpoints":
            is_abandoned = (
                rest.partition("/")[0] not in roots.running_keys and upload.stat.modified < roots.history.as_of
            )
        else:
            is_abandoned = folder in ("blobs", "uploads") or (
                is_old and folder in (*_KINDS, ANSWERS, "recipes", "registry")
            )
        if is_abandoned:
            yield Garbage("abandoned uploads", upload.name, upload.stat.size, upload.discard)
