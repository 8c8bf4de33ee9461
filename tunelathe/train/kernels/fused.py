"""Gives well-known layers faster and leaner code for the same numbers. Any other layer stays as it is."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from tunelathe.train.kernels.attention import tree_attention
from tunelathe.train.kernels.functions import Adapted, GatedProjection, Projections, RmsNorm, Rotation
from tunelathe.train.kernels.pointwise import Pointwise

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Phi3")
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
_MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")


def fuse(model: torch.nn.Module, pointwise: Pointwise) -> None:
    for module in model.modules():
        layer: Any = module
        if _is_plain_lora(layer):
            layer.forward = partial(_lora_forward, layer)
        elif _is_known(layer, "RMSNorm") and not layer.weight.requires_grad:
            layer.forward = partial(_norm_forward, layer)
        elif _is_known(layer, "MLP") and _has_plain_lora(layer, _MLP_LAYERS) and layer.config.hidden_act == "silu":
            layer.forward = partial(_mlp_forward, layer, pointwise)
        elif _is_known(layer, "Attention") and _has_plain_lora(layer, _ATTENTION_INPUTS):
            layer.forward = partial(_attention_forward, layer, pointwise)


def unfuse(model: torch.nn.Module) -> None:
    """Give every fused layer its own code back."""
    for module in model.modules():
        if getattr(module.forward, "func", None) in (_lora_forward, _norm_forward, _mlp_forward, _attention_forward):
            del module.forward


def trim_last_block(block: torch.nn.Module) -> None:
    """Run the last block's MLP only on a tree's nodes that predict a target, since nothing reads the others."""
    if _is_known(block, "DecoderLayer"):
        block.forward = partial(_trimmed_forward, block.get_submodule("mlp"), block.forward)


def _trimmed_forward(mlp: torch.nn.Module, forward: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if "tree_layout" not in options:
        return forward(x, *arguments, **options)
    nodes = torch.from_numpy(options["tree_layout"].tree.target_node).unique()
    with (
        mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, nodes)),
        mlp.register_forward_hook(lambda _, __, y: y.new_zeros(x.shape).index_copy(1, nodes, y)),
    ):
        return forward(x, *arguments, **options)


def _is_known(module: object, part: str) -> bool:
    return type(module).__name__ in (family + part for family in FAMILIES)


def _is_plain_lora(module: object) -> bool:
    return type(module) is LoraLinear and type(module.base_layer) is torch.nn.Linear


def _has_plain_lora(module: object, names: tuple[str, ...]) -> bool:
    return all(_is_plain_lora(getattr(module, name, None)) for name in names)


def _projected(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Each layer's output, with a row for each node."""
    outputs: tuple[Tensor, ...] = Projections.apply(x.flatten(0, -2), *Adapted.of(layers, x.dtype).flat())
    return outputs


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    (y,) = _projected(x, layer)
    return torch.unflatten(y, 0, x.shape[:-1])


def _norm_forward(norm: Any, x: Tensor) -> Tensor:
    if x.is_cuda:  # only there does torch have one kernel for it
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)
    y: Tensor = RmsNorm.apply(x, norm.weight, norm.variance_epsilon)
    return y


def _mlp_forward(mlp: Any, pointwise: Pointwise, x: Tensor) -> Tensor:
    gate, up = _projected(x, mlp.gate_proj, mlp.up_proj)
    y: Tensor = GatedProjection.apply(pointwise, gate, up, *Adapted.of([mlp.down_proj], x.dtype).flat())
    return torch.unflatten(y, 0, x.shape[:-1])


def _attention_forward(
    layer: Any, pointwise: Pointwise, hidden_states: Tensor, position_embeddings: list[Tensor], **options: Any
) -> Any:
    if "tree_layout" not in options:
        return type(layer).forward(layer, hidden_states, position_embeddings, **options)
    projected = _projected(hidden_states, layer.q_proj, layer.k_proj, layer.v_proj)
    query, key, value = (torch.unflatten(states, 1, (-1, layer.head_dim)) for states in projected)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    if getattr(layer, "use_rope", True):
        cos, sin = (values[0] for values in position_embeddings)
        query, key = (Rotation.apply(pointwise, states, cos, sin) for states in (query, key))
    query, key, value = (states[None].transpose(1, 2) for states in (query, key, value))
    window = getattr(layer.config if type(layer).__name__ == "MistralAttention" else layer, "sliding_window", None)
    output, _ = tree_attention(layer, query, key, value, scaling=layer.scaling, sliding_window=window, **options)
    return layer.o_proj(output.flatten(2)), None
