"""The step that turns what training left into a plain Hugging Face folder.

It works on the checkpoint's files, one tensor at a time, so it needs little memory and keeps the base's names. An
adapter trained on 4-bit weights is merged into the float ones.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from tunelathe.files import copy_files, read_json, write_json
from tunelathe.models.architecture import loaded_names, name_of, stored_names
from tunelathe.models.folder import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    CONFIG,
    FACTS,
    NAMED_WEIGHTS,
    WEIGHT_INDEX,
    WEIGHTS,
    TunedFacts,
    shards_in,
)
from tunelathe.models.portable import make_portable, text_config
from tunelathe.models.skeleton.meta import meta_model
from tunelathe.models.tensor_files import Slot, read_slots, read_tensor, write_tensors
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"

TensorSources = dict[str, tuple[Path, Slot]]
"""Each tensor's file and form, by its name in the checkpoint."""


def merge(inputs: Inputs, context: Context, new_head: Path | None = None) -> Result:
    """`new_head` is a file of tensors that take the place of the output layer."""
    tuned = inputs["adapter"]
    merged = context.folder("model")
    config = read_json(inputs["weights"] / CONFIG)
    facts = TunedFacts.model_validate(read_json(tuned / FACTS))
    model = meta_model(config)
    dtype = getattr(torch, facts.dtype)
    sources, added = _tensors_in(shards_in(inputs["weights"])), TensorSources()
    if not (tuned / ADAPTER_CONFIG).exists():
        trained = _tensors_in(shards_in(tuned))
        sources, added = trained, _untrained(model, sources, trained)
    head = f"{name_of(model, model.get_output_embeddings())}."
    files = list(dict.fromkeys(path for path, _ in sources.values()))
    sources |= added
    if new_head:
        dropped = {key for key, loaded in loaded_names(model, sources).items() if loaded.name.startswith(head)}
        sources = {key: sources[key] for key in sources if key not in dropped} | _tensors_in([new_head])
    changes = _Changes(tuned, stored_names(model, sources), head, facts.vocab_size)
    shards: dict[str, dict[str, Slot]] = {}
    for name, (path, slot) in sources.items():
        file = (path if path in files else files[-1]).name if len(files) > 1 else WEIGHTS
        shards.setdefault(file, {})[name] = changes.slot(name, slot).in_floats_of(dtype)
    count = itertools.count()

    def make(name: str) -> torch.Tensor:
        context.progress(Progress(name, next(count), len(sources)))
        tensor = changes.apply(name, read_tensor(sources[name][0], name))
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    for file, slots in shards.items():
        write_tensors(merged / file, slots, make)
    size = sum(slot.bytes for slots in shards.values() for slot in slots.values())
    if len(files) > 1:
        weight_map = {name: file for file, slots in shards.items() for name in sorted(slots)}
        write_json(merged / WEIGHT_INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    copy_files(inputs["tokenizer"], merged)
    write_json(merged / CONFIG, _config(config, facts))
    make_portable(merged)
    return Result({"model": merged}, {"bytes": size, "dtype": facts.dtype})


def _tensors_in(shards: list[Path]) -> TensorSources:
    return {name: (path, slot) for path in shards for name, slot in read_slots(path).items()}


def _untrained(model: PreTrainedModel, base: TensorSources, trained: TensorSources) -> TensorSources:
    """What full training left alone: other towers, buffers, and tensors that transformers does not load at all."""
    weights, places = model.state_dict(keep_vars=True), loaded_names(model, [*base, *trained])
    replaced = {id(weights[places[name].name]) for name in trained if name in places}  # a tied copy is stale too
    return {
        name: source
        for name, source in base.items()
        if name not in trained and not (name in places and id(weights[places[name].name]) in replaced)
    }


def _config(config: dict[str, Any], facts: TunedFacts) -> dict[str, Any]:
    config.pop(NAMED_WEIGHTS, None)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part |= {key: facts.dtype for key in ("dtype", "torch_dtype") if part.get(key)}
    text_config(config)["vocab_size"] = facts.vocab_size
    return config


class _Changes:
    """Matches all that an adapter holds to tensors of the checkpoint, before any weight is touched."""

    def __init__(self, folder: Path, stored: dict[str, str], head: str, vocab_size: int) -> None:
        def target(layer: str) -> str:
            return stored[f"{layer.removeprefix(ADAPTER_PREFIX)}.weight"]

        self._config = read_json(folder / ADAPTER_CONFIG)
        self._tensors = load_file(folder / ADAPTER_WEIGHTS) if self._config else {}
        self._vocab_size, self._head_bias = vocab_size, stored.get(f"{head}bias")
        self._low_rank = {target(n.rpartition(".lora_")[0]): n for n in self._tensors if ".lora_A" in n}
        self._rows = {target(n.removesuffix(_TOKEN_ROWS)): n for n in self._tensors if _TOKEN_ROWS in n}
        ids = self._config.get("trainable_token_indices") or []
        self._token_ids: list[int] = next(iter(ids.values())) if isinstance(ids, dict) else ids
        if self._rows and f"{head}weight" in stored:  # a tied checkpoint may still hold a copy for the output layer
            self._rows.setdefault(stored[f"{head}weight"], next(iter(self._rows.values())))

    def slot(self, name: str, slot: Slot) -> Slot:
        return Slot((self._vocab_size, *slot.shape[1:]), slot.dtype) if self._has_token_rows(name) else slot

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if a := self._low_rank.get(name):
            down, up = self._tensors[a].float(), self._tensors[a.replace(".lora_A", ".lora_B")].float()
            factors = (down.T, up.T) if self._config["fan_in_fan_out"] else (up, down)
            return torch.addmm(weight.float(), *factors, alpha=self._config["lora_alpha"] / self._config["r"])
        if self._has_token_rows(name):
            grown = torch.zeros(self._vocab_size, *weight.shape[1:])
            grown[: len(weight)] = weight
            if name in self._rows:
                grown[self._token_ids] = self._tensors[self._rows[name]].float()
            return grown
        return weight

    def _has_token_rows(self, name: str) -> bool:
        return bool(self._rows) and (name in self._rows or name == self._head_bias)
