"""Old pytorch_model.bin files. They are pickles, which can hold code, so they load only with `weights_only`."""

import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tunelathe.errors import InputError
from tunelathe.files import write_json
from tunelathe.models.folder import PICKLE_INDEX, WEIGHT_INDEX


def load_pickled(path: Path) -> dict[str, torch.Tensor]:
    """Load a pickled checkpoint, mapped where its format allows. Of tensors that are tied, the first is kept."""
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path.name} is damaged, or holds more than tensors and so is not safe to load. "
            "Use a safetensors copy of the model."
        ) from error
    if not isinstance(loaded, dict) or not all(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise InputError(f"{path.name} is not a model's weights. Save the model with transformers' save_pretrained.")
    first: dict[object, str] = {}
    for name, tensor in loaded.items():
        first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
    return {name: loaded[name] for name in first.values()}


def replace_with_safetensors(shards: list[Path]) -> None:
    folder = shards[0].parent
    weight_map: dict[str, str] = {}
    for shard in shards:
        name = f"{shard.stem.removeprefix('pytorch_')}.safetensors"
        tensors = {key: tensor.contiguous().clone() for key, tensor in load_pickled(shard).items()}
        save_file(tensors, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
        shard.unlink()
    if (folder / PICKLE_INDEX).exists():
        (folder / PICKLE_INDEX).unlink()
        write_json(folder / WEIGHT_INDEX, {"metadata": {}, "weight_map": weight_map})
