"""The step that turns what training left into a plain Hugging Face folder.

It works on the checkpoint's files, one tensor at a time, so it needs little memory and keeps the base's names. An
adapter trained on 4-bit weights is merged into the float ones.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tunelathe.files import copy_files, read_json, write_json
from tunelathe.models.layout import CONFIG, GENERATION_CONFIG, WEIGHT_INDEX
from tunelathe.models.portable import make_portable
from tunelathe.models.tensor_files import Slot, read_slots, read_tensor, write_tensors
from tunelathe.models.tuned import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FACTS, REWARD_HEAD, TunedFacts, stored_name
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.model import Merge

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_HEAD = "lm_head."


def merge(work: Merge, inputs: Inputs, context: Context) -> Result:
    tuned, merged = inputs["adapter"], context.folder("model")
    base = inputs["weights"] if (tuned / ADAPTER_CONFIG).exists() else tuned
    facts = TunedFacts.model_validate(read_json(tuned / FACTS))
    dtype, rewards = getattr(torch, facts.dtype), (tuned / REWARD_HEAD).exists()
    sources = {name: path for path in sorted(base.glob("model*.safetensors")) for name in read_slots(path)}
    shards = {path.name: read_slots(path) for path in dict.fromkeys(sources.values())}
    if rewards:
        sources["score.weight"] = tuned / REWARD_HEAD
        shards = {file: {n: s for n, s in slots.items() if not n.startswith(_HEAD)} for file, slots in shards.items()}
        shards[max(shards)] |= read_slots(tuned / REWARD_HEAD)
    changes = _Changes(tuned, set(sources), facts.vocab_size)
    shards = {
        file: {n: changes.slot(n, s).in_floats_of(dtype) for n, s in slots.items()} for file, slots in shards.items()
    }

    count = itertools.count()

    def make(name: str) -> torch.Tensor:
        context.progress(next(count), len(sources), name)
        tensor = changes.apply(name, read_tensor(sources[name], name))
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    for file, slots in shards.items():
        write_tensors(merged / file, slots, make)
    size = sum(slot.bytes for slots in shards.values() for slot in slots.values())
    if (base / WEIGHT_INDEX).exists():
        weight_map = {name: file for file, slots in shards.items() for name in sorted(slots)}
        write_json(merged / WEIGHT_INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    copy_files(inputs["tokenizer"], merged)
    write_json(merged / CONFIG, _config(read_json(inputs["weights"] / CONFIG), facts))
    if rewards:
        _make_classifier(merged, facts)
    make_portable(merged)
    return Result({"model": merged}, {"bytes": size, "dtype": facts.dtype})


def _config(config: dict[str, Any], facts: TunedFacts) -> dict[str, Any]:
    config |= {key: facts.dtype for key in ("dtype", "torch_dtype") if key in config}
    config.get("text_config", config)["vocab_size"] = facts.vocab_size
    return config


def _make_classifier(folder: Path, facts: TunedFacts) -> None:
    from tokenizers import Tokenizer
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

    config = read_json(folder / CONFIG)
    config |= {"architectures": [CLASSIFIERS[config["model_type"]]], "pad_token_id": facts.pad_token_id}
    write_json(folder / CONFIG, config | {"id2label": {"0": "reward"}, "label2id": {"reward": 0}})
    (folder / GENERATION_CONFIG).unlink(missing_ok=True)
    (folder / "special_tokens_map.json").unlink(missing_ok=True)  # it would bring the old pad token back
    pad = facts.pad_token_id
    pad_token = None if pad is None else Tokenizer.from_file(str(folder / "tokenizer.json")).id_to_token(pad)
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | {"pad_token": pad_token})


class _Changes:
    """Matches all that an adapter holds to tensors of the checkpoint, before any weight is touched."""

    def __init__(self, folder: Path, stored: set[str], vocab_size: int) -> None:
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._tensors = load_file(folder / ADAPTER_WEIGHTS) if self._config else {}
        self._vocab_size = vocab_size
        self._low_rank = {stored_name(n.rpartition(".lora_")[0], stored): n for n in self._tensors if ".lora_A" in n}
        self._rows = {stored_name(n.removesuffix(_TOKEN_ROWS), stored): n for n in self._tensors if _TOKEN_ROWS in n}
        ids = self._config.get("trainable_token_indices") or []
        self._token_ids: list[int] = next(iter(ids.values())) if isinstance(ids, dict) else ids
        if self._rows:  # a tied checkpoint may still hold a copy for the output layer
            self._rows.setdefault(f"{_HEAD}weight", next(iter(self._rows.values())))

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
        return bool(self._rows) and (name in self._rows or name == f"{_HEAD}bias")
