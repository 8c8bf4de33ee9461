"""Multiplies by a weight matrix in the way that is fastest on this processor. It records no gradients.

torch uses Intel's MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN takes about half the time.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.hardware import cpu

_FEWEST_WEIGHTS = 2**16  # a smaller product is over before oneDNN has set it up


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _by_onednn(weight, bias, x) if prefers_onednn(weight) else F.linear(x, weight, bias)


def prefers_onednn(weight: Tensor) -> bool:
    return _mkl_is_slow() and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


def use_for_inference(model: torch.nn.Module) -> None:
    """Send a model's large linear layers through oneDNN, where that is faster."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and prefers_onednn(layer.weight):
            layer.forward = functools.partial(_by_onednn, layer.weight, layer.bias)  # type: ignore[method-assign]


def _by_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


@functools.cache
def _mkl_is_slow() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in cpu() and has_avx512 and torch.backends.mkldnn.is_available()
