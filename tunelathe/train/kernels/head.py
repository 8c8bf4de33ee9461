"""From hidden states to the log-probabilities of their targets, without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tunelathe.models.products import linear

# A CPU wants chunks that stay near its cache, and a GPU few launches.
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}
_LOGITS_PER_SLICE = {"cpu": 2**19, "cuda": 2**27}
_SLICE_UNIT = 256
"""A GPU multiplies slices of an odd width three times as slowly."""


def target_log_probs(
    head: torch.nn.Module, hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int, softcap: float | None
) -> torch.Tensor:
    if type(head) is torch.nn.Linear and not head.weight.requires_grad and head.bias is None and softcap is None:
        needed = hidden.requires_grad and torch.is_grad_enabled()
        log_probs: torch.Tensor = _FrozenHead.apply(hidden, head.weight, targets, needed)
        return log_probs
    # Otherwise rows go in chunks, whose logits are computed again in the backward pass.
    count = -(-len(targets) // max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocabulary))
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    return torch.cat([checkpoint(_through, head, *chunk, softcap, use_reentrant=False) for chunk in chunks])


def pick(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -F.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


def _through(head: torch.nn.Module, hidden: torch.Tensor, targets: torch.Tensor, softcap: float | None) -> torch.Tensor:
    logits = head(hidden)
    return pick(softcap * torch.tanh(logits / softcap) if softcap else logits, targets)


class _FrozenHead(torch.autograd.Function):
    """Log-probabilities from a frozen output layer, through the vocabulary in slices with a running softmax.

    A row's gradient is its upstream scalar times (one-hot - softmax) @ weight, so that is gathered on the way. The
    target is kept out of the sums, since for one that is nearly certain the two terms would nearly cancel.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, needed: bool
    ) -> torch.Tensor:
        own, targets = weight[targets].float(), targets[:, None]
        picked = peak = (hidden.float() * own).sum(-1, keepdim=True)
        others, pull = torch.zeros_like(picked), torch.zeros_like(own)
        width = _SLICE_UNIT * max(1, _LOGITS_PER_SLICE[hidden.device.type] // len(hidden) // _SLICE_UNIT)
        for start in range(0, len(weight), width):
            part = weight[start : start + width]
            logits = linear(hidden, part).float()
            places = (targets - start).clamp(0, len(part) - 1)
            logits.scatter_add_(1, places, torch.where(places == targets - start, -torch.inf, 0.0))
            before, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            shrink = (before - peak).exp()
            others = others * shrink + logits.sub_(peak).exp_().sum(-1, keepdim=True)
            if needed:
                pull.mul_(shrink).add_(linear(logits.to(part.dtype), part.T))
        total = others + (picked - peak).exp()
        if needed:
            ctx.save_for_backward((others * own - pull) / total)
        return (picked - peak - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return upstream[:, None] * ctx.saved_tensors[0], None, None, None
