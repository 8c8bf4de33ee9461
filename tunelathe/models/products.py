"""Multiplies by a weight matrix in the way that is fastest on this processor. It records no gradients.

torch uses Intel's MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN takes about half the time. MKL is
also slow for a few rows, such as a batch's next tokens. On Intel's processors it takes half the time if the weights are
the left factor, and on AMD's up to a third less if each thread is handed its own slice of them.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.hardware import cpu

_FEWEST_WEIGHTS = 2**16  # a smaller product is over before oneDNN has set it up
_FEW_ROWS = {"Intel": range(4, 57), "AMD": range(1, 65)}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if prefers_onednn(weight):
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y
    rows = x.shape[:-1].numel()
    if rows in _FEW_ROWS["Intel"] and _is_made_by("Intel") and _uses_mkl(weight):
        y = (weight @ x.flatten(0, -2).T).T.contiguous()
    elif rows in _FEW_ROWS["AMD"] and _is_made_by("AMD") and _uses_mkl(weight) and torch.get_num_threads() > 1:
        slices = weight.unflatten(0, (math.gcd(len(weight), torch.get_num_threads()), -1))
        y = (x.flatten(0, -2).expand(len(slices), -1, -1) @ slices.mT).transpose(0, 1)
    else:
        return F.linear(x, weight, bias)
    y = y.reshape(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def prefers_onednn(weight: Tensor) -> bool:
    return _mkl_is_slow() and _is_large_on_cpu(weight)


def _uses_mkl(weight: Tensor) -> bool:
    return any(map(_is_made_by, _FEW_ROWS)) and _is_large_on_cpu(weight) and weight.is_contiguous()


def _is_large_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS


def use_for_inference(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and (prefers_onednn(layer.weight) or _uses_mkl(layer.weight)):
            layer.forward = functools.partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


@functools.cache
def _is_made_by(maker: str) -> bool:
    return maker in cpu()


@functools.cache
def _mkl_is_slow() -> bool:
    return (
        _is_made_by("AMD")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
    )
