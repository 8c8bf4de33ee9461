"""The elementwise work between a layer's products, run as it is written or compiled into one kernel each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _gated_back(upstream: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The product once more, and the gradients of `gate` and `up`."""
    to_gate = torch.ops.aten.silu_backward(upstream * up, gate)
    active = F.silu(gate)
    return active * up, to_gate, active.mul_(upstream)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, for [nodes, heads, width]."""
    first, second = states.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1).mul_(sin[:, None]).addcmul_(states, cos[:, None])


def _rotated_back(upstream: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotated(upstream, cos, -sin)


class Pointwise(NamedTuple):
    """Each takes tensors that have a row for each node, and records no gradient."""

    gated: Callable[..., Tensor] = _gated
    gated_back: Callable[..., tuple[Tensor, Tensor, Tensor]] = _gated_back
    rotated: Callable[..., Tensor] = _rotated
    rotated_back: Callable[..., Tensor] = _rotated_back


@functools.cache
def compiled_pointwise() -> Pointwise:
    return Pointwise(*map(_compiled, Pointwise()))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One kernel serves any number of rows. The other sizes are fixed in it, which makes it faster."""
    kernel = torch.compile(function, dynamic=False)

    def run(*tensors: Tensor) -> Any:
        detached = [tensor.detach() for tensor in tensors]
        for tensor in detached:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return kernel(*detached)

    return run
