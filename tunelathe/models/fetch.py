"""Pins the base model, and the step that fetches it."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from tunelathe.errors import InputError
from tunelathe.files import parse_json, read_json
from tunelathe.models import hub
from tunelathe.models.layout import CONFIG, TOKENIZER_FILES, WEIGHT_INDEX, model_files
from tunelathe.recipe.model import Model
from tunelathe.store.sources import fetch_file, fetch_files, pin_files
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.model import FetchModel


def pin_model(model: Model, notices: list[str]) -> FetchModel:
    if "://" not in model.source and not Path(model.source).is_absolute():
        return FetchModel(hub=hub.pin_hub_model(model.source, model.revision, notices))
    if model.revision is not None:
        raise InputError(f"model.revision is for Hub models, and {model.source} is a folder. Remove it.")
    files = pin_files(model.source, lambda names: model_files(names, model.source))
    model_files(list(files), model.source)  # a lone file is pinned without being chosen
    return FetchModel(files=files)


def peek_file(work: FetchModel, name: str) -> bytes | None:
    """One small file of the model, without its weights."""
    if work.hub:
        return hub.download(work.hub, name).read_bytes() if name in work.hub.files else None
    if name not in work.files:
        return None
    with tempfile.TemporaryDirectory() as folder:
        fetch_file(work.files[name], Path(folder, name))
        return Path(folder, name).read_bytes()


def peek_config(work: FetchModel) -> dict[str, Any]:
    return parse_json(peek_file(work, CONFIG) or b"", CONFIG)


def fetch_model(work: FetchModel, inputs: Inputs, context: Context) -> Result:
    weights, tokenizer = context.folder("weights"), context.folder("tokenizer")
    if work.hub:
        for done, name in enumerate(work.hub.files):
            context.progress(done, len(work.hub.files), name)
            shutil.copyfile(hub.download(work.hub, name), weights / name)
    fetch_files(work.files, weights, context)
    shards = set(read_json(weights / WEIGHT_INDEX).get("weight_map", {}).values())
    if missing := sorted(shard for shard in shards if not (weights / shard).exists()):
        raise InputError(f"The model lacks {missing[0]}, which its index lists. Download it again.")
    for name in TOKENIZER_FILES:
        if (weights / name).exists():
            (weights / name).rename(tokenizer / name)
    shutil.copyfile(weights / CONFIG, tokenizer / CONFIG)  # it names stop tokens and the vocabulary's size
    size = sum(path.stat().st_size for path in weights.iterdir())
    return Result({"weights": weights, "tokenizer": tokenizer}, {"bytes": size})
