"""Faster, leaner stand-ins for the layers around a frozen weight, each with a hand-written backward pass.

They compute what the originals do with fewer passes over memory, and keep about a third as much for the backward
pass. A layer that is not recognised stays as it is.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from tunelathe.models.products import linear, prefers_onednn

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Phi3")
_Gradients = tuple[Tensor | None, ...]


def fuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        layer: Any = module
        kind = type(module).__name__
        if _is_plain_lora(module):
            layer.forward = partial(_lora_forward, module)
        elif kind in (f"{family}RMSNorm" for family in FAMILIES) and not layer.weight.requires_grad:
            layer.forward = partial(_norm_forward, module)
        elif kind in (f"{family}MLP" for family in FAMILIES) and _is_silu_gated(module):
            layer.forward = partial(_mlp_forward, module)


def unfuse(model: torch.nn.Module) -> None:
    """Give every fused layer its own code back."""
    for module in model.modules():
        if getattr(module.forward, "func", None) in (_lora_forward, _norm_forward, _mlp_forward):
            del module.forward


def trim_last_block(block: torch.nn.Module) -> None:
    """Run the last block's MLP only on a tree's nodes that predict a target, since nothing reads the others."""
    if type(block).__name__ in (f"{family}DecoderLayer" for family in FAMILIES):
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


def _is_plain_lora(module: object) -> bool:
    return type(module) is LoraLinear and type(module.base_layer) is torch.nn.Linear


def _is_silu_gated(mlp: Any) -> bool:
    layers = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    return all(map(_is_plain_lora, layers)) and hasattr(mlp, "config") and mlp.config.hidden_act == "silu"


def _weights(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """A layer's weights, read at each call because sharding swaps them."""
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return layer.base_layer.weight, layer.base_layer.bias, down.to(dtype), (up * layer.scaling["default"]).to(dtype)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    y: Tensor = _Lora.apply(x.flatten(0, -2), *_weights(layer, x.dtype))
    return torch.unflatten(y, 0, x.shape[:-1])


def _norm_forward(norm: Any, x: Tensor) -> Tensor:
    y: Tensor = _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)
    return y


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    weights = [tensor for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj) for tensor in _weights(layer, x.dtype)]
    y: Tensor = _GatedMlp.apply(x.flatten(0, -2), *weights)
    return torch.unflatten(y, 0, x.shape[:-1])


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    low = (a @ x.T).T  # with the narrow factor first, a CPU's product is up to three times as fast
    return linear(x, weight, bias).addmm_(low, b.T), low


def _project_back(
    upstream: Tensor, x: Tensor, low: Tensor, weights: tuple[Tensor, ...], onto: Tensor | None = None
) -> tuple[Tensor, _Gradients]:
    """The gradient of the input, added to `onto` if given, and those of (weight, bias, a, b)."""
    weight, _, a, b = weights
    through = (b.T @ upstream.T).T
    if onto is None:
        to_input = linear(upstream, weight.T)
    else:
        to_input = onto.add_(linear(upstream, weight.T)) if prefers_onednn(weight) else onto.addmm_(upstream, weight)
    return to_input.addmm_(through, a), (None, None, through.T @ x, (low.T @ upstream).T)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        y, low = _project(x, *weights)
        ctx.save_for_backward(x, low, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        x, low, *weights = ctx.saved_tensors
        to_input, to_weights = _project_back(upstream, x, low, tuple(weights))
        return to_input, *to_weights


class _GatedMlp(torch.autograd.Function):
    """down(silu(gate(x)) * up(x)). The product is computed again rather than kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        gate, gate_low = _project(x, *weights[0:4])
        up, up_low = _project(x, *weights[4:8])
        y, down_low = _project(F.silu(gate).mul_(up), *weights[8:12])
        ctx.save_for_backward(x, gate, up, gate_low, up_low, down_low, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        saved = ctx.saved_tensors
        (x, gate, up, gate_low, up_low, down_low), weights = saved[:6], saved[6:]
        active = F.silu(gate)
        product = active * up
        to_product, to_down = _project_back(upstream, product, down_low, weights[8:12])
        to_input, to_up = _project_back(active.mul_(to_product), x, up_low, weights[4:8])
        to_gate_output = torch.ops.aten.silu_backward.grad_input(to_product.mul_(up), gate, grad_input=product)
        to_input, to_gate = _project_back(to_gate_output, x, gate_low, weights[0:4], onto=to_input)
        return to_input, *to_gate, *to_up, *to_down


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        x, weight, scale = ctx.saved_tensors
        x, weighted = x.float(), (upstream * weight).float()
        along = torch.linalg.vecdot(weighted, x)[..., None].mul_(scale.square() / x.shape[-1])
        return weighted.addcmul_(x, along, value=-1).mul_(scale), None, None
