"""GRPO's gradient. With one update for each batch, it is that of sft's loss with a weight for each reply."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tunelathe.train.distributed.parallel import local
from tunelathe.train.grpo.groups import Group
from tunelathe.train.passes import Passes


class Loss:
    """Make it before the weights change: with a `beta`, it keeps a copy of those that are trained as the reference."""

    def __init__(self, passes: Passes, parameters: Mapping[str, Tensor], beta: float) -> None:
        self._passes = passes
        self._beta = beta
        self._weights = list(map(local, parameters.values())) if beta else []
        self._other_weights = [weight.to("cpu", copy=True) for weight in self._weights]

    def gradient(self, groups: list[Group]) -> Tensor:
        """Add the gradient of the mean loss of a token, and return this process's share of that loss."""
        tokens = sum(len(reply) for group in groups for reply in group.replies)
        learned = [group for group in groups if group.differs or self._beta]
        examples = [[sequence] for group in learned for sequence in group.sequences]
        if not examples:
            return torch.zeros(())
        advantages = torch.tensor([advantage for group in learned for advantage in group.advantages])
        lengths = torch.tensor([len(reply) for group in learned for reply in group.replies])
        references: dict[tuple[int, ...], Tensor] = {}
        if self._beta:
            with self._as_reference():
                references = {tuple(part): scores for part, scores in self._passes.token_scores(examples)}

        def loss_of(part: list[int], log_probs: Tensor) -> Tensor:
            ratio = (log_probs - log_probs.detach()).exp()  # 1, with the log-probability's gradient
            losses = -advantages[part].repeat_interleave(lengths[part]).to(ratio.device)
            if self._beta:
                gap = references[tuple(part)] - log_probs
                losses = losses + self._beta * (gap.exp() - gap - 1)
            return (ratio * losses).sum() / tokens

        return self._passes.backward(examples, loss_of)

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, weight in enumerate(self._weights):
            current = weight.to("cpu", copy=True)
            weight.copy_(self._other_weights[number])
            self._other_weights[number] = current
