"""The recipe's `train` block."""

from typing import Literal

from pydantic import Field

from tunelathe.recipe.base import Count, Integer, Labels, Number, Settings

Objective = Literal["pt", "sft", "rm", "kto", "dpo"]


class Lora(Settings):
    rank: Count = 8
    alpha: Number = Field(16.0, gt=0)
    targets: list[str] | None = Field(None, min_length=1)
    """Names of the layers to adapt. The default is every linear layer but the output layer."""


class Train(Settings):
    placement = frozenset({"labels"})

    objective: Literal["sft"] = "sft"
    method: Literal["lora"] = "lora"
    lora: Lora = Lora()
    epochs: Count = 1
    batch_size: Count = 8
    """Examples per optimizer step."""
    learning_rate: Number = Field(2e-4, gt=0)
    seed: Integer = Field(0, ge=0, lt=2**32)
    labels: Labels | None = None
    """What its pool must have. The default is `gpu` when the site has such a pool."""
