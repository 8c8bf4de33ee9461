"""Multiplies by a weight matrix in the way that is fastest on this processor. It records no gradients.

torch uses Intel's MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN takes about half the time. On
Intel's, MKL takes half the time for a few rows, such as a batch's next tokens, if the weights are the left factor.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.hardware import cpu

_FEWEST_WEIGHTS = 2**16  # a smaller product is over before oneDNN has set it up
_FEW_ROWS = range(4, 57)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if prefers_onednn(weight):
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y
    if _prefers_weights_first(weight) and x.shape[:-1].numel() in _FEW_ROWS:
        y = (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    return F.linear(x, weight, bias)


def prefers_onednn(weight: Tensor) -> bool:
    return _mkl_is_slow() and _is_large_on_cpu(weight)


def _prefers_weights_first(weight: Tensor) -> bool:
    return _is_intel() and _is_large_on_cpu(weight) and weight.is_contiguous()


def _is_large_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


def use_for_inference(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and (prefers_onednn(layer.weight) or _prefers_weights_first(layer.weight)):
            layer.forward = functools.partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


@functools.cache
def _is_intel() -> bool:
    return "Intel" in cpu()


@functools.cache
def _mkl_is_slow() -> bool:
    return (
        "AMD" in cpu() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )
