"""Attention over a prefix tree, registered with transformers so that each layer still passes its window and soft cap.

A ready 4-D mask would silently switch sliding windows off. Both layouts cost time in proportion to the number of
unrelated rows, not to its square.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface

from tunelathe.train.kernels.cpu_attention import CpuAttention
from tunelathe.train.tree import Integers, Tree

IMPLEMENTATION = "tunelathe_tree"

# Below this size, one more call costs more than the masked-out scores that it saves.
_SMALLEST_BLOCK = 48
_TILE = 128
_MOST_COMPILES = 64
_FEWEST_KEY_HEADS = 8
"""Flex's backward pass shares out its work by key head. With fewer, most of a GPU would wait, so they are repeated."""
_WIDE_BACKWARD_BYTES = 114_688
"""The shared memory that Inductor's own backward tiles take for 16-bit heads that are 129 to 256 wide."""
_SMALL_BACKWARD_TILES = {f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")}


class Nodes(NamedTuple):
    """All that the model's layers read of a tree."""

    tokens: Tensor
    depth: Tensor
    end: Tensor

    def to(self, device: torch.device) -> "Nodes":
        return Nodes(*(values.to(device) for values in self))


class Layout(abc.ABC):
    """How one tree is attended to. Made once for a micro-batch, and used by every layer."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.nodes = Nodes(*map(torch.from_numpy, (tree.tokens, tree.depth, tree.end)))
        self.masks: dict[tuple[int | None, torch.device], Any] = {}
        """By the window and the device of the layers that have asked for them."""
        self.tries_backward = False
        """Whether each layer also runs its attention's backward pass, only to see that it can."""

    @property
    def inputs(self) -> dict[str, Any]:
        """What a model is given to run the tree."""
        tokens, depth, _ = self.nodes
        return {"input_ids": tokens[None], "position_ids": depth[None], "tree_layout": self, "use_cache": False}

    @abc.abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Attend over [1, heads, nodes, width], and give [1, nodes, heads, width]."""

    @torch.enable_grad()
    def try_backward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> None:
        """Raise if there is no backward pass for these states. No weight gets a gradient, so FSDP takes no part."""
        query, key, value = (states.detach().requires_grad_() for states in (query, key, value))
        output = self.attend(query, key, value, scale, window, cap)
        torch.autograd.grad(output, (query, key, value), torch.ones_like(output))


class BlockLayout(Layout):
    """Attends to queries in blocks. A block's nodes can see only each other and its first node's ancestors."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        starts = [0]
        for branch in [*(np.flatnonzero(np.diff(tree.depth) != 1) + 1).tolist(), len(tree)]:
            if branch - starts[-1] >= _SMALLEST_BLOCK or branch == len(tree):
                starts.append(branch)
        self._queries = [np.arange(start, stop) for start, stop in itertools.pairwise(starts)]
        self._keys = [np.concatenate([np.flatnonzero(tree.end[: q[0]] > q[0]), q]) for q in self._queries]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if (window, value.device) not in self.masks:
            masks = [self._mask(*pair, window).to(value) for pair in zip(self._queries, self._keys, strict=True)]
            self.masks[window, value.device] = masks, torch.from_numpy(np.concatenate(self._keys)).to(value.device)
        masks, nodes = self.masks[window, value.device]
        # One gather for all blocks, so that the backward pass is one scatter.
        sizes = list(map(len, self._keys))
        keys, values = (torch.split(states.index_select(2, nodes), sizes, dim=2) for states in (key, value))
        queries = torch.split(query, list(map(len, self._queries)), dim=2)
        parts = zip(queries, keys, values, masks, strict=True)
        return torch.cat([_attend(*part, scale, cap).transpose(1, 2) for part in parts], dim=1)

    def _mask(self, queries: Integers, keys: Integers, window: int | None) -> Tensor:
        visible = (keys <= queries[:, None]) & (queries[:, None] < self.tree.end[keys])
        if window is not None:
            visible &= self.tree.depth[queries, None] - self.tree.depth[keys] < window
        return torch.from_numpy(np.where(visible, 0, -np.inf))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None and CpuAttention.is_faster(query, value):
        # Under autocast, rotating queries and keys has widened them.
        output: Tensor = CpuAttention.apply(query.to(value.dtype), key.to(value.dtype), value, mask, scale)
        return output
    if cap is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = cap * torch.tanh(query @ key.mT * (scale / cap)) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


class FlexLayout(Layout):
    """FlexAttention, whose block mask skips the tiles in which no node sees another. It has no CPU backward pass."""

    def __init__(self, tree: Tree) -> None:
        """The tree is padded to two or more whole tiles, so that one compiled kernel serves every length.

        Under one tile, Inductor would take its decoding kernel, which cannot run the usual groups of heads.
        """
        super().__init__(tree.padded_to(_TILE * max(2, math.ceil(len(tree) / _TILE))))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if (window, value.device) not in self.masks:
            self.masks[window, value.device] = block_mask(self.nodes.to(value.device), window)
        mask = self.masks[window, value.device]
        attend: Any = _flex if query.is_cpu else _compiled_flex
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotating them has widened them
        output: Tensor = attend(*map(_by_node, (query, key, value)), _soft_cap(cap), mask, scale, kernel_options(value))
        return output


def layouts_for(device: torch.device) -> tuple[type[Layout], ...]:
    """The layouts that a device may be able to run, the fastest first."""
    return (FlexLayout, BlockLayout) if device.type == "cuda" else (BlockLayout,)


def kernel_options(value: Tensor) -> dict[str, int]:
    """Tell Flex that there are only whole tiles, so that it checks no bounds, and give it tiles that fit the card."""
    return {"IS_DIVISIBLE": True} | (_SMALL_BACKWARD_TILES if _needs_small_tiles(value) else {})


def _needs_small_tiles(value: Tensor) -> bool:
    """Whether Inductor's own tiles for the backward pass would not fit the card's shared memory."""
    # For float32, and for still wider heads, Inductor's tiles are smaller than ours.
    if value.is_cpu or value.dtype == torch.float32 or not 128 < value.shape[-1] <= 256:
        return False
    card = torch.cuda.get_device_properties(value.device)
    room = getattr(card, "shared_memory_per_block_optin", math.inf)  # only NVIDIA's cards say
    return room < _WIDE_BACKWARD_BYTES


def block_mask(nodes: Nodes, window: int | None) -> BlockMask:
    """Flex's mask for a tree of whole tiles, from each tile's extremes, so that nothing has a place for each pair."""
    depth, end = nodes.depth.int(), nodes.end.int()  # the kernel is slower with 64 bits
    reach = min(window or len(end), len(end))  # one rule with or without a window, and so one compiled kernel
    last_depth = depth + reach
    first_end, last_end = end.view(-1, _TILE).aminmax(dim=1)
    shallowest, deepest = depth.view(-1, _TILE).aminmax(dim=1)
    keys = torch.arange(0, len(end), _TILE, device=end.device)
    queries = keys[:, None]
    some = (keys <= queries) & (queries < last_end) & (shallowest[:, None] < deepest + reach)
    full = (keys < queries) & (queries + _TILE <= first_end) & (deepest[:, None] < shallowest + reach)

    def listed(tiles: Tensor) -> list[Any]:
        counts, places = tiles.sum(1), tiles.byte().argsort(dim=1, descending=True, stable=True)
        return [table.int()[None, None] for table in (counts, places)]

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < end[k]) & (depth[q] < last_depth[k])

    tables = listed(some & ~full) + listed(full)
    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=_TILE, mask_mod=sees)  # type: ignore[misc]


