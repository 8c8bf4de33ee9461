"""Samples replies from the model that is being trained."""

import numpy as np
import torch
from torch import Tensor

from tunelathe.train.distributed.parallel import World
from tunelathe.train.grpo.decoding import decoder_for
from tunelathe.train.scorer import Scorer


class Sampler:
    def __init__(self, scorer: Scorer, world: World, stop_ids: list[int], most_tokens: int) -> None:
        self._scorer = scorer
        self._world = world
        self._stop_ids = stop_ids
        self._most_tokens = most_tokens
        self._context = getattr(scorer.model.config.get_text_config(), "max_position_embeddings", 2**31)

    @torch.no_grad()
    def sample(self, prompts: list[list[int]], draws: np.ndarray | None) -> list[list[list[int]]]:
        """Each prompt's replies, with their stop tokens. Every process must call it, since they may share the weights.

        `draws` has a number from 0 to 1 for each prompt, reply and token, so no reply depends on those beside it.
        Without it, each prompt gets its greedy reply.
        """
        size = 1 if draws is None else draws.shape[1]
        decoder = decoder_for(self._scorer, prompts, size, self._most_tokens)
        limits = [min(self._most_tokens, self._context - len(prompt)) for prompt in prompts for _ in range(size)]
        uniforms = None if draws is None else torch.from_numpy(draws).flatten(0, 1)
        replies: list[list[int]] = [[] for _ in limits]
        active = list(range(len(replies)))
        logits = decoder.first()
        for place in range(self._most_tokens):
            tokens = _picked(logits, None if uniforms is None else uniforms[active, place]) if active else []
            for number, token in zip(active, tokens, strict=True):
                replies[number].append(token)
            active = [n for n in active if replies[n][-1] not in self._stop_ids and len(replies[n]) < limits[n]]
            (is_going_on,) = self._world.anyone(bool(active))
            if not is_going_on:
                break
            running = active or [0]  # a process that has finished keeps in step with the others
            logits = decoder.following(torch.tensor(running), torch.tensor([replies[n][-1] for n in running]))
        return [replies[start : start + size] for start in range(0, len(replies), size)]


def _picked(logits: Tensor, uniforms: Tensor | None) -> list[int]:
    """The token at which each row's probabilities add up to its draw, at temperature 1."""
    if uniforms is None:
        return logits.argmax(-1).tolist()
    totals = logits.float().softmax(-1).cumsum(-1)
    wanted = uniforms.to(totals)[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, wanted)[:, 0].clamp(max=logits.shape[1] - 1).tolist()
