"""Adds a model that was made elsewhere to the registry: an export, a Hugging Face folder, or a GGUF file."""

from pathlib import Path

from tunelathe.backends.gguf.adopt import adopt
from tunelathe.backends.gguf.programs import MODEL_FILE
from tunelathe.data.label_tokenizer import open_tokenizer
from tunelathe.errors import InputError
from tunelathe.files import copy_files, read_json
from tunelathe.model_kinds import kind_of_config
from tunelathe.models.fetch import fetch_model, pin_model
from tunelathe.models.folder import CONFIG, missing_parts
from tunelathe.models.skeleton.read import read_skeleton
from tunelathe.models.source import pinned_files
from tunelathe.recipe.base import validate
from tunelathe.recipe.model import Model
from tunelathe.registry.exports import export_at
from tunelathe.registry.versions import Move, register
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import check_names, is_reference
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.sources import fetch_file, pin_files
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.base import Context


def import_model(store: Store, source: str, name: str, alias: str | None, why: str | None) -> Move:
    check_names(name, alias)
    with export_at(source) as export:
        if export:
            store.mark_format()
            with apart_from_gc(store):
                version = export.stored_in(store, f"an export of {export.manifest.reference}")
                return register(store, name, version, alias, why or "Imported.")
    model = validate(Model, source, "The model", Path.cwd())
    if is_reference(model.source):
        raise InputError(f"{source} is already in the registry. Use `tunelathe promote`.")
    with scratch_folder() as scratch:
        fetch = _gguf if source.lower().endswith(".gguf") else _hugging_face
        folders, version = fetch(model, store, Context(scratch))
        store.mark_format()
        with apart_from_gc(store):
            version.folders = {role: store.blobs.put_folder(folder) for role, folder in folders.items()}
            return register(store, name, version, alias, why or "Imported.")


def _hugging_face(model: Model, store: Store, context: Context) -> tuple[dict[str, Path], Version]:
    pin = pin_model(model, context.notices, store)
    files = pinned_files(pin, store)
    if problems := missing_parts(files, model.source):
        raise InputError("\n".join(problems))
    read_skeleton(files)  # refuses a truncated file
    inputs = {"model": store.blobs.get_folder(pin.stored, context.scratch / "base")} if pin.stored else {}
    fetched = fetch_model(pin, inputs, context).outputs
    tokenizer = context.folder("as-served")
    open_tokenizer(fetched["tokenizer"]).save(tokenizer)
    copy_files(tokenizer, fetched["weights"])
    kind = kind_of_config(read_json(fetched["weights"] / CONFIG))
    hub = (pin.adapter or pin).hub
    source = f"{model.source} at {hub.commit}" if hub else model.source
    return {"model": fetched["weights"], "tokenizer": tokenizer}, Version(source=source, kind=kind.name, folders={})


def _gguf(model: Model, store: Store, context: Context) -> tuple[dict[str, Path], Version]:
    location = model.source if "://" in model.source else str(Path(model.source).absolute())
    file, *others = pin_files(location, list).values()
    if others:
        raise InputError(f"{location} is several files. Name one.")
    engine, tokenizer = context.folder("engine"), context.folder("tokenizer")
    fetch_file(file, engine / MODEL_FILE)
    settings = adopt(engine, tokenizer, Path(location).name)
    version = Version(source=model.source, title=settings.title, engine=settings.model_dump(), folders={})
    return {"engine": engine, "tokenizer": tokenizer}, version
