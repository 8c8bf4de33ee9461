"""Attention over a prefix tree, registered with transformers so that each layer still passes its window and soft cap.

Queries are cut into blocks. A block attends to itself and to its first node's ancestors, which are all that any
of its nodes can see, so the cost grows linearly with the number of unrelated rows.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from tunelathe.train.tree import Integers, Tree

IMPLEMENTATION = "tunelathe_tree"

# Below this size, one more call costs more than the masked-out scores that it saves.
_SMALLEST_BLOCK = 128


class TreeLayout:
    """A tree's blocks and masks, made once and used by every layer."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        starts = [0]
        for branch in np.flatnonzero(np.diff(tree.depth) != 1) + 1:
            if branch - starts[-1] >= _SMALLEST_BLOCK:
                starts.append(int(branch))
        self._queries = [np.arange(start, stop) for start, stop in zip(starts, [*starts[1:], len(tree)], strict=True)]
        self._keys = [np.concatenate([np.flatnonzero(tree.end[: q[0]] > q[0]), q]) for q in self._queries]
        self.query_sizes = [len(queries) for queries in self._queries]
        self._key_nodes = torch.from_numpy(np.concatenate(self._keys)).to(device)
        self._masks: dict[int | None, list[torch.Tensor]] = {}

    def gather(self, states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each block's keys or values. One gather for all, so that the backward pass is one scatter."""
        if len(self._key_nodes) > len(self._tree):
            states = states.index_select(2, self._key_nodes)
        return torch.split(states, [len(keys) for keys in self._keys], dim=2)

    def masks(self, window: int | None) -> list[torch.Tensor]:
        if window not in self._masks:
            self._masks[window] = [self._mask(q, k, window) for q, k in zip(self._queries, self._keys, strict=True)]
        return self._masks[window]

    def _mask(self, queries: Integers, keys: Integers, window: int | None) -> torch.Tensor:
        visible = (keys <= queries[:, None]) & (queries[:, None] < self._tree.end[keys])
        if window is not None:
            visible &= self._tree.depth[queries, None] - self._tree.depth[keys] < window
        return torch.from_numpy(visible).to(self._device)


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree_layout: TreeLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    blocks = zip(
        query.split(tree_layout.query_sizes, dim=2),
        tree_layout.gather(key),
        tree_layout.gather(value),
        tree_layout.masks(sliding_window),
        strict=True,
    )
    outputs = [_attend(*block, scale, softcap).transpose(1, 2) for block in blocks]
    return torch.cat(outputs, dim=1), None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float, softcap: float | None
) -> torch.Tensor:
    if softcap is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = softcap * torch.tanh(query @ key.mT * (scale / softcap))
    return scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


AttentionInterface.register(IMPLEMENTATION, tree_attention)
