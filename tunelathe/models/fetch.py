"""Pins the base model, and the step that fetches it."""

import shutil
from pathlib import Path

from tunelathe.errors import InputError
from tunelathe.files import files_under, link_or_copy, read_json, size_of
from tunelathe.models import hub
from tunelathe.models.layout import CONFIG, PICKLE_INDEX, TOKENIZER_SOURCES, WEIGHT_INDEX, model_files, weight_files
from tunelathe.recipe.model import Model
from tunelathe.store.registry import find_version, is_reference
from tunelathe.store.sources import fetch_files, pin_files
from tunelathe.store.store import Store, open_store
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.model import FetchModel


def address_of(source: str) -> str:
    """What a site's `allow.sources` is compared with."""
    if is_reference(source):
        return f"registry://{source.replace('@', '/')}"
    return source if "://" in source or Path(source).is_absolute() else f"hf://{source}"


def pin_model(model: Model, notices: list[str], store: Store | None = None) -> FetchModel:
    """A lone JSON file, which is a config or a saved skeleton, is pinned too, though only `plan` can use it."""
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
    files = pin_files(source, lambda names: model_files(names, source))
    if len(files) == 1 and source.endswith(".json"):
        return FetchModel(files={CONFIG: next(iter(files.values()))})
    model_files(files, source)  # a lone file is pinned without being chosen
    return FetchModel(files=files)


def fetch_model(work: FetchModel, inputs: Inputs, context: Context) -> Result:
    weights, tokenizer = context.folder("weights"), context.folder("tokenizer")
    if work.hub:
        for done, name in enumerate(work.hub.files):
            context.progress(done, len(work.hub.files), name)
            (weights / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(hub.download(work.hub, name), weights / name)
    if work.stored:
        for name in model_files(files_under(inputs["model"]), "The model"):
            link_or_copy(inputs["model"] / name, weights / name)
    fetch_files(work.files, weights, context)
    shards = {shard for index in (WEIGHT_INDEX, PICKLE_INDEX) for shard in listed_shards(read_json(weights / index))}
    if missing := sorted(shard for shard in shards if not (weights / shard).exists()):
        raise InputError(f"The model lacks {missing[0]}, which its index lists. Download it again.")
    if pickled := [weights / name for name in weight_files(files_under(weights)) if name.endswith(".bin")]:
        from tunelathe.models.pickled import replace_with_safetensors

        replace_with_safetensors(pickled)
    for name in TOKENIZER_SOURCES:
        if (weights / name).exists():
            (tokenizer / name).parent.mkdir(exist_ok=True)
            (weights / name).rename(tokenizer / name)
    shutil.copyfile(weights / CONFIG, tokenizer / CONFIG)  # it names stop tokens and the vocabulary's size
    return Result({"weights": weights, "tokenizer": tokenizer}, {"bytes": size_of(weights)})


def listed_shards(index: dict[str, object]) -> set[str]:
    weight_map = index.get("weight_map")
    return set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
