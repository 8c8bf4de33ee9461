"""Attention for blocks with few keys on a CPU, where keeping the probabilities beats SDPA's computing them twice."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor
    mask: Tensor
    """Added to the scores: a row for each query."""


class ShortAttention(torch.autograd.Function):
    """Takes [heads, nodes, width], and gives [nodes, heads, width]. Heads that share keys are multiplied as one."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        (heads, nodes, _), shared = query.shape, len(key)
        grouped = query.new_empty(shared, nodes, heads // shared, query.shape[-1])
        torch.mul(query.unflatten(0, (shared, -1)).transpose(1, 2), scale, out=grouped)
        output = query.new_empty(nodes, shared, heads // shared, value.shape[-1])
        kept = []
        for block in blocks:
            queries = grouped[:, block.queries]
            scores = queries.flatten(1, 2) @ key.index_select(1, block.keys).mT
            scores.unflatten(1, queries.shape[1:3]).add_(block.mask[:, None])
            kept.append(torch.softmax(scores, -1, out=scores))
            mixed = scores @ value.index_select(1, block.keys)
            output[block.queries] = mixed.unflatten(1, queries.shape[1:3]).transpose(0, 1)
        ctx.save_for_backward(grouped, key, value, *kept)
        ctx.blocks, ctx.scale = blocks, scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grouped, key, value, *kept = ctx.saved_tensors
        shared, nodes, group, width = grouped.shape
        upstream = upstream.unflatten(1, (shared, group)).transpose(0, 1).contiguous()
        to_query = grouped.new_empty(nodes, shared, group, width)
        to_key, to_value = key.new_zeros(key.shape), value.new_zeros(value.shape)
        for block, probabilities in zip(ctx.blocks, kept, strict=True):
            above = upstream[:, block.queries].flatten(1, 2)
            to_value.index_add_(1, block.keys, probabilities.mT @ above)
            to_probabilities = above @ value.index_select(1, block.keys).mT
            to_scores = torch.ops.aten._softmax_backward_data(to_probabilities, probabilities, -1, probabilities.dtype)
            to_key.index_add_(1, block.keys, to_scores.mT @ grouped[:, block.queries].flatten(1, 2))
            to_grouped = (to_scores @ key.index_select(1, block.keys)).unflatten(1, (-1, group))
            torch.mul(to_grouped.transpose(0, 1), ctx.scale, out=to_query[block.queries])
        return to_query.flatten(1, 2).transpose(0, 1), to_key, to_value, None, None
