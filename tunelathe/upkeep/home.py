"""Finds the garbage in this machine's TUNELATHE_HOME."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunelathe.environment import home
from tunelathe.files import files_under, remove_path, size_of
from tunelathe.upkeep.roots import Roots
from tunelathe.working_folders import abandoned_in

_COPIES_OF_BLOBS = ("blobs/", "rows/")
"""The parts of the cache whose files are named by their SHA-256."""


@dataclass(frozen=True)
class Garbage:
    kind: str
    name: str
    bytes: int
    remove: Callable[[], object]

    @classmethod
    def at(cls, path: Path, kind: str) -> "Garbage":
        return cls(kind, str(path), size_of(path), functools.partial(remove_path, path))


def garbage_at_home(roots: Roots, stored: set[str], *, whole_cache: bool, even_if_busy: bool) -> Iterator[Garbage]:
    """`stored` has the digests that are known to be this store's.

    The cache serves every store, so while any step is at work here only this store's own garbage leaves it.
    """
    scratch = home() / "scratch"
    abandoned = abandoned_in(scratch)
    is_idle = even_if_busy or set(abandoned) >= set(scratch.glob("*"))
    found = dict.fromkeys(abandoned, "abandoned working folders")
    for name, path in files_under(home() / "cache").items():
        if name.startswith(_COPIES_OF_BLOBS) and path.name not in roots.blobs:
            found |= {path: "cached files"} if is_idle or path.name in stored else {}
        elif whole_cache and is_idle and not name.startswith("pins/"):
            found[path] = "cached files"
    found |= dict.fromkeys(_old_engines(roots, stored), "engine folders")
    for path, kind in found.items():
        with contextlib.suppress(FileNotFoundError):
            yield Garbage.at(path, kind)


def _old_engines(roots: Roots, stored: set[str]) -> Iterator[Path]:
    """The folders of engines that this store has had and no longer keeps. Each is named RECIPE-ENGINE-DIGEST."""
    kept = {digest[:8] for digest in roots.blobs}
    known = {digest[:8] for digest in stored}
    # Another machine's gc may have removed the run, and with it all that named the digest.
    titles = {f"{record.name}-{title}" for record in roots.history.records.values() for title in record.engines}
    for path in (home() / "engines").glob("[!.]*"):
        title, _, digest = path.name.rpartition("-")
        if digest not in kept and (digest in known or title in titles):
            yield path
