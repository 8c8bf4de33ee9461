"""Loads a model for several processes, so that each reads only its own rows of the layers' weights."""

import copy
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedModel

from tunelathe.models.architecture import blocks_of
from tunelathe.models.folder import shards_in
from tunelathe.models.load import load_model
from tunelathe.models.tensor_files import FLOAT_NAMES, read_slots

Unread = dict[Tensor, Tensor]
"""For each parameter that has only its shape and type as yet, its values in the mapped file."""


def load_unread(folder: Path, dtype: torch.dtype) -> tuple[PreTrainedModel, Unread]:
    """Load a model in `dtype`, leaving its layers' weights in their files.

    transformers maps a tensor without reading it if it is asked for the stored type and need not reshape it.
    """
    largest = max((slot for shard in shards_in(folder) for slot in read_slots(shard).values()), key=lambda s: s.bytes)
    stored = next((each for each, name in FLOAT_NAMES.items() if name == largest.dtype), dtype)
    model = load_model(folder, device=torch.device("cpu"), dtype=stored)
    unread: Unread = {weight: weight.data for block in blocks_of(model) for weight in block.parameters()}
    for tensor in model.state_dict(keep_vars=True).values():
        kind = dtype if tensor.dtype == stored else tensor.dtype
        tensor.data = torch.empty((), dtype=kind).expand(tensor.shape) if tensor in unread else tensor.data.to(kind)
    # Buffers that no file holds, such as Gemma's scale of embeddings, were rounded to the stored type.
    with init_empty_weights():
        fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    for name in dict(model.named_buffers()).keys() - model.state_dict().keys():
        model.get_buffer(name).data = fresh.get_buffer(name)
    return model, unread


def read_whole(unread: Unread) -> None:
    while unread:
        weight, values = unread.popitem()
        weight.data = values.to(weight.dtype)
