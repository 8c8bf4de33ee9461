"""Which of transformers' classes runs a model, where its text model lies, and what its checkpoint calls each weight.

A multimodal wrapper is loaded whole, so that it is saved whole. Only its text model is trained.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from tunelathe.models.portable import text_config

_SEES_AHEAD = "its tokens attend to those after them"
_UNFIT = {
    "it needs an image or a sound with every prompt": (
        *("blip", "blip-2", "idefics", "instructblip", "instructblipvideo", "kosmos-2", "kosmos-2.5", "pi0", "pi05"),
        *("musicgen", "musicgen_melody", "shieldgemma2"),
    ),
    _SEES_AHEAD: ("cpmant", "diffusion_gemma", "paligemma", "prophetnet", "xlnet"),
    "it only drafts tokens for another model": ("gemma4_assistant", "gemma4_unified_assistant"),
    "it is several models that pass patches of bytes between them": ("blt",),
    "transformers gives its gradients only with dropout on": ("reformer",),
    "transformers does not say which of its layers gives the logits": ("nemotron_h_omni",),
    "transformers rescales its weights in place as it runs": ("rwkv",),
}


class Loaded(NamedTuple):
    """What a checkpoint's tensor becomes in the model."""

    name: str
    is_direct: bool
    """False where transformers joins, splits or reshapes it on the way, as it stacks experts."""


def why_unfit(config: Mapping[str, Any]) -> str | None:
    """Why a model that transformers calls causal, or image-text-to-text, cannot learn to continue text."""
    kind, text = config.get("model_type"), text_config(config)
    if config.get("is_encoder_decoder"):
        return "it is an encoder-decoder model"
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("causal", config.get("is_decoder"))
    if is_encoder or text.get("use_bidirectional_attention") in (True, "all"):
        return _SEES_AHEAD
    return next((cause for cause, kinds in _UNFIT.items() if kind in kinds), None)


def auto_class(config: Mapping[str, Any]) -> Any:
    kind = str(config.get("model_type"))
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    is_named = wrapper in (config.get("architectures") or ()) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForImageTextToText if wrapper and is_named else AutoModelForCausalLM


def text_model(model: PreTrainedModel) -> tuple[str, PreTrainedModel]:
    """The innermost model that holds the token embedding, and the start of its weights' names."""
    embedding = model.get_input_embeddings()
    holders = [
        (f"{name}." if name else "", module)
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and any(each is embedding for each in module.modules())
    ]
    return holders[-1]


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The text model's repeated layers."""
    lists = [module for module in text_model(model)[1].modules() if isinstance(module, torch.nn.ModuleList)]
    return max((list(each) for each in lists), key=len)


def other_towers(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """The weights that text never passes through: those of a wrapper's encoders and their projections."""
    if not model.config.sub_configs:
        return []
    inner = text_model(model)[1]
    if inner is model.base_model and inner.config is model.config:  # its towers, if any, lie inside it
        return []
    used = {id(weight) for part in (inner, model.get_output_embeddings()) for weight in part.parameters()}
    return [weight for weight in model.parameters() if id(weight) not in used]


def loaded_names(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, Loaded]:
    """What each of a checkpoint's tensors becomes in the model, by transformers' own rules, if it has a place there."""
    rules, places = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    found = {}
    for key in stored:
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, places)
        if name not in places and key in places:
            name, converter = key, None
        if name in places:
            found[key] = Loaded(name, converter is None)
    return found


def stored_names(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, str]:
    """The checkpoint's name for each weight that it holds just as the model does."""
    return {loaded.name: key for key, loaded in loaded_names(model, stored).items() if loaded.is_direct}


def name_of(model: PreTrainedModel, part: torch.nn.Module) -> str:
    return next(str(name) for name, module in model.named_modules() if module is part)
