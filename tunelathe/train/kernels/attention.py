"""Attention over a prefix tree, registered with transformers so that each layer still passes its window and soft cap.

A ready 4-D mask would silently switch sliding windows off. Both layouts cost time in proportion to the number of
unrelated rows, not to its square.
"""

import abc
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface

from tunelathe.train.tree import Integers, Tree

IMPLEMENTATION = "tunelathe_tree"

# Below this size, one more call costs more than the masked-out scores that it saves.
_SMALLEST_BLOCK = 48


class Layout(abc.ABC):
    """How one tree is attended to. Made once for a micro-batch, and used by every layer."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self.masks: dict[int | None, Any] = {}
        """By the windows that layers have asked for."""

    @abc.abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Attend over [1, heads, nodes, width], and give [1, nodes, heads, width]."""


class BlockLayout(Layout):
    """Attends to queries in blocks. A block's nodes can see only each other and its first node's ancestors."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        starts = [0]
        for branch in [*(np.flatnonzero(np.diff(tree.depth) != 1) + 1).tolist(), len(tree)]:
            if branch - starts[-1] >= _SMALLEST_BLOCK or branch == len(tree):
                starts.append(branch)
        self._queries = [np.arange(start, stop) for start, stop in itertools.pairwise(starts)]
        self._keys = [np.concatenate([np.flatnonzero(tree.end[: q[0]] > q[0]), q]) for q in self._queries]
        self._nodes = torch.from_numpy(np.concatenate(self._keys)).to(device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if window not in self.masks:
            pairs = zip(self._queries, self._keys, strict=True)
            self.masks[window] = [self._mask(queries, keys, window, value.dtype) for queries, keys in pairs]
        # One gather for all blocks, so that the backward pass is one scatter.
        sizes = list(map(len, self._keys))
        keys, values = (torch.split(states.index_select(2, self._nodes), sizes, dim=2) for states in (key, value))
        queries = torch.split(query, list(map(len, self._queries)), dim=2)
        parts = zip(queries, keys, values, self.masks[window], strict=True)
        return torch.cat([_attend(*part, scale, cap).transpose(1, 2) for part in parts], dim=1)

    def _mask(self, queries: Integers, keys: Integers, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = (keys <= queries[:, None]) & (queries[:, None] < self._tree.end[keys])
        if window is not None:
            visible &= self._tree.depth[queries, None] - self._tree.depth[keys] < window
        return torch.from_numpy(np.where(visible, 0, -np.inf)).to(self._device, dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = cap * torch.tanh(query @ key.mT * (scale / cap)) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


class FlexLayout(Layout):
    """FlexAttention, whose block mask skips the tiles in which no node sees another. It has no CPU backward pass."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if window not in self.masks:
            self.masks[window] = self._mask(window)
        attend: Any = _compiled_flex_attention() if query.is_cuda else flex_attention
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotating them has widened them
        output: Any = attend(query, key, value, _soft_cap(cap), self.masks[window], scale, enable_gqa=True)
        return torch.transpose(output, 1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        # Kernels read whole tiles, so the tables are longer than the tree.
        end, depth = (F.pad(torch.from_numpy(t), (0, 128)).to(self._device) for t in (self._tree.end, self._tree.depth))
        # One rule with or without a window, and so one compiled kernel.
        last_depth = depth + (window or len(self._tree))

        def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return (k <= q) & (q < end[k]) & (depth[q] < last_depth[k])

        return create_block_mask(sees, None, None, len(self._tree), len(self._tree), device=self._device)


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


@functools.cache
def _soft_cap(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_layout.attend(query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
