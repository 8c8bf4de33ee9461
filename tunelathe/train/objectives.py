"""The objectives, each a function from the scores of some examples to their losses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tunelathe.data.tokens import Sequence
from tunelathe.recipe.train import Objective, Train
from tunelathe.train.batching import TokenizedExample


@dataclass(frozen=True)
class Scores:
    """For each example: summed log-probabilities, less the reference model's if there is one, or else rewards."""

    good: Tensor
    bad: Tensor
    desirable: Tensor
    kl: float
    """How far the whole step has drifted from the reference on mismatched pairs."""


def likelihood(scores: Scores, settings: Train) -> Tensor:
    return -scores.good


def reward(scores: Scores, settings: Train) -> Tensor:
    return -F.logsigmoid(scores.good - scores.bad)


def dpo(scores: Scores, settings: Train) -> Tensor:
    return -F.logsigmoid(settings.beta * (scores.good - scores.bad))


def kto(scores: Scores, settings: Train) -> Tensor:
    gains = settings.desirable_weight * torch.sigmoid(settings.beta * (scores.kl - scores.good))
    losses = settings.undesirable_weight * torch.sigmoid(settings.beta * (scores.bad - scores.kl))
    return torch.where(scores.desirable, gains, losses)


@dataclass(frozen=True)
class Rule:
    losses: Callable[[Scores, Train], Tensor]
    per_token: bool = False
    """Whether a step's loss is divided by its targets, rather than by its examples."""
    paired: bool = False
    needs_reference: bool = False
    needs_kl: bool = False
    has_head: bool = False
    """Whether it reads one score from a head after each whole sequence, in place of log-probabilities."""


RULES: dict[Objective, Rule] = {
    "pt": Rule(likelihood, per_token=True),
    "sft": Rule(likelihood, per_token=True),
    "grpo": Rule(likelihood, per_token=True),  # with a weight for each reply, in grpo/loss.py
    "rm": Rule(reward, paired=True, has_head=True),
    "dpo": Rule(dpo, paired=True, needs_reference=True),
    "kto": Rule(kto, needs_reference=True, needs_kl=True),
}


def as_rewarded(example: TokenizedExample, ending: list[int]) -> TokenizedExample:
    """Each side whole, with one target after its last token: the hidden state there is what a reward is read from."""
    sides = {sequence.desirable: sequence.input_ids + ending for sequence in example}
    return [Sequence([*ids, 0], [False] * len(ids) + [True], desirable) for desirable, ids in sides.items()]


def mismatched(example: TokenizedExample, partner: TokenizedExample, most_tokens: int) -> TokenizedExample:
    """One example's prompt with another's answer."""
    prompt = example[0].input_ids[: example[0].trained.index(True)]
    start = partner[0].trained.index(True)
    ids, trained = prompt + partner[0].input_ids[start:], [False] * len(prompt) + partner[0].trained[start:]
    return [Sequence(ids[:most_tokens], trained[:most_tokens])]
