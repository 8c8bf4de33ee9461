"""Gives the next token's logits for many replies at once, from the model that is being trained.

The prompts run once, as a prefix tree. A reply then attends to that tree's keys where they lie, and to its own, so
nothing that replies share is computed or stored twice. A reply that has ended costs nothing more.
"""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tunelathe.data.tokens import Sequence
from tunelathe.train.kernels.attention import BlockLayout, Layout
from tunelathe.train.scorer import Scorer
from tunelathe.train.tree import Tree, build_tree


class Decoder(Protocol):
    """Its replies are numbered by their prompt, and then within their group."""

    def first(self) -> Tensor:
        """The logits of every reply's first token."""

    def following(self, replies: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each of these replies, and return their logits. The others have ended."""


def decoder_for(scorer: Scorer, prompts: list[list[int]], group_size: int, most_tokens: int) -> Decoder:
    if scorer.layout is None:
        return _PaddedDecoder(scorer, [prompt for prompt in prompts for _ in range(group_size)])
    return _TreeDecoder(scorer, prompts, group_size, most_tokens)


class _PromptLayout(BlockLayout):
    """Keeps each layer's keys and values."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.layers: list[tuple[Tensor, Tensor]] = []

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        self.layers.append((key[0].to(value.dtype).contiguous(), value[0].contiguous()))
        return super().attend(query, key, value, scale, window, cap)


class _TreeDecoder:
    def __init__(self, scorer: Scorer, prompts: list[list[int]], group_size: int, most_tokens: int) -> None:
        self._scorer = scorer
        self._group_size = group_size
        self._most_tokens = most_tokens
        tree = build_tree([Sequence([*prompt, 0], [False] * len(prompt) + [True]) for prompt in prompts])
        self.prompts = _PromptLayout(tree)
        last = np.repeat(tree.target_node, group_size)[:, None]
        self.sees = torch.from_numpy((np.arange(len(tree)) <= last) & (last < tree.end))
        """For each reply, the tree's nodes that are its prompt."""
        self.lengths = torch.tensor(list(map(len, prompts))).repeat_interleave(group_size)
        self.own: list[Tensor] = []
        """For each layer: keys and values, by reply, head and token."""
        self.written = 0

    def first(self) -> Tensor:
        logits = self._scorer.next_logits(self.prompts)
        for key, _ in self.prompts.layers:
            self.own.append(key.new_empty(2, len(self.lengths), key.shape[0], self._most_tokens, key.shape[2]))
        return logits.repeat_interleave(self._group_size, 0)

    def following(self, replies: Tensor, tokens: Tensor) -> Tensor:
        logits = self._scorer.next_logits(_ReplyLayout(self, replies, tokens))
        self.written += 1
        return logits


class _ReplyLayout(Layout):
    """One new token for each of some replies. The layers call it in their order."""

    def __init__(self, decoder: _TreeDecoder, replies: Tensor, tokens: Tensor) -> None:
        self._depth = decoder.lengths[replies] + decoder.written
        nodes = np.arange(len(replies))
        super().__init__(Tree(tokens.numpy(), self._depth.numpy(), nodes + 1, nodes, nodes))
        self._decoder = decoder
        self._replies = replies
        self._layers = zip(decoder.prompts.layers, decoder.own, strict=True)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        (prompt_keys, prompt_values), own = next(self._layers)
        written = self._decoder.written
        replies = self._replies.to(own.device)
        own[:, replies, :, written] = torch.stack([key[0].to(own.dtype), value[0]]).transpose(1, 2)
        own_keys, own_values = own[:, :, :, : written + 1].index_select(1, replies)
        # Letters: h a key head, g a query head of it, r a reply, n a node of the prompts, t a reply's token.
        queries = (query[0] * scale).to(own.dtype).unflatten(0, (key.shape[1], -1))
        of_prompts = torch.einsum("hgrd,hnd->hgrn", queries, prompt_keys)
        scores = torch.cat([of_prompts, torch.einsum("hgrd,rhtd->hgrt", queries, own_keys)], -1).float()
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = (scores + self._mask(window, own.device)).softmax(-1).to(own.dtype)
        on_prompts, on_own = weights.split([prompt_keys.shape[1], written + 1], -1)
        output = torch.einsum("hgrn,hnd->hgrd", on_prompts, prompt_values)
        output = output + torch.einsum("hgrt,rhtd->hgrd", on_own, own_values)
        return output.flatten(0, 1).transpose(0, 1)[None]

    def _mask(self, window: int | None, device: torch.device) -> Tensor:
        if (window, device) not in self.masks:
            decoder = self._decoder
            to_prompts = self._depth[:, None] - torch.from_numpy(decoder.prompts.tree.depth)
            to_own = torch.arange(decoder.written, -1, -1).expand(len(self._replies), -1)
            visible = torch.cat([decoder.sees[self._replies], torch.ones_like(to_own, dtype=torch.bool)], 1)
            if window is not None:
                visible &= torch.cat([to_prompts, to_own], 1) < window
            self.masks[window, device] = torch.where(visible, 0, -torch.inf).to(device)
        mask: Tensor = self.masks[window, device]
        return mask


class _PaddedDecoder:
    """For a model that takes no tree: its own cache, with a row for every reply until the last has ended."""

    def __init__(self, scorer: Scorer, prompts: list[list[int]]) -> None:
        self._scorer = scorer
        width = max(map(len, prompts))
        self._prompts = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._cache: Any = None

    def first(self) -> Tensor:
        return self._logits(self._prompts)

    def following(self, replies: Tensor, tokens: Tensor) -> Tensor:
        ids = torch.zeros(len(self._mask), dtype=torch.int64).index_copy(0, replies, tokens)[:, None]
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        return self._logits(ids)[replies]

    def _logits(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        given = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        inputs = {name: values.to(self._scorer.device) for name, values in given.items()}

        def run(model: Any) -> Tensor:
            output = model(**inputs, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
            self._cache = output.past_key_values
            logits: Tensor = output.logits[:, -1]
            return logits

        logits: Tensor = self._scorer(run)
        return logits
