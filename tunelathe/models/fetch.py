"""Pins the base model, and the step that fetches it."""

import shutil
from pathlib import Path

from tunelathe.errors import InputError
from tunelathe.files import files_under, link_or_copy, parse_json, size_of
from tunelathe.models import hub
from tunelathe.models.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    CONFIG,
    TOKENIZER,
    TOKENIZER_SOURCES,
    has_weights,
    model_files,
    shards_in,
)
from tunelathe.models.source import ModelFiles, pinned_files
from tunelathe.progress import Progress
from tunelathe.recipe.model import Model
from tunelathe.site.access import Access
from tunelathe.store.registry import find_version, is_reference, refuse_forgotten
from tunelathe.store.sources import fetch_files, pin_files
from tunelathe.store.store import Store, open_store
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import FetchModel


def address_of(source: str) -> str:
    """What a site's `allow.sources` is compared with."""
    if is_reference(source):
        return f"registry://{source.replace('@', '/')}"
    return source if "://" in source or Path(source).is_absolute() else f"hf://{source}"


def pin_model(model: Model, notices: list[str], store: Store | None = None, access: Access | None = None) -> FetchModel:
    """Fix a model to its present files. A LoRA adapter is pinned with the model beside it, or else the one it names.

    A lone JSON file, which is a config or a saved skeleton, is pinned too, though only `plan` can use it.
    """
    pin = _pin_files(model, notices, store)
    names = set(pin.hub.files if pin.hub else pin.files)
    if ADAPTER_CONFIG not in names:
        return pin
    base = _base_named(model.source, pinned_files(pin, store))
    adapter = _only(pin, {*ADAPTER_FILES, *(TOKENIZER_SOURCES if TOKENIZER in names else ())})
    if CONFIG in names and has_weights(names):
        return _only(pin, names - set(ADAPTER_FILES)).model_copy(update={"adapter": adapter})
    lacking = f"{model.source} is a LoRA adapter, and its base model"
    remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to where that is."
    if base is None:
        raise InputError(f"{lacking} is not named. {remedy}")
    try:
        if access:
            access.check(model.source, address_of(base.source))
        pin = _pin_files(base, notices, store)
    except InputError as error:
        raise type(error)(f"{lacking}, {base.source}, cannot be used. {error} {remedy}") from None
    if ADAPTER_CONFIG in (pin.hub.files if pin.hub else pin.files):
        raise InputError(f"{lacking}, {base.source}, has an adapter too. Import that one, and name it as NAME@NUMBER.")
    return pin.model_copy(update={"adapter": adapter})


def _base_named(source: str, files: ModelFiles) -> Model | None:
    """The model that an adapter's config names. A relative path starts here, in the adapter's folder, or beside it."""
    config = parse_json(files[ADAPTER_CONFIG].read(), ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA" or config.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"{config.get('peft_type')} for {config.get('task_type')}"
        raise InputError(f"The adapter in {source} is {kind}. Only LoRA for CAUSAL_LM can be merged into its model.")
    if not files.keys() & set(ADAPTER_FILES) - {ADAPTER_CONFIG}:
        raise InputError(f"{source} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Save the adapter there again.")
    name = str(config.get("base_model_name_or_path") or "")
    if not name:
        return None
    starts = [Path.cwd(), Path(source), Path(source).parent] if Path(source).is_absolute() else []
    folder = next((start / name for start in starts if (start / name).is_dir()), None)
    if folder or address_of(name) != f"hf://{name}":
        return Model(source=str(folder or name))
    return Model(source=name, revision=config.get("revision"))


def _only(pin: FetchModel, names: set[str]) -> FetchModel:
    if pin.hub:
        return FetchModel(hub=pin.hub.model_copy(update={"files": sorted(names.intersection(pin.hub.files))}))
    return FetchModel(files={name: file for name, file in pin.files.items() if name in names})


def _pin_files(model: Model, notices: list[str], store: Store | None) -> FetchModel:
    source = model.source
    if address_of(source) == f"hf://{source}":
        return FetchModel(hub=hub.pin_hub_model(source, model.revision, notices))
    if model.revision is not None:
        raise InputError(f"model.revision is for Hub models, and {source} is not one. Remove it.")
    if is_reference(source):
        log, version = find_version(store or open_store(), source)
        refuse_forgotten(log, version)
        if "model" not in version.folders:
            raise InputError(f"{source} is an imported engine, which cannot be trained. Import its float weights.")
        return FetchModel(stored=version.folders["model"], registered=f"{log.name}@{version.number}")
    if source.endswith(".gguf"):
        raise InputError(f"{source} is a GGUF file, which cannot be trained. Use the model that it was made from.")

    def read(name: str) -> bytes:
        return pinned_files(FetchModel(files=pin_files(source, lambda _: [name])), None)[name].read()

    def choose(names: list[str]) -> list[str]:
        return model_files(names, source, read)

    files = pin_files(source, choose)
    if len(files) == 1 and source.endswith(".json"):
        return FetchModel(files={CONFIG: next(iter(files.values()))})
    if CONFIG not in files:  # a lone file is pinned without being chosen
        choose(list(files))
    return FetchModel(files=files)


def fetch_model(work: FetchModel, inputs: Inputs, context: Context) -> Result:
    weights, tokenizer = context.folder("weights"), context.folder("tokenizer")
    if work.stored:
        stored = files_under(inputs["model"])
        for name in model_files(stored, "The model", lambda name: stored[name].read_bytes()):
            (weights / name).parent.mkdir(exist_ok=True)
            link_or_copy(stored[name], weights / name)
    _download(work, weights, context)
    if pickled := [path for path in shards_in(weights) if path.suffix == ".bin"]:
        from tunelathe.models.pickled import replace_with_safetensors

        replace_with_safetensors(pickled)
    if work.adapter:
        from tunelathe.models.adapters import merge_adapter

        adapter = _download(work.adapter, context.folder("adapter"), context)
        context.progress(Progress("merging the adapter"))
        weights = merge_adapter(weights, adapter, context.folder("merged"))
    for name in TOKENIZER_SOURCES:
        if (weights / name).exists():
            (tokenizer / name).parent.mkdir(exist_ok=True)
            (weights / name).rename(tokenizer / name)
    shutil.copyfile(weights / CONFIG, tokenizer / CONFIG)  # it names stop tokens and the vocabulary's size
    return Result({"weights": weights, "tokenizer": tokenizer}, {"bytes": size_of(weights)})


def _download(work: FetchModel, target: Path, context: Context) -> Path:
    if work.hub:
        for done, name in enumerate(work.hub.files):
            context.progress(Progress(name, done, len(work.hub.files)))
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(hub.download(work.hub, name), target / name)
    fetch_files(work.files, target, context)
    return target