def _by_node(states: Tensor) -> Tensor:
    """States as [1, nodes, heads, width], and as no view: Dynamo would compile anew for each shape of a view's base."""
    ordered = states.transpose(1, 2).contiguous()
    alone: Tensor = torch.ops.aten._unsafe_view(ordered, ordered.shape)
    torch._dynamo.mark_static(alone, [2, 3])
    return alone


def _flex(query: Tensor, key: Tensor, value: Tensor, cap: Any, mask: BlockMask, scale: float, options: Any) -> Tensor:
    """Takes and gives states by node, as the layers around it hold them, so that no gradient has to be copied."""
    if key.shape[2] < _FEWEST_KEY_HEADS:
        key, value = (states.repeat_interleave(query.shape[2] // key.shape[2], dim=2) for states in (key, value))
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output: Any = flex_attention(query, key, value, cap, mask, scale, True, kernel_options=options)
    return torch.transpose(output, 1, 2)


def _compiled_flex(*arguments: Any) -> Any:
    """It is compiled with gradients, without, and for a first layer whose inputs do not all have one."""
    with (
        # A soft cap that is a symbol cannot be lowered.
        torch._dynamo.config.patch(specialize_float=True, recompile_limit=_MOST_COMPILES),
        # Sizes that are equal by chance would be taken for always equal, until another compile.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return _compiled()(*arguments)


@functools.cache
def _compiled() -> Callable[..., Any]:
    # With fullgraph, too many compiles are an error, and not a silent change to quadratic memory.
    return torch.compile(_flex, dynamic=True, fullgraph=True)


@functools.cache
def _soft_cap(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """One layer's attention, as transformers calls it."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if tree_layout.tries_backward:
        tree_layout.try_backward(query, key, value, scale, sliding_window, softcap)
    return tree_layout.attend(query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(IMPLEMENTATION, tree_attention)
