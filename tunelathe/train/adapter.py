"""Adds LoRA layers to a model, and saves them in peft's format with nothing that varies between equal runs."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelathe.errors import InputError, suggestion
from tunelathe.files import write_json
from tunelathe.models.tuned import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS
from tunelathe.recipe.train import Lora


def add_adapter(model: PreTrainedModel, lora: Lora, token_ids: list[int] | None = None) -> dict[str, Any]:
    """Changes `model` in place, leaving trainable only the adapter and those tokens' rows. Returns peft's config."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    layers = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }
    # By these names peft adapts fused experts too, which checkpoints hold in another form.
    has_experts = any(".experts." in name and value.ndim == 3 for name, value in model.named_parameters())
    targets = sorted(lora.targets or layers.keys() - ({"gate_proj", "up_proj", "down_proj"} if has_experts else set()))
    for target in targets:
        if target not in layers:
            raise InputError(
                f"train.lora.targets: the model has no linear layer '{target}'. {suggestion(target, layers)}"
            )
    config: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": targets,
        "fan_in_fan_out": isinstance(layers[targets[0]], Conv1D),
    }
    if token_ids:
        tables = [name for name, module in model.named_modules() if module in (embedding, head)]
        tied = head.weight is embedding.weight  # then peft ties the rows too
        config["trainable_token_indices"] = token_ids if tied else dict.fromkeys(tables, token_ids)
    get_peft_model(model, LoraConfig(**config))
    return config


def save_adapter(trained: dict[str, torch.Tensor], config: dict[str, Any], folder: Path) -> None:
    """peft's own way would save the base's path, and the targets in the order of a set."""
    tensors = {ADAPTER_PREFIX + name.replace(".default", ""): tensor for name, tensor in trained.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, {"peft_type": "LORA"} | config)
