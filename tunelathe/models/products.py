"""Multiplies by a weight matrix in the way that is fastest on this processor. It records no gradients.

torch uses Intel's MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN takes about half the time. MKL is
also slow for a few rows, such as a batch's next tokens. On Intel's processors it takes half the time if the weights are
the left factor, and on AMD's up to a third less if each thread is handed its own slice of them.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.hardware import cpu

_FEWEST_WEIGHTS = 2**16  # a smaller product is over before oneDNN has set it up
_FEW_ROWS = {"Intel": range(4, 57), "AMD": range(1, 65)}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product_with(weight, bias)(x)


def _product_with(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The way for this weight. Choosing it at every call takes a tenth of a small model's time for a token."""
    if prefers_onednn(weight):
        return functools.partial(_by_onednn, weight, bias)
    if _uses_mkl(weight) and _is_made_by("Intel"):
        return functools.partial(_weights_first, weight, bias)
    if _uses_mkl(weight) and (threads := torch.get_num_threads()) > 1:
        slices = weight.detach().unflatten(0, (math.gcd(len(weight), threads), -1)).mT
        return functools.partial(_in_slices, weight, bias, slices)
    return functools.partial(F.linear, weight=weight, bias=bias)


def _by_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


def _weights_first(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if (shape := x.shape[:-1]).numel() not in _FEW_ROWS["Intel"]:
        return F.linear(x, weight, bias)
    y = (weight @ x.flatten(0, -2).T).T.contiguous().view(*shape, -1)
    return y if bias is None else y.add_(bias)


def _in_slices(weight: Tensor, bias: Tensor | None, slices: Tensor, x: Tensor) -> Tensor:
    if (rows := (shape := x.shape[:-1]).numel()) not in _FEW_ROWS["AMD"]:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.reshape(rows, -1).expand(slices.shape[0], -1, -1), slices).transpose(0, 1).reshape(*shape, -1)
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
            layer.forward = _product_with(layer.weight, layer.bias)  # type: ignore[method-assign,assignment]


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
