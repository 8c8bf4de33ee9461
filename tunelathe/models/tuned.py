"""The folder that training hands to merging: a peft adapter or whole weights, and the facts that go with them."""

from collections.abc import Container

from pydantic import BaseModel

from tunelathe.errors import InputError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."
REWARD_HEAD = "reward_head.safetensors"
FACTS = "training.json"


class TunedFacts(BaseModel):
    dtype: str
    """The type that training computed in. Rounding merged weights to a narrower one would erase small updates."""
    vocab_size: int
    pad_token_id: int | None = None
    """For a reward model."""


def stored_name(layer: str, stored: Container[str]) -> str:
    """The name that a checkpoint has for an adapted layer's weight."""
    name = f"{layer.removeprefix(ADAPTER_PREFIX)}.weight"
    # Older checkpoints, such as GPT-2's, leave out the first part of each name, and GPT-NeoX's has its own head.
    for spelling in (name, name.partition(".")[2], name.replace("lm_head", "embed_out")):
        if spelling in stored:
            return spelling
    raise InputError(
        f"The checkpoint has no tensor called {name} to merge into. Leave that layer out with train.lora.targets."
    )
