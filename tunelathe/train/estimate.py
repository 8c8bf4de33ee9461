"""Sizes up training from a model and its adapter built on the meta device, and refuses one that cannot be trained."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel, PreTrainedModel

from tunelathe.errors import InputError
from tunelathe.models.architecture import loaded_names, why_unfit
from tunelathe.models.encoder_folder import is_encoder
from tunelathe.models.portable import text_config
from tunelathe.models.skeleton.meta import meta_model
from tunelathe.models.skeleton.model import Skeleton, Weight
from tunelathe.recipe.train import Lora, Train
from tunelathe.train.adapter import add_adapter, can_train_tokens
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
    if cause := why_unfit(config):
        remedy = "Choose another" + (", or set `train.objective: classify`." if is_encoder(config, ()) else ".")
        raise InputError(f"A {config['model_type']} model cannot be fine-tuned on text, because {cause}. {remedy}")
    model = meta_model(config)
    tables = {id(model.get_input_embeddings().weight): "embedding"}
    tables.setdefault(id(model.get_output_embeddings().weight), "head")
    weights = [
        Weight(name, tuple(value.shape), tables.get(id(value), "linear" if value.dim() > 1 else "other"))
        for name, value in model.named_parameters()
    ]
    problems += (faults := _disagreements(model, skeleton) if skeleton else [])
    stored = skeleton.tensors if skeleton and not faults else None
    has_second_table = text_config(config).get("hidden_size_per_layer_input")  # which would have to grow too
    if train.added_tokens and (has_second_table or not can_train_tokens(model, stored)):
        problems.append("This model's token embeddings cannot take train.added_tokens. Remove them.")
    with torch.device("meta"):
        try:
            add_adapter(model, Lora() if train.method == "full" else train.lora, stored)
        except InputError as error:
            problems += [str(error)] if train.method != "full" else []
            model.requires_grad_(False)
    adapter = sum(value.numel() for value in model.parameters() if value.requires_grad)
    text = model.config.get_text_config()
    return Footprint(weights, adapter, text.num_hidden_layers, text.hidden_size, kept_per_block(text), longest)


def encoder_footprint(config: dict[str, Any], longest: int) -> Footprint:
    model = meta_model(config, AutoModel)
    table = model.get_input_embeddings().weight
    weights = [
        Weight(name, tuple(value.shape), "embedding" if value is table else "linear" if value.dim() > 1 else "other")
        for name, value in model.named_parameters()
    ]
    text = model.config
    longest = min(longest, getattr(text, "max_position_embeddings", longest))
    return Footprint(weights, 0, text.num_hidden_layers, text.hidden_size, kept_per_block(text), longest)


def _disagreements(model: PreTrainedModel, skeleton: Skeleton) -> list[str]:
    weights, loaded = model.state_dict(keep_vars=True), loaded_names(model, skeleton.tensors)
    for key, (name, is_direct) in loaded.items():
        if is_direct and (stored := skeleton.tensors[key].shape) != weights[name].shape:
            return [
                f"config.json makes {name} {list(weights[name].shape)}, and the weights have {list(stored)}. "
                "Use the config that was saved with them."
            ]
    present, optional = {id(weights[name]) for name, _ in loaded.values()}, model._keys_to_ignore_on_load_missing or ()
    absent = [
        name
        for name, weight in model.named_parameters()
        if id(weight) not in present and not any(re.search(pattern, name) for pattern in optional)
    ]
    # A tensor that is split as it loads fills several places, so then an absence counts only if numbers are missing.
    is_short = sum(t.elements for t in skeleton.tensors.values()) < sum(p.numel() for p in model.parameters())
    if absent and (is_short or all(is_direct for _, is_direct in loaded.values())):
        return [
            f"The model's files lack {len(absent)} of its weights, such as {absent[0]}. "
            "Check that it is a whole causal language model."
        ]
    return []
