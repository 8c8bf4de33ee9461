"""Finds what a REF names, and brings it to this machine to be run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from tunelathe.engines.folders import tokenizer_folder
from tunelathe.engines.protocol import Serves, backend_named, backend_of
from tunelathe.engines.session import Demand
from tunelathe.errors import InputError, suggestion
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.versions import version_of, versions_of
from tunelathe.recipe.engines import Engine
from tunelathe.site.machine import this_machine
from tunelathe.site.model import Site
from tunelathe.store.registry import Version, find_version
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
    def engine(self) -> Engine | None:
        """None for a Hugging Face folder."""
        return TypeAdapter(Engine).validate_python(self.version.engine) if self.version.engine else None


def resolve(store: Store, reference: str, *, prefer_server: bool = False) -> Runnable:
    """A run or NAME@ALIAS, alone for what would ship, or followed by /ENGINE or /model."""
    owner, _, name = reference.partition("/")
    if "@" in owner:
        log, version = find_version(store, owner)
        version = _part_of(version, name, owner)
        return Runnable(f"{log.name}@{version.number}/{version.title}", version)
    record = find_run(store, owner)
    if prefer_server and not name:
        built = versions_of(record).items()
        name = next((n for n, v in built if v.engine and isinstance(backend_named(v.engine["backend"]), Serves)), "")
    version = version_of(record, name)
    return Runnable(f"{record.run}/{version.title}", version)


def _part_of(version: Version, name: str, owner: str) -> Version:
    if name in ("", version.title) or (name == "engine" and version.engine):
        return version
    if name == "model" and "model" in version.folders:
        folders = {key: digest for key, digest in version.folders.items() if key != "engine"}
        return version.model_copy(update={"title": "model", "engine": None, "folders": folders, "quality": None})
    parts = {version.title, *version.folders.keys() & {"model"}}
    raise InputError(f"{owner} has nothing called '{name}'. {suggestion(name, parts)}")


@contextlib.contextmanager
def brought(store: Store, runnable: Runnable, site: Site) -> Iterator[tuple[Path, Context]]:
    with scratch_folder() as scratch:
        folder = store.blobs.get_folder(runnable.version.digest, scratch / "files")
        yield folder, Context(scratch, machine=this_machine(site.tools))


@contextlib.contextmanager
def loaded(store: Store, runnable: Runnable, site: Site) -> Iterator["Chat"]:
    from tunelathe.engines.chat import Chat
    from tunelathe.evaluate.subject import tokenizer_for
    from tunelathe.models.tokenizer import ChatTokenizer

    with brought(store, runnable, site) as (folder, context):
        if (engine := runnable.engine) is None:
            from tunelathe.engines.torch_session import TorchSession

            tokenizer = ChatTokenizer(folder)
            yield Chat(TorchSession(folder, tokenizer), tokenizer)
            return
        with backend_of(engine).open_session(engine, folder, context, Demand()) as session:
            yield Chat(session, tokenizer_for(session, tokenizer_folder(folder)))
