"""Pins the base model, and the step that fetches it."""

import shutil
from pathlib import Path

from tunelathe.errors import InputError
from tunelathe.files import files_under, link_or_copy, size_of
from tunelathe.models import hub
from tunelathe.models.folder import ADAPTER_CONFIG, CONFIG, TOKENIZER_SOURCES, model_files, shards_in
from tunelathe.models.source import pinned_files
from tunelathe.progress import Progress
from tunelathe.recipe.model import Model
from tunelathe.store.registry import find_version, is_reference
from tunelathe.store.sources import fetch_files, pin_files
from tunelathe.store.store import Store, open_store
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import FetchModel


def address_of(source: str) -> str:
    """What a site's `allow.sources` is compared with."""
    if is_reference(source):
        return f"registry://{source.replace('@', '/')}"
    return source if "://" in source or Path(source).is_absolute() else f"hf://{source}"


def pin_model(model: Model, notices: list[str], store: Store | None = None) -> FetchModel:
    """Fix a model to its present files.

    A lone JSON file, which is a config or a saved skeleton, is pinned too, though only `plan` can use it.
    """
    source = model.source
    if address_of(source) == f"hf://{source}":
        return FetchModel(hub=hub.pin_hub_model(source, model.revision, notices))
    if model.revision is not None:
        raise InputError(f"model.revision is for Hub models, and {source} is not one. Remove it.")
    if is_reference(source):
        log, version = find_version(store or open_store(), source)
        if "model" not in version.folders:
            raise InputError(f"{source} is an imported GGUF file, which cannot be trained. Import its float weights.")
        return FetchModel(stored=version.folders["model"], registered=f"{log.name}@{version.number}")
    if source.endswith(".gguf"):
        raise InputError(f"{source} is a GGUF file, which cannot be trained. Use the model that it was made from.")

    def read(name: str) -> bytes:
        return pinned_files(FetchModel(files=pin_files(source, lambda _: [name])), None)[name].read()

    def choose(names: list[str]) -> list[str]:
        if ADAPTER_CONFIG in names and CONFIG in names:
            notices.append(f"The LoRA adapter in {source} is not used. To start from it, merge it into the model.")
        return model_files(names, source, read)

    files = pin_files(source, choose)
    if len(files) == 1 and source.endswith(".json"):
        return FetchModel(files={CONFIG: next(iter(files.values()))})
    if CONFIG not in files:  # a lone file is pinned without being chosen
        choose(list(files))
    return FetchModel(files=files)


def fetch_model(work: FetchModel, inputs: Inputs, context: Context) -> Result:
    weights, tokenizer = context.folder("weights"), context.folder("tokenizer")
    if work.hub:
        for done, name in enumerate(work.hub.files):
            context.progress(Progress(name, done, len(work.hub.files)))
            (weights / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(hub.download(work.hub, name), weights / name)
    if work.stored:
        stored = files_under(inputs["model"])
        for name in model_files(stored, "The model", lambda name: stored[name].read_bytes()):
            (weights / name).parent.mkdir(exist_ok=True)
            link_or_copy(stored[name], weights / name)
    fetch_files(work.files, weights, context)
    if pickled := [path for path in shards_in(weights) if path.suffix == ".bin"]:
        from tunelathe.models.pickled import replace_with_safetensors

        replace_with_safetensors(pickled)
    for name in TOKENIZER_SOURCES:
        if (weights / name).exists():
            (tokenizer / name).parent.mkdir(exist_ok=True)
            (weights / name).rename(tokenizer / name)
    shutil.copyfile(weights / CONFIG, tokenizer / CONFIG)  # it names stop tokens and the vocabulary's size
    return Result({"weights": weights, "tokenizer": tokenizer}, {"bytes": size_of(weights)})
