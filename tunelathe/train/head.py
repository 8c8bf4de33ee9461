"""From hidden states to the log-probabilities of their targets, without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# A CPU wants chunks that stay near its cache, and a GPU few launches.
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}


def target_log_probs(
    head: torch.nn.Module, hidden: torch.Tensor, targets: torch.Tensor, vocabulary: int, softcap: float | None
) -> torch.Tensor:
    rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocabulary)
    count = -(-len(targets) // rows)
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    if type(head) is torch.nn.Linear and not head.weight.requires_grad and head.bias is None and softcap is None:
        needed = hidden.requires_grad and torch.is_grad_enabled()
        return torch.cat([_FrozenHead.apply(states, head.weight, ids, needed) for states, ids in chunks])
    # Otherwise each chunk's logits are computed again in the backward pass.
    return torch.cat([checkpoint(_through, head, *chunk, softcap, use_reentrant=False) for chunk in chunks])


def pick(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def _through(head: torch.nn.Module, hidden: torch.Tensor, targets: torch.Tensor, softcap: float | None) -> torch.Tensor:
    logits = head(hidden)
    return pick(softcap * torch.tanh(logits / softcap) if softcap else logits, targets)


class _FrozenHead(torch.autograd.Function):
    """A row's gradient is its upstream scalar times (one-hot - softmax) @ weight, so that is taken at once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, needed: bool
    ) -> torch.Tensor:
        logits = F.linear(hidden, weight).float()
        logits -= logits.amax(-1, keepdim=True)
        picked = logits.gather(1, targets[:, None])
        total = logits.exp_().sum(-1, keepdim=True)
        if needed:
            # Subtracted here, in fp32: for a target that is nearly certain the two terms nearly cancel.
            logits.scatter_add_(1, targets[:, None], -total)
            ctx.save_for_backward((logits.to(weight.dtype) @ weight) / -total)
        return (picked - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return upstream[:, None] * ctx.saved_tensors[0], None, None, None
