"""Sizes up training from a model and its adapter built on the meta device, and refuses one that cannot be trained."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from tunelathe.errors import InputError
from tunelathe.models.sizes import Weight
from tunelathe.models.skeleton.meta import meta_model
from tunelathe.models.skeleton.model import Skeleton
from tunelathe.models.tuned import stored_name
from tunelathe.recipe.train import Lora, Train
from tunelathe.train.adapter import add_adapter
from tunelathe.train.memory import kept_per_block


@dataclass(frozen=True)
class Footprint:
    weights: list[Weight]
    adapter: int
    """The parameters that LoRA would train."""
    layers: int
    width: int
    kept_per_block: int
    longest: int
    """Tokens in the longest sequence."""

    @property
    def parameters(self) -> int:
        return sum(weight.elements for weight in self.weights)


def footprint_of(
    config: dict[str, Any], skeleton: Skeleton | None, train: Train, longest: int, problems: list[str]
) -> Footprint:
    if "quantization_config" in config:
        raise InputError("The model is already quantized. Start from its float weights; `method: qlora` saves memory.")
    model = meta_model(config)
    tables = {id(model.get_input_embeddings().weight): "embedding"}
    tables.setdefault(id(model.get_output_embeddings().weight), "head")
    weights = [
        Weight(name, tuple(value.shape), tables.get(id(value), "linear" if value.dim() > 1 else "other"))
        for name, value in model.named_parameters()
    ]
    problems += _disagreements(weights, skeleton) if skeleton else []
    with torch.device("meta"):
        try:
            add_adapter(model, Lora() if train.method == "full" else train.lora)
        except InputError as error:
            problems.append(str(error))
            add_adapter(model, Lora())
    problems += _unmergeable(model, skeleton) if skeleton and train.method != "full" and not problems else []
    if train.objective == "rm" and config["model_type"] not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        problems.append(f"transformers has no reward model of the type {config['model_type']}. Choose another model.")
    adapter = sum(value.numel() for value in model.parameters() if value.requires_grad)
    text = model.config.get_text_config()
    return Footprint(weights, adapter, text.num_hidden_layers, text.hidden_size, kept_per_block(text), longest)


def _unmergeable(model: torch.nn.Module, skeleton: Skeleton) -> list[str]:
    try:
        for name, _ in model.named_parameters():
            if ".lora_A" in name:
                stored_name(name.rpartition(".lora_")[0], skeleton.tensors)
    except InputError as error:
        return [str(error)]
    return []


def _disagreements(weights: list[Weight], skeleton: Skeleton) -> list[str]:
    """transformers renames some tensors as it loads, so an absent name counts only when numbers are missing too."""
    absent = []
    for weight in weights:
        stored = skeleton.tensors.get(weight.name) or skeleton.tensors.get(weight.name.partition(".")[2])
        if stored is None:
            absent.append(weight.name)
        elif stored.shape != weight.shape:
            return [
                f"config.json makes {weight.name} {list(weight.shape)}, and the weights have {list(stored.shape)}. "
                "Use the config that was saved with them."
            ]
    if absent and sum(t.elements for t in skeleton.tensors.values()) < sum(weight.elements for weight in weights):
        return [
            f"The model's files lack {len(absent)} of its weights, such as {absent[0]}. "
            "Check that it is a whole causal language model."
        ]
    return []
