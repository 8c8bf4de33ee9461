"""Reads a safetensors header, believing nothing in it that the file's size does not bear out."""

import json
import math
from typing import Any

from tunelathe.errors import InputError
from tunelathe.models.skeleton.model import Tensor
from tunelathe.models.source import ModelFile

_LARGEST_HEADER_BYTES = 25 * 10**6
_TYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
}


def read_header(file: ModelFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata."""

    def refusal(fault: str) -> InputError:
        return InputError(f"{file.name} is not a whole safetensors file: {fault}. Download or save it again.")

    size = file.size()
    if size < 10:
        raise refusal(f"it has only {size} bytes")
    start = file.read_range(0, 9)
    if start == b"version h":
        raise refusal("it is a Git LFS pointer, which `git lfs pull` would replace")
    length = int.from_bytes(start[:8], "little")
    if not 2 <= length <= min(size - 8, _LARGEST_HEADER_BYTES) or start[8:] != b"{":
        raise refusal(f"it claims a header of {length:,} bytes in a file of {size:,}")
    tensors, end = {}, 0
    try:
        header = json.loads(file.read_range(8, length))
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _TYPES:
                raise refusal(f"{name} has the unknown type {entry['dtype']!s:.20}")
            dtype, width = _TYPES[entry["dtype"]]
            tensors[name] = tensor = Tensor(shape=entry["shape"][:64], dtype=dtype)
            if entry["data_offsets"] != [end, end := end + math.prod(tensor.shape) * width]:
                raise refusal(f"the shape and the place of {name} disagree")
    except (ValueError, KeyError, TypeError, RecursionError):
        raise refusal("its header cannot be read") from None
    if size != 8 + length + end:
        raise refusal(f"its header describes {8 + length + end:,} bytes, and it has {size:,}")
    return dict(sorted(tensors.items())), metadata
