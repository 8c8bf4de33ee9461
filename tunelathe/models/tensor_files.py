"""Reads and writes safetensors one tensor at a time. The library's own writer takes them all in memory at once."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

FLOAT_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_OTHER_SIZES = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "I32": 4, "I64": 8}


@dataclass(frozen=True)
class Slot:
    shape: tuple[int, ...]
    dtype: str

    def in_floats_of(self, dtype: torch.dtype) -> "Slot":
        return self if self.dtype in _OTHER_SIZES else Slot(self.shape, FLOAT_NAMES[dtype])

    @property
    def item_bytes(self) -> int:
        return _OTHER_SIZES.get(self.dtype) or (4 if self.dtype == "F32" else 2)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def read_slots(path: Path) -> dict[str, Slot]:
    with safe_open(path, "pt") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        return {name: Slot(tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()}


def read_tensor(path: Path, name: str) -> torch.Tensor:
    """Read one tensor. The file is mapped anew each time, so that pages already read do not pile up."""
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def write_tensors(path: Path, slots: Mapping[str, Slot], make: Callable[[str], torch.Tensor]) -> None:
    names = sorted(slots, key=lambda name: (-slots[name].item_bytes, name))  # widest first keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        slot = slots[name]
        header[name] = {
            "dtype": slot.dtype,
            "shape": slot.shape,
            "data_offsets": [offset, offset := offset + slot.bytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = make(name)
            assert (tuple(tensor.shape), tensor.nbytes) == (slots[name].shape, slots[name].bytes)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
