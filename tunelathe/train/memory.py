"""Chooses what users would otherwise tune, from the device's memory: tokens per micro-batch, recomputing, sharding."""

import os
from pathlib import Path
from typing import Any

import torch

from tunelathe.models.load import ONE_GPU_SHARE
from tunelathe.train.scorer import Scorer

# Beyond these, larger micro-batches cost memory and gain no speed.
MOST_TOKENS = {"cpu": 640, "cuda": 16384}
USABLE_SHARE = 0.8


def device_bytes(device: torch.device) -> int:
    """A device's whole memory, not what is free now: the same machine must always cut the same micro-batches."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, int(allowed)) if allowed.isdigit() else physical


def state_bytes(module: torch.nn.Module) -> int:
    """The size of the weights, and for each trained one its gradient and Adam's two moments."""
    return sum(p.numel() * p.element_size() * (4 if p.requires_grad else 1) for p in module.parameters())


def fits_one_device(scorer: Scorer) -> bool:
    return state_bytes(scorer) < ONE_GPU_SHARE * device_bytes(scorer.device)


def choose_budget(scorer: Scorer, longest: int, shards: int, shared: int = 0) -> int:
    """Tokens per micro-batch. Switches recomputing on if the longest example would not fit without it.

    A long `shared` prefix comes on top of the usual size, or each row would be alone and compute it again.
    """
    most = MOST_TOKENS[scorer.device.type]
    most += shared if scorer.layout and shared > most // 2 else 0
    room = USABLE_SHARE * device_bytes(scorer.device) - state_bytes(scorer) / shards
    if room < longest * _bytes_per_token(scorer):
        scorer.recompute_activations()
    return max(1, min(most, int(room / _bytes_per_token(scorer))))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def kept_per_block(config: Any) -> int:
    """How many numbers a layer keeps of each token for the backward pass."""
    width: int = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    return 14 * width + 4 * int(max(inner) if isinstance(inner, list) else inner)


def _bytes_per_token(scorer: Scorer) -> float:
    """What the backward pass keeps, estimated for layers that are not fused."""
    config = scorer.model.config.get_text_config()
    width, blocks, block = config.hidden_size, len(scorer.blocks), kept_per_block(config)
    values = blocks * width + 2 * block if scorer.recomputes else (blocks + 1) * block
    logits = 0 if scorer.layout else 3 * 4 * config.vocab_size
    return float(values * scorer.model.dtype.itemsize + logits)
