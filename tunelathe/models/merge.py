"""The step that merges a LoRA adapter into its base, giving a plain Hugging Face folder.

It works on the checkpoint's files, one at a time, so the result keeps the base's tensor names and config spelling.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tunelathe.errors import TunelatheError
from tunelathe.files import copy_files, read_json, write_json
from tunelathe.models.layout import CONFIG, WEIGHT_INDEX
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.model import Merge

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
TRAINING_FACTS = "training.json"


def merge(work: Merge, inputs: Inputs, context: Context) -> Result:
    base, merged = inputs["weights"], context.folder("model")
    # The type that training computed in. Rounding to a narrower one would erase small updates.
    dtype_name = read_json(inputs["adapter"] / TRAINING_FACTS)["dtype"]
    dtype = getattr(torch, dtype_name)
    shards = sorted(base.glob("*.safetensors"))
    adapter = _Adapter(inputs["adapter"], shards)
    size = 0
    for done, shard in enumerate(shards):
        context.progress(done, len(shards), shard.name)
        with safe_open(shard, "pt") as file:
            tensors = {name: adapter.apply(name, file.get_tensor(name), dtype) for name in file.keys()}  # noqa: SIM118
        size += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, merged / shard.name, metadata={"format": "pt"})
    if index := read_json(base / WEIGHT_INDEX):
        write_json(merged / WEIGHT_INDEX, index | {"metadata": {"total_size": size}})
    config = read_json(base / CONFIG)
    config |= {key: dtype_name for key in ("dtype", "torch_dtype") if key in config}
    write_json(merged / CONFIG, config)
    copy_files(inputs["tokenizer"], merged)
    return Result({"model": merged}, {"bytes": size, "dtype": dtype_name})


class _Adapter:
    """Matches every adapted layer to a tensor of the checkpoint before any weight is touched."""

    def __init__(self, folder: Path, shards: list[Path]) -> None:
        config = read_json(folder / ADAPTER_CONFIG)
        self._scale = config["lora_alpha"] / config["r"]
        self._transposed = config["fan_in_fan_out"]
        self._tensors = load_file(folder / ADAPTER_WEIGHTS)
        stored: set[str] = set()
        for shard in shards:
            with safe_open(shard, "pt") as file:
                stored.update(file.keys())
        self._layers: dict[str, str] = {}
        for layer in sorted({name.rpartition(".lora_")[0] for name in self._tensors}):
            name = f"{layer.removeprefix('base_model.model.')}.weight"
            # Older checkpoints, such as GPT-2's, leave out the first part of each name.
            match = next((spelling for spelling in (name, name.partition(".")[2]) if spelling in stored), None)
            if match is None:
                raise TunelatheError(
                    f"The checkpoint has no tensor called {name} to merge into. "
                    "Leave that layer out with train.lora.targets."
                )
            self._layers[match] = layer

    def apply(self, name: str, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if layer := self._layers.get(name):
            update = self._tensors[f"{layer}.lora_B.weight"].float() @ self._tensors[f"{layer}.lora_A.weight"].float()
            weight = weight.float() + self._scale * (update.T if self._transposed else update)
        return weight.to(dtype).contiguous() if weight.is_floating_point() else weight
