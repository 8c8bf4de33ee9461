"""Adds LoRA layers to a model, and saves them in peft's format with nothing that varies between equal runs."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelathe.errors import InputError, suggestion
from tunelathe.files import write_json
from tunelathe.models.merge import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TRAINING_FACTS
from tunelathe.recipe.train import Lora


def add_adapter(model: PreTrainedModel, lora: Lora) -> LoraConfig:
    """Changes `model` in place, leaving only the adapter trainable."""
    layers = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    targets = sorted(lora.targets or layers)
    for target in targets:
        if target not in layers:
            raise InputError(
                f"train.lora.targets: the model has no linear layer '{target}'. {suggestion(target, layers)}"
            )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=targets,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
    )
    get_peft_model(model, config)
    return config


def save_adapter(model: PreTrainedModel, config: LoraConfig, folder: Path) -> None:
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": parameter.detach().cpu().contiguous()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    # peft's own config would hold the base's path, and its targets in the order of a set.
    write_json(
        folder / ADAPTER_CONFIG,
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": config.r,
            "lora_alpha": config.lora_alpha,
            "target_modules": sorted(config.target_modules or []),
            "fan_in_fan_out": config.fan_in_fan_out,
        },
    )
    write_json(folder / TRAINING_FACTS, {"dtype": str(model.dtype).removeprefix("torch.")})
