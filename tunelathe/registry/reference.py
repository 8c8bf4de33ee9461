"""Finds what a REF names, and opens it on this machine."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunelathe.backends.opening import open_chat
from tunelathe.backends.protocol import tokenizer_folder
from tunelathe.data.constraint import Constraint, read_constraint
from tunelathe.data.familiarity import AnyFamiliarity, read_familiarity
from tunelathe.errors import InputError, suggestion
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.conversation import SystemPrompts
from tunelathe.inference.session import Capacity
from tunelathe.pipeline.merging import restore_merged
from tunelathe.pipeline.records import find_run, made_by
from tunelathe.registry.defaults import defaults_of, system_prompts_of
from tunelathe.registry.export_format import MEASURED
from tunelathe.registry.versions import kind_of_version, version_of
from tunelathe.site.machine import this_machine
from tunelathe.site.model import Site
from tunelathe.store.registry import find_version
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.base import Context
from tunelathe.work.defaults import Defaults


@dataclass(frozen=True)
class ResolvedReference:
    reference: str
    """In full, as RUN/NAME or MODEL@NUMBER/NAME."""
    version: Version
    model_name: str | None = None
    """The name in the registry that it has, or that its run would give it."""
    folder: Path | None = None
    """Where its files are, if it is an export."""
    exported_as: str | None = None


@dataclass(frozen=True)
class Checkout:
    """A version's files on this machine, and how it is asked. Opening it needs the store no more."""

    resolved: ResolvedReference
    folder: Path
    context: Context
    defaults: Defaults
    system_prompts: SystemPrompts | None
    constraint: Constraint | None = None
    familiarity: AnyFamiliarity | None = None

    @contextlib.contextmanager
    def open(self, capacity: Capacity) -> Iterator[LocalChatModel]:
        measured = self.folder / MEASURED
        tokenizer = measured if measured.is_dir() else tokenizer_folder(self.folder)
        with open_chat(self.resolved.version.engine_settings, self.folder, tokenizer, self.context, capacity) as chat:
            chat.defaults = self.defaults
            chat.system_prompts = self.system_prompts
            chat.constraint = self.constraint
            chat.familiarity = self.familiarity
            yield chat


def resolve(store: Store, reference: str) -> ResolvedReference:
    """Find what a REF names: a run or NAME@ALIAS, alone for what would ship, or followed by /ENGINE or /model."""
    owner, _, name = reference.partition("/")
    if "@" in owner:
        log, version = find_version(store, owner)
        version = _part_of(store, version, name, owner)
        return ResolvedReference(f"{log.name}@{version.number}/{version.title}", version, log.name)
    record = find_run(store, owner)
    version = version_of(record, name)
    return ResolvedReference(f"{record.run}/{version.title}", version, record.name)


def require_replies(store: Store, resolved: ResolvedReference) -> None:
    """Refuse a version whose kind of model cannot be asked for a reply."""
    if refusal := kind_of_version(store, resolved.version).refusal:
        raise InputError(f"{resolved.reference} {refusal}")


def _part_of(store: Store, version: Version, name: str, owner: str) -> Version:
    if name in ("", version.title) or (name == "engine" and version.engine):
        return version
    if name == "model" and "model" in version.folders:
        restore_merged(store, version)
        merged = version.model_copy(update={"title": "model", "engine": None, "quality": None})
        merged.folders = {key: digest for key, digest in version.folders.items() if key != "engine"}
        if record := made_by(store, version):  # a threshold holds only for the engine that it was certified on
            merged.defaults = version_of(record, name).defaults
        return merged
    parts = {version.title, *version.folders.keys() & {"model"}}
    raise InputError(f"{owner} has nothing called '{name}'. {suggestion(name, parts)}")


@contextlib.contextmanager
def checkout_of(store: Store, resolved: ResolvedReference, site: Site) -> Iterator[Checkout]:
    """Bring a version to this machine, with its defaults, until the block ends."""
    require_replies(store, resolved)
    defaults = defaults_of(store, resolved.version)
    name = resolved.model_name
    system_prompts = system_prompts_of(store, name, resolved.version, defaults) if name else None
    with scratch_folder() as scratch:
        folder = resolved.folder or store.blobs.get_folder(resolved.version.digest, scratch / "files")
        context = Context(scratch, machine=this_machine(site.tools))
        learned = folder / MEASURED
        if digest := resolved.version.folders.get("constraint"):
            learned = store.blobs.get_folder(digest, scratch / "constraint")
        yield Checkout(
            resolved, folder, context, defaults, system_prompts, read_constraint(learned), read_familiarity(learned)
        )


@contextlib.contextmanager
def loaded(store: Store, resolved: ResolvedReference, site: Site) -> Iterator[LocalChatModel]:
    """Load a version with its defaults."""
    with checkout_of(store, resolved, site) as checkout, checkout.open(Capacity()) as chat:
        yield chat
