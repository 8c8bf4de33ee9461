"""Makes the skeleton of whatever model files there are."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pydantic

from tunelathe.errors import InputError
from tunelathe.files import parse_json
from tunelathe.models.folder import CONFIG, weight_files
from tunelathe.models.skeleton import safetensors_header
from tunelathe.models.skeleton.model import MARK, Skeleton, Tensor
from tunelathe.models.source import ModelFile, ModelFiles


def read_config(files: ModelFiles) -> dict[str, Any]:
    """Read a model's config, or that of a saved skeleton that stands in its place."""
    values = _settings(files)
    config = _saved(values).config if MARK in values else values
    if not config:
        raise InputError("This model has no config.json, as a GGUF file has none. Use its Hugging Face folder.")
    return config


def read_skeleton(files: ModelFiles) -> Skeleton:
    values = _settings(files)
    if MARK in values:
        return _saved(values)
    names = weight_files(files, lambda name: files[name].read()) or _other_weights(files)
    weights = [files[name] for name in names if not name.endswith(".json")]
    if not (weights or values):
        raise InputError("There is no safetensors file, GGUF file or config.json there. Check the address.")
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(_part, weights))
        size = sum(pool.map(lambda file: file.size(), weights)) if weights else None
    tensors = {name: tensor for part, _ in parts for name, tensor in part.items()}
    kind = {"bin": "pytorch"}.get(end := weights[0].name.rpartition(".")[2], end) if tensors else "config"
    if not tensors:
        from tunelathe.models.skeleton.meta import tensors_of

        tensors = tensors_of(values)
    metadata = {key: value for _, part in reversed(parts) for key, value in part.items()}
    facts = {"format": kind, "bytes": size, "config": values, "metadata": metadata}
    return Skeleton.model_validate({MARK: 1, "tensors": tensors} | facts)


def _settings(files: ModelFiles) -> dict[str, Any]:
    lone = [name for name in files if name.endswith(".json") and len(files) == 1]
    name = CONFIG if CONFIG in files else next(iter(lone), None)
    return parse_json(files[name].read(), name) if name else {}


def _saved(values: dict[str, Any]) -> Skeleton:
    try:
        return Skeleton.model_validate(values)
    except pydantic.ValidationError:
        raise InputError("This skeleton is damaged, or from a newer release. Save it again with `inspect`.") from None


def _other_weights(files: ModelFiles) -> list[str]:
    found = [name for name in files if name.endswith((".gguf", ".safetensors"))]
    if len({name.partition("-0000")[0] for name in found}) > 1:
        raise InputError(f"There are several models there. Add one's name to the address: {', '.join(found[:8])}.")
    return found or [name for name in files if name.endswith(".bin") and len(files) == 1]


def _part(file: ModelFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if file.name.endswith(".gguf"):
        from tunelathe.models.skeleton import gguf_header

        tensors, metadata = gguf_header.read_header(file)
        return tensors, gguf_header.brief(metadata)
    if file.name.endswith(".safetensors"):
        return safetensors_header.read_header(file)
    if (path := file.path()) is None:  # a pickle has no header, so one that is far away is known by its config
        return {}, {}
    from tunelathe.models.pickled import load_pickled

    loaded = load_pickled(path).items()
    return {name: Tensor(shape=tuple(t.shape), dtype=str(t.dtype).removeprefix("torch.")) for name, t in loaded}, {}
