"""Attention in bfloat16 on a CPU, as plain matrix products. torch's own kernel takes about three times as long.

Scores are computed in float32, since some models' are too large for bfloat16's digits.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 80
"""Their scores stay in the cache, and leave out the keys that come after them."""
_MOST_QUERIES = 1024
"""With more, torch's kernel is nearly as fast, and the parts have more shapes than oneDNN's cache holds."""


class CpuAttention(torch.autograd.Function):
    """Takes and gives [1, heads, nodes, width]. The last keys are the queries' own, and no query sees a later one."""

    @staticmethod
    def is_faster(query: Tensor, value: Tensor) -> bool:
        return value.is_cpu and value.dtype == torch.bfloat16 and query.shape[2] <= _MOST_QUERIES

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, mask)
        queries = _grouped(query, key.shape[1])
        parts = [weights @ value[0, :, seen] for _, seen, weights in _weights(queries, key[0], mask, scale)]
        return _ungrouped(torch.cat(parts, 1), query.shape[2])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The weights are computed again, since keeping them would take memory by the square of a row's length."""
        query, key, value, mask = ctx.saved_tensors
        queries = _grouped(query, key.shape[1])
        upstreams = _grouped(upstream, key.shape[1])
        to_queries = []
        to_key = torch.zeros(key.shape)
        to_value = torch.zeros(value.shape)
        for rows, seen, weights in _weights(queries, key[0], mask, ctx.scale):
            to_weights = upstreams[:, rows] @ value[0, :, seen].mT
            to_scores = torch._softmax_backward_data(to_weights, weights, -1, weights.dtype)
            to_queries.append(to_scores @ key[0, :, seen])
            to_key[0, :, seen] += to_scores.mT @ queries[:, rows]
            to_value[0, :, seen] += weights.mT @ upstreams[:, rows]
        to_query = _ungrouped(torch.cat(to_queries, 1).mul_(ctx.scale), query.shape[2])
        return to_query, to_key.mul_(ctx.scale), to_value, None, None


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each part of the queries: its rows, the keys that it may see, and its weights on those."""
    nodes, all_keys = mask.shape
    group = queries.shape[1] // nodes
    count = -(-nodes // _QUERIES_AT_ONCE)
    exact_queries = queries.float()
    exact_keys = keys.float().mul_(scale)
    for start, stop in itertools.pairwise(nodes * part // count for part in range(count + 1)):
        rows = slice(start * group, stop * group)
        seen = slice(all_keys - nodes + stop)
        with torch.autocast("cpu", enabled=False):
            scores = exact_queries[:, rows] @ exact_keys[:, seen].mT
        scores.unflatten(1, (-1, group)).add_(mask[start:stop, None, seen])
        yield rows, seen, scores.softmax(-1).to(keys.dtype)


def _grouped(states: Tensor, key_heads: int) -> Tensor:
    """As [key heads, nodes x the query heads of each, width], so that one product serves a whole group."""
    return torch.unflatten(states[0], 0, (key_heads, -1)).transpose(1, 2).flatten(1, 2)


def _ungrouped(states: Tensor, nodes: int) -> Tensor:
    return torch.unflatten(states, 1, (nodes, -1)).transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]
