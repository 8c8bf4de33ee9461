"""Writes a Hugging Face folder as a GGUF file, with one tensor in memory at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig

from tunelathe.backends.gguf.families import FAMILIES, Family, family_problems, query_factor
from tunelathe.backends.gguf.metadata import Sizes, add_metadata
from tunelathe.backends.gguf.vocabulary import add_vocabulary
from tunelathe.errors import InputError
from tunelathe.models.tensor_files import read_slots, read_tensor
from tunelathe.progress import Progress
from tunelathe.work.base import Context

_NOT_WEIGHTS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_EMBEDDINGS = ("token_embd.weight", "output.weight")
_LARGEST_F16 = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], Any]
    """Gives float32 values, laid out as llama.cpp expects them."""


def full_config(model: Path) -> dict[str, Any]:
    """A model's config, with the defaults that config.json leaves out."""
    config: dict[str, Any] = AutoConfig.from_pretrained(model, trust_remote_code=False).to_dict()
    return config


def write_gguf(model: Path, path: Path, quantization: str, context: Context) -> None:
    config = full_config(model)
    architecture = config["architectures"][0]
    if problems := family_problems(architecture, config):
        raise InputError(problems[0])
    family, wanted = FAMILIES[architecture], Type[quantization.upper()]
    with contextlib.closing(gguf.GGUFWriter(path, family.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{wanted.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        rope = add_metadata(writer, family, config)
        tensors = [_Tensor(name, values.shape, values.copy) for name, values in rope.items()]
        tensors += _weights(model, family, config)
        rows = next(tensor.shape[0] for tensor in tensors if tensor.name == _EMBEDDINGS[0])
        add_vocabulary(writer, model, rows, context.notices)
        for tensor in tensors:
            kind = _type_of(tensor, wanted)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, tensor in enumerate(tensors):
            context.progress(Progress(f"writing {quantization}", done, len(tensors)))
            writer.write_tensor_data(_encode(tensor, _type_of(tensor, wanted)))


def _type_of(tensor: _Tensor, wanted: Type) -> Type:
    if len(tensor.shape) == 1 or tensor.name == "position_embd.weight":
        return Type.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    # Four bits cost the most accuracy in the layer that gives the logits.
    return Type.Q8_0 if wanted == Type.Q4_0 and tensor.name in _EMBEDDINGS else wanted


def _encode(tensor: _Tensor, kind: Type) -> Any:
    values = np.ascontiguousarray(tensor.load(), np.float32)
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise InputError(f"The model's {tensor.name} holds NaN or infinity. Train again with a lower learning rate.")
    if kind == Type.F16 and largest > _LARGEST_F16:
        raise InputError(f"The model's {tensor.name} is too large for F16. Choose bf16 or q8_0.")
    return gguf.quantize(values, kind)


def _weights(model: Path, family: Family, config: Mapping[str, Any]) -> Iterator[_Tensor]:
    """List a model's tensors from its files' headers alone."""
    sizes = Sizes.of(config)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    names = gguf.get_tensor_name_map(architecture, sizes.layers)
    for shard in sorted(model.glob("*.safetensors")):
        for key, slot in read_slots(shard).items():
            if key.endswith(_NOT_WEIGHTS) or (key == "lm_head.weight" and config.get("tie_word_embeddings")):
                continue
            spellings = (
                names.get_name(prefix + key, (".weight", ".bias")) for prefix in ("", "model.", "transformer.")
            )
            name = next(filter(None, spellings), None)
            if name is None:
                raise InputError(f"GGUF has no place for the model's tensor {key}. Choose another backend.")
            transposed = family.name == "gpt2" and name.startswith("blk.")  # its Conv1D keeps inputs first
            load = functools.partial(_load, shard, key, name, family, config)
            yield _Tensor(name, slot.shape[::-1] if transposed else slot.shape, load)


def _load(shard: Path, key: str, name: str, family: Family, config: Mapping[str, Any]) -> Any:
    values = read_tensor(shard, key).float().numpy()
    part, sizes = name.split(".")[-2], Sizes.of(config)
    if family.name == "llama" and part in ("attn_q", "attn_k"):
        # transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
        heads = sizes.heads if part == "attn_q" else sizes.kv_heads
        return values.reshape(heads, 2, sizes.head // 2, -1).swapaxes(1, 2).reshape(values.shape)
    if family.name == "falcon" and part == "attn_qkv":
        # Stored as groups of queries, each with its key and value; wanted as all queries, all keys, all values.
        groups = values.reshape(sizes.kv_heads, -1, sizes.head, sizes.width)
        return np.concatenate([each.reshape(-1, sizes.width) for each in np.split(groups, [-2, -1], axis=1)])
    if family.name.startswith("gemma") and part.endswith("norm"):
        return (values + 1) * (query_factor(family, config) if part == "attn_q_norm" else 1)
    return values.T if family.name == "gpt2" and name.startswith("blk.") else values
