"""The folder that training hands to merging: a peft adapter or whole weights, and the facts that go with them."""

from pydantic import BaseModel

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
