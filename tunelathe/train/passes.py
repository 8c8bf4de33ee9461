"""Forward and backward passes over the examples of one step, in micro-batches, shared among the processes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tunelathe.data.tokens import Sequence
from tunelathe.models.portable import short_context_of
from tunelathe.recipe.train import Train
from tunelathe.train.batching import TokenizedExample, micro_batches
from tunelathe.train.distributed.parallel import World, accumulating
from tunelathe.train.objectives import RULES, Scores
from tunelathe.train.rows import Rows
from tunelathe.train.scorer import Scorer

_FILLER = [Sequence([0, 0], [False, True])]
"""What a process with nothing left runs, to keep in step with the others. It counts for nothing."""


class Passes:
    def __init__(self, scorer: Scorer, module: torch.nn.Module, settings: Train, world: World, budget: int) -> None:
        """`module` is the scorer, or the wrapper that exchanges its gradients."""
        self.scorer, self.world, self.budget = scorer, world, budget
        self._module, self._settings, self._rule = module, settings, RULES[settings.objective]
        self._most_tokens = getattr(scorer.model.config.get_text_config(), "max_position_embeddings", 2**31)
        # LongRoPE rotates a whole batch otherwise once one row passes this length, so such a step's rows run alone.
        self._shared_up_to = short_context_of(scorer.model.config.get_text_config().to_dict()) or math.inf

    def gradient(self, rows: Rows, numbers: list[int]) -> Tensor:
        """Add the gradient of one step's loss to the parameters', and return this process's share of that loss."""
        examples, kl = rows.examples(numbers), self._kl(rows, numbers)
        weight = self._weight(examples)  # of the whole step, however it is split

        def loss_of(group: list[int], values: Tensor) -> Tensor:
            part = [examples[index] for index in group]
            scores = self._scores(self._sides(values, part), rows, [numbers[i] for i in group], part, kl)
            return self._rule.losses(scores, self._settings).sum() / weight

        return self.backward(examples, loss_of)

    def backward(self, examples: list[TokenizedExample], loss_of: Callable[[list[int], Tensor], Tensor]) -> Tensor:
        """Add a loss's gradient, micro-batch by micro-batch. `loss_of` gets one's indexes and its targets' scores."""
        groups = self._groups(examples)
        total = torch.zeros((), device=self.world.device)
        for count, group in enumerate(groups, 1):
            with accumulating(self._module, last=count == len(groups)):
                values = self._module(_sequences(examples, group))
                loss = loss_of(group, values) if group else values.sum() * 0
                (loss * self.world.size).backward()  # processes average their gradients, and the sum is wanted
            total += loss.detach()
        return total

    @torch.no_grad()
    def token_scores(self, examples: list[TokenizedExample]) -> list[tuple[list[int], Tensor]]:
        """This process's micro-batches, each with its targets' scores."""
        scored = [(group, self.scorer(_sequences(examples, group))) for group in self._groups(examples)]
        return [(group, values) for group, values in scored if group]

    def evaluate(self, rows: Rows, batches: list[list[int]]) -> dict[str, float]:
        loss = weight = wins = 0.0
        for numbers in batches:
            examples = rows.examples(numbers)
            scores = self._scores(self.sides(examples), rows, numbers, examples, self._kl(rows, numbers))
            loss += self._rule.losses(scores, self._settings).sum().item()
            weight += self._weight(examples)
            wins += (scores.good > scores.bad).sum().item()
        return {"loss": loss / weight} | ({"accuracy": wins / weight} if self._rule.paired else {})

    def note_reference(self, rows: Rows, numbers: list[int]) -> None:
        """Store the untrained model's scores as the reference, so no second copy is needed. Call before training."""
        scores = torch.zeros(len(numbers), 3)
        scores[:, :2] = self.sides(rows.examples(numbers))
        if self._rule.needs_kl:
            scores[:, 2] = self.sides(rows.mismatched(numbers, self._most_tokens))[:, 0]
        rows.reference[numbers] = scores

    def culprits(self, rows: Rows, numbers: list[int]) -> list[int]:
        """The examples that score badly alone. In a batch, one row's NaN spreads to its neighbours."""
        return [number for number in numbers if not math.isfinite(self.sides(rows.examples([number])).sum())]

    def sides(self, examples: list[TokenizedExample]) -> Tensor:
        """The score of each example's good and bad side, without a gradient, for every process alike."""
        scores = torch.zeros(len(examples), 2)
        for group, values in self.token_scores(examples):
            scores[group] = self._sides(values, [examples[index] for index in group]).cpu()
        return self.world.total(scores)

    def _groups(self, examples: list[TokenizedExample]) -> list[list[int]]:
        trees = self.scorer.layout is not None
        longest = max(len(sequence.input_ids) for example in examples for sequence in example)
        budget = 1 if longest > self._shared_up_to else self.budget
        return micro_batches(examples, budget, trees=trees, processes=self.world.size)[self.world.rank]

    @staticmethod
    def _sides(values: Tensor, examples: list[TokenizedExample]) -> Tensor:
        sequences = [sequence for example in examples for sequence in example]
        sums = torch.stack([part.sum() for part in values.split([sum(sequence.trained) for sequence in sequences])])
        slots = [2 * index + (not sequence.desirable) for index, example in enumerate(examples) for sequence in example]
        return sums.new_zeros(2 * len(examples)).index_add(0, _sent(torch.tensor(slots), sums.device), sums).view(-1, 2)

    def _scores(
        self, sides: Tensor, rows: Rows, numbers: list[int], examples: list[TokenizedExample], kl: float
    ) -> Scores:
        if self._rule.needs_reference:
            sides = sides - _sent(rows.reference[numbers, :2], sides.device)
        desirable = _sent(torch.tensor([example[0].desirable for example in examples]), sides.device)
        return Scores(sides[:, 0], sides[:, 1], desirable, kl)

    def _kl(self, rows: Rows, numbers: list[int]) -> float:
        if not self._rule.needs_kl:
            return 0.0
        drift = self.sides(rows.mismatched(numbers, self._most_tokens))[:, 0] - rows.reference[numbers, 2]
        return drift.mean().clamp(min=0).item()

    def _weight(self, examples: list[TokenizedExample]) -> int:
        if self._rule.per_token:
            return sum(sum(sequence.trained) for example in examples for sequence in example)
        return len(examples)


def _sequences(examples: list[TokenizedExample], group: list[int]) -> list[Sequence]:
    return [sequence for index in group for sequence in examples[index]] or _FILLER


def _sent(values: Tensor, device: torch.device) -> Tensor:
    """Copy values to a device without waiting for it, so that the backward pass is launched during the forward one."""
    return values.to(device, non_blocking=True)
