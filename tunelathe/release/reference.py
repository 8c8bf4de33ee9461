"""Finds what a REF names, to run it on this machine or to promote it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from tunelathe.engines.protocol import backend_named, tokenizer_folder
from tunelathe.engines.session import Capacity
from tunelathe.errors import InputError, suggestion
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.recipe.engines import AUTO, AnyEngine
from tunelathe.recipe.model import Recipe
from tunelathe.release.defaults import defaults_of
from tunelathe.release.versions import register, version_of, versions_of
from tunelathe.site.machine import this_machine
from tunelathe.site.model import Site
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import Version, check_names, find_version
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.work.base import Context

if TYPE_CHECKING:
    from tunelathe.engines.chat import Chat


@dataclass(frozen=True)
class Runnable:
    reference: str
    """In full, as RUN/NAME or MODEL@NUMBER/NAME."""
    version: Version

    @property
    def engine(self) -> AnyEngine | None:
        """None for a Hugging Face folder."""
        return TypeAdapter(AnyEngine).validate_python(self.version.engine) if self.version.engine else None


def resolve(store: Store, reference: str, *, prefer_server: bool = False) -> Runnable:
    """Find what a REF names: a run or NAME@ALIAS, alone for what would ship, or followed by /ENGINE or /model.

    With `prefer_server`, a run alone that chose no engine itself means its first that has a server of its own.
    """
    owner, _, name = reference.partition("/")
    if "@" in owner:
        log, version = find_version(store, owner)
        version = _part_of(version, name, owner)
        return Runnable(f"{log.name}@{version.number}/{version.title}", version)
    record = find_run(store, owner)
    version = version_of(record, name or (_served_by_default(record) if prefer_server else None))
    return Runnable(f"{record.run}/{version.title}", version)


def _served_by_default(record: RunRecord) -> str | None:
    """Release 0.1 served only engines with a server, and its recipes keep that. None of them chose an engine."""
    built, gate = versions_of(record), record.recipe.get("gate")
    if record.recipe.get("engines") == AUTO or (gate is not None and gate.get("engine") not in built):
        return None
    return next((n for n, v in built.items() if v.engine and backend_named(v.engine["backend"]).has_server), None)


def _part_of(version: Version, name: str, owner: str) -> Version:
    if name in ("", version.title) or (name == "engine" and version.engine):
        return version
    if name == "model" and "model" in version.folders:
        folders = {key: digest for key, digest in version.folders.items() if key != "engine"}
        return version.model_copy(update={"title": "model", "engine": None, "folders": folders, "quality": None})
    parts = {version.title, *version.folders.keys() & {"model"}}
    raise InputError(f"{owner} has nothing called '{name}'. {suggestion(name, parts)}")


@contextlib.contextmanager
def checked_out(store: Store, runnable: Runnable, site: Site) -> Iterator[tuple[Path, Context]]:
    with scratch_folder() as scratch:
        folder = store.blobs.get_folder(runnable.version.digest, scratch / "files")
        yield folder, Context(scratch, machine=this_machine(site.tools))


@contextlib.contextmanager
def loaded(
    store: Store,
    runnable: Runnable,
    site: Site,
    capacity: Capacity | None = None,
    log: Callable[[str], None] | None = None,
) -> Iterator["Chat"]:
    """Load a version with its defaults. `log` gets the output of any server that it starts."""
    from tunelathe.engines.chat import open_chat

    defaults = defaults_of(store, runnable.version)
    with checked_out(store, runnable, site) as (folder, context):
        context.log = log or context.log
        with open_chat(runnable.engine, folder, tokenizer_folder(folder), context, capacity or Capacity()) as chat:
            chat.defaults = defaults
            yield chat


def promote(store: Store, reference: str, alias: str, why: str, warn: Callable[[str], None]) -> dict[str, Any]:
    """Move an alias to what a reference names, without asking the gate."""
    from tunelathe.planning.preflight import shared_name_notices

    version = resolve(store, reference).version
    record = None if "@" in reference else find_run(store, version.run or "")
    name = record.name if record else reference.partition("@")[0]
    check_names(name, alias)
    for notice in shared_name_notices(store, Recipe.model_validate(record.recipe), alias) if record else ():
        warn(notice)
    with apart_from_gc(store):
        return register(store, name, version, alias, why)
