"""Multiplies by a weight matrix with the library that is faster on this processor. It records no gradients.

torch uses Intel's MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN takes about half the time.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.hardware import cpu

_FEWEST_WEIGHTS = 2**16  # a smaller product is over before oneDNN has set it up


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not prefers_onednn(weight):
        return F.linear(x, weight, bias)
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


def prefers_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS and _mkl_is_slow()


def use_for_inference(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and prefers_onednn(layer.weight):
            layer.forward = functools.partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


@functools.cache
def _mkl_is_slow() -> bool:
    return (
        "AMD" in cpu() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )
