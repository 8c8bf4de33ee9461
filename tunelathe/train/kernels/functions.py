"""The layers around frozen weights as autograd functions, each with a hand-written backward pass.

They make fewer passes over memory than the originals, and keep about a third as much for the backward pass.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tunelathe.models.products import linear, prefers_onednn
from tunelathe.train.kernels.pointwise import Pointwise

_Gradients = tuple[Tensor | None, ...]


class Adapted(NamedTuple):
    """LoRA layers that read one input."""

    frozen: list[tuple[Tensor, Tensor | None]]
    """Each layer's weight and bias."""
    a: Tensor
    """All their A matrices, one under the other and scaled, so that the input is read once."""
    b: list[Tensor]

    @classmethod
    def of(cls, layers: Sequence[Any], dtype: torch.dtype) -> Self:
        """Read peft's layers. That is done for each pass, because sharding swaps their weights."""
        frozen = [(layer.base_layer.weight, layer.base_layer.bias) for layer in layers]
        a = torch.cat([layer.lora_A["default"].weight for layer in layers]) * layers[0].scaling["default"]
        return cls(frozen, a.to(dtype), [layer.lora_B["default"].weight.to(dtype) for layer in layers])

    def flat(self) -> tuple[Any, ...]:
        """As autograd wants a function's arguments."""
        return self.a, *self.b, *itertools.chain(*self.frozen)

    @classmethod
    def from_flat(cls, tensors: Sequence[Any]) -> Self:
        count = len(tensors) // 3
        a, b, frozen = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
        return cls(list(zip(frozen[::2], frozen[1::2], strict=True)), a, list(b))

    def project(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's output, and the input's product with `a`."""
        low = (self.a @ x.T).T  # with the narrow factor first, a CPU's product is up to three times as fast
        parts = zip(self.frozen, low.chunk(len(self.b), dim=1), self.b, strict=True)
        return [linear(x, *frozen).addmm_(part, b.T) for frozen, part, b in parts], low

    def to_input(self, upstreams: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of its product with `a`."""
        to_low = torch.cat([b.T @ upstream.T for b, upstream in zip(self.b, upstreams, strict=True)]).T
        total = linear(upstreams[0], self.frozen[0][0].T)
        for upstream, (weight, _) in zip(upstreams[1:], self.frozen[1:], strict=True):
            total = total.add_(linear(upstream, weight.T)) if prefers_onednn(weight) else total.addmm_(upstream, weight)
        return total.addmm_(to_low, self.a), to_low

    def to_weights(self, upstreams: Sequence[Tensor], x: Tensor, low: Tensor, to_low: Tensor) -> _Gradients:
        """The gradients of `flat()`."""
        parts = zip(upstreams, low.chunk(len(self.b), dim=1), strict=True)
        return to_low.T @ x, *((part.T @ upstream).T for upstream, part in parts), *[None, None] * len(self.b)


class Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        outputs, low = Adapted.from_flat(weights).project(x)
        ctx.save_for_backward(x, low, *weights)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> _Gradients:
        x, low, *weights = ctx.saved_tensors
        layers = Adapted.from_flat(weights)
        to_input, to_low = layers.to_input(upstreams)
        return to_input, *layers.to_weights(upstreams, x, low, to_low)


class GatedProjection(torch.autograd.Function):
    """down(silu(gate) * up). The product is computed again rather than kept."""

    @staticmethod
    def forward(ctx: Any, pointwise: Pointwise, gate: Tensor, up: Tensor, *weights: Tensor) -> Tensor:
        (y,), low = Adapted.from_flat(weights).project(pointwise.gated(gate, up))
        ctx.pointwise = pointwise
        ctx.save_for_backward(gate, up, low, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        gate, up, low, *weights = ctx.saved_tensors
        down = Adapted.from_flat(weights)
        to_product, to_low = down.to_input([upstream])
        product, to_gate, to_up = ctx.pointwise.gated_back(to_product, gate, up)
        return None, to_gate, to_up, *down.to_weights([upstream], product, low, to_low)


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pointwise: Pointwise, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.pointwise = pointwise
        ctx.save_for_backward(cos, sin)
        return pointwise.rotated(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        return None, ctx.pointwise.rotated_back(upstream, *ctx.saved_tensors), None, None


class RmsNorm(torch.autograd.Function):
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
