"""Says what takes the room, in a store and in this machine's TUNELATHE_HOME."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tunelathe.environment import home
from tunelathe.files import files_under
from tunelathe.store.answers import ANSWERS
from tunelathe.store.blobs import blob_name
from tunelathe.store.storage import Stat
from tunelathe.store.store import Store
from tunelathe.upkeep.home import Garbage
from tunelathe.upkeep.roots import Roots

_APART = {ANSWERS: "stored answers", "checkpoints": "checkpoints", "uploads": "deployed files"}


class Usage(NamedTuple):
    place: str
    """`store` or `home`."""
    what: str
    bytes: int


def usage_of(store: Store, files: dict[str, dict[str, Stat]], roots: Roots, garbage: list[Garbage]) -> list[Usage]:
    """The size of all but the garbage. Each byte is counted once."""
    gone = {item.name for item in garbage}
    owners = defaultdict[str, list[str]](list)
    for owner, blobs in roots.blobs_of.items():
        for digest in blobs:
            owners[blob_name(digest)].append(owner)
    sizes = Counter(dict.fromkeys(sorted((owner for owner in roots.blobs_of if "@" in owner), key=_in_order), 0))
    for folder, found in (files | {ANSWERS: store.storage.walk(ANSWERS)}).items():
        for name in sorted(found.keys() - gone):
            what = _sharers(owners[name]) if folder == "blobs" else _APART.get(folder, "records, reports and logs")
            sizes[what] += found[name].size
    return [*(Usage("store", what, size) for what, size in sizes.items()), *_at_home(store, gone)]


def _in_order(version: str) -> tuple[str, int]:
    name, _, number = version.partition("@")
    return name, int(number)


def _sharers(owners: list[str]) -> str:
    """Whom a blob is counted for. A version comes before the runs that only found its files in the store."""
    versions = [owner for owner in owners if "@" in owner]
    names = {owner.partition("@")[0] for owner in versions or owners}
    if len(versions) == 1:
        return versions[0]
    if len(names) != 1:
        return "shared by several names"
    (name,) = names
    if versions:
        return f"{name}, shared by its versions"
    return f"{name}, other runs" if name[:1].isalnum() else "evaluations and running steps"


def _at_home(store: Store, gone: set[str]) -> Iterator[Usage]:
    """The home's folders. A file that is a link to a stored or a cached one takes no room of its own."""
    for folder in sorted(home().glob("*/")):
        if str(folder) == store.url:
            continue
        size = 0
        for path in files_under(folder).values():
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                is_link = stat.st_nlink > 1 and folder.name in ("engines", "scratch")
                size += 0 if is_link or _is_within(path, gone) else stat.st_size
        if size:
            yield Usage("home", folder.name, size)


def _is_within(path: Path, names: set[str]) -> bool:
    return any(str(each) in names for each in (path, *path.parents))
