"""Adds LoRA layers to a model, and saves them in peft's format with nothing that varies between equal runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelathe.errors import InputError, suggestion
from tunelathe.files import write_json
from tunelathe.models.architecture import name_of, other_towers, stored_names
from tunelathe.models.folder import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS
from tunelathe.recipe.train import Lora

_PLAIN_PRODUCTS = ("Conv1D", "FalconLinear", "Linear4bit")
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_EXPERT_LAYERS = frozenset({"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"})


def add_adapter(
    model: PreTrainedModel, lora: Lora, stored: Iterable[str] | None = None, token_ids: list[int] | None = None
) -> dict[str, Any]:
    """Changes `model` in place, leaving trainable only the adapter and those tokens' rows. Returns peft's config.

    `stored` names the tensors of the checkpoint that the adapter will be merged into.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    layers = _chosen_layers(model, lora, stored)
    targets = sorted({name.rpartition(".")[2] for name in layers})
    if sum(name.rpartition(".")[2] in targets for name, _ in model.named_modules()) > len(layers):
        targets = list(layers)  # peft would take their namesakes too
    config: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": targets,
        "fan_in_fan_out": isinstance(next(iter(layers.values())), Conv1D),
    }
    if token_ids:
        tables = [name for name, module in model.named_modules() if module in (embedding, head)]
        tied = head.weight is embedding.weight  # then peft ties the rows too
        config["trainable_token_indices"] = token_ids if tied else dict.fromkeys(tables, token_ids)
    get_peft_model(model, LoraConfig(**config))
    return config


def can_train_tokens(model: PreTrainedModel, stored: Iterable[str] | None) -> bool:
    """Whether the embedding is a plain table with a row for each token, and the checkpoint holds it so."""
    table = model.get_input_embeddings()
    is_plain = isinstance(table, torch.nn.Embedding) and len(table.weight) == model.config.get_text_config().vocab_size
    return is_plain and (stored is None or f"{name_of(model, table)}.weight" in stored_names(model, stored))


def _chosen_layers(model: PreTrainedModel, lora: Lora, stored: Iterable[str] | None) -> dict[str, torch.nn.Module]:
    """The text model's linear layers that the recipe names, or else all that can be adapted."""
    head, towers = model.get_output_embeddings(), {id(weight) for weight in other_towers(model)}
    linear: dict[str, torch.nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and id(module.weight) not in towers
    }
    unfit = _unfit_layers(model, linear, stored)
    fit = sorted({name.rpartition(".")[2] for name in linear} - unfit.keys())
    if not fit:
        raise InputError("LoRA can adapt none of this model's layers. Use `method: full`.")
    for target in lora.targets or ():
        if target in unfit:
            raise InputError(
                f"train.lora.targets: '{target}' cannot be adapted, because {unfit[target]}. "
                f"These can: {', '.join(fit)}. Choose among them, or use `method: full`."
            )
        if target not in fit:
            raise InputError(f"train.lora.targets: the model has no linear layer '{target}'. {suggestion(target, fit)}")
    return {name: module for name, module in linear.items() if name.rpartition(".")[2] in (lora.targets or fit)}


def _unfit_layers(
    model: PreTrainedModel, linear: dict[str, torch.nn.Module], stored: Iterable[str] | None
) -> dict[str, str]:
    """The layers that cannot be adapted, each with the reason."""
    unfit = {}
    direct = None if stored is None else stored_names(model, stored)
    for name, layer in linear.items():
        if direct is not None and f"{name}.weight" not in direct:
            unfit[name.rpartition(".")[2]] = "the checkpoint holds its weight in another form"
        elif type(layer).forward is not torch.nn.Linear.forward and type(layer).__name__ not in _PLAIN_PRODUCTS:
            unfit[name.rpartition(".")[2]] = "it does more than multiply by its weight"
    if model.config.model_type in _MAMBAS:
        unfit["out_proj"] = "Mamba's kernels read its weight directly"
    # By these names peft adapts stacked experts too, even where a shared expert is meant.
    if any(".experts." in name and value.ndim == 3 for name, value in model.named_parameters()):
        unfit |= dict.fromkeys(_EXPERT_LAYERS, "it is a layer of the experts in a mixture of experts")
    return unfit


def save_adapter(trained: dict[str, torch.Tensor], config: dict[str, Any], folder: Path) -> None:
    """Save an adapter in peft's format.

    peft's own way would save the base's path, and the targets in the order of a set.
    """
    tensors = {ADAPTER_PREFIX + name.replace(".default", ""): tensor for name, tensor in trained.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, {"peft_type": "LORA"} | config)
