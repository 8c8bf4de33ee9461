"""The skeleton itself, and the JSON that it saves as."""

import math
from collections import Counter
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt

MARK = "tunelathe_skeleton"


class Tensor(BaseModel, frozen=True):
    shape: tuple[NonNegativeInt, ...]
    dtype: str
    """As torch spells it. A quantized GGUF tensor is rows of bytes, `uint8`."""
    quantization: str | None = None
    logical_shape: tuple[NonNegativeInt, ...] | None = None
    """The shape of the numbers that those bytes stand for."""

    @property
    def elements(self) -> int:
        return math.prod(self.logical_shape or self.shape)


class Skeleton(BaseModel):
    tunelathe_skeleton: Literal[1]
    format: Literal["safetensors", "gguf", "pytorch", "config"]
    bytes: int | None = None
    """Of the weight files."""
    config: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    """The files' own. A long GGUF array, such as the vocabulary, is kept only as its type and length."""
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str | None:
        named = self.config.get("architectures") or [self.config.get("model_type")]
        return named[0] or self.metadata.get("general.architecture")

    @property
    def parameters(self) -> int:
        """The number of weights, without the masks and tables that old checkpoints and GGUF files keep beside them."""
        buffers = (".attn.bias", ".masked_bias", ".inv_freq", "rope_freqs.weight")
        return sum(tensor.elements for name, tensor in self.tensors.items() if not name.endswith(buffers))

    @property
    def types(self) -> dict[str, int]:
        """How many numbers are held in each type, most first."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.quantization or tensor.dtype] += tensor.elements
        return dict(counts.most_common())

    @property
    def quantization(self) -> str | None:
        declared = self.config.get("quantization_config")
        if isinstance(declared, dict):
            return str(declared.get("quant_method") or "unknown")
        used = {tensor.quantization for tensor in self.tensors.values()}
        return next((name for name in self.types if name in used), None)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True) + "\n"


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: str
    """`embedding`, `head` (absent when it is tied to that), `linear` or `other`."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def elements(weights: list[Weight], *roles: str) -> int:
    return sum(weight.elements for weight in weights if not roles or weight.role in roles)
