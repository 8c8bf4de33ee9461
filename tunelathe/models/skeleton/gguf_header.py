"""Reads a GGUF header and not a byte more. The `gguf` package's reader needs a local file, and trusts its counts."""

import math
import struct
from typing import Any, NoReturn

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from tunelathe.errors import InputError
from tunelathe.models.skeleton.model import Tensor
from tunelathe.models.source import ModelFile

_LARGEST_HEADER_BYTES = 64 * 2**20
_LONGEST_KEPT_ARRAY = 256
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LEAST_ENTRY_BYTES, _LEAST_TENSOR_BYTES = 13, 32
_PLAIN = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class _Cursor:
    """Reads values from a header.

    The header's length is written nowhere, so it reads ahead only as far as what is still to come must reach.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file, self._bytes = file, bytearray()
        self.place, self.size = 0, file.size()

    def refuse(self, fault: str) -> NoReturn:
        raise InputError(f"{self._file.name} is not a whole GGUF file: {fault}. Download or write it again.")

    def take(self, count: int, ahead: int) -> bytes:
        if (end := self.place + count) > len(self._bytes):
            if end + ahead > min(self.size, _LARGEST_HEADER_BYTES):
                self.refuse(f"it claims a header of at least {end + ahead:,} bytes in a file of {self.size:,}")
            self._bytes += self._file.read_range(len(self._bytes), end + ahead - len(self._bytes))
        self.place = end
        return bytes(self._bytes[end - count : end])

    def number(self, code: str, ahead: int) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code), ahead))[0]

    def text(self, ahead: int) -> str:
        return self.take(self.number("Q", ahead), ahead).decode(errors="replace")

    def value(self, kind: int, ahead: int) -> Any:
        if kind == _STRING:
            return self.text(ahead)
        if kind in _SCALARS:
            return self.number(_SCALARS[kind], ahead)
        inner, count = self.number("I", ahead), self.number("Q", ahead)
        if kind != _ARRAY or (inner != _STRING and inner not in _SCALARS):
            self.refuse("a value has an unknown type")
        width = 8 if inner == _STRING else struct.calcsize(_SCALARS[inner])
        if self.place + count * width > min(self.size, _LARGEST_HEADER_BYTES):
            self.refuse(f"it claims a list of {count:,} values in a file of {self.size:,} bytes")
        if inner != _STRING:
            values = self.take(count * width, ahead)
            return memoryview(values).cast(_SCALARS[inner])  # type: ignore[call-overload]
        return [self.text(ahead + (count - 1 - index) * width) for index in range(count)]


def read_header(file: ModelFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata, whose arrays are whole."""
    cursor = _Cursor(file)
    if cursor.size < 24 or cursor.take(4, 20) != b"GGUF":
        cursor.refuse("it does not begin with GGUF")
    if (version := cursor.number("I", 16)) not in (2, 3):
        cursor.refuse(f"it is of version {version}, and only little-endian files of versions 2 and 3 are read")
    tensor_count, entry_count = cursor.number("Q", 8), cursor.number("Q", 0)
    metadata, tensors, end = {}, {}, 0
    for left in reversed(range(entry_count)):
        ahead = left * _LEAST_ENTRY_BYTES + tensor_count * _LEAST_TENSOR_BYTES
        key = cursor.text(ahead)
        metadata[key] = cursor.value(cursor.number("I", ahead), ahead)
    for left in reversed(range(tensor_count)):
        name = cursor.text(ahead := left * _LEAST_TENSOR_BYTES)
        tensors[name], size = _tensor(cursor, name, ahead)
        end = max(end, cursor.number("Q", ahead) + size)
    alignment = metadata.get("general.alignment", 32)
    if not (isinstance(alignment, int) and alignment > 0):
        cursor.refuse("its alignment is not a positive number")
    if end and (needed := cursor.place + -cursor.place % alignment + end) > cursor.size:
        cursor.refuse(f"its header describes {needed:,} bytes, and it has {cursor.size:,}")
    return tensors, metadata


def brief(metadata: dict[str, Any]) -> dict[str, Any]:
    """Shorten metadata to small JSON."""

    def short(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if not isinstance(value, list | memoryview):
            return value
        if len(value) <= _LONGEST_KEPT_ARRAY:
            return [short(item) for item in value]
        kind = _STRING if isinstance(value, list) else next(k for k, code in _SCALARS.items() if code == value.format)
        return {"array_of": GGUFValueType(kind).name.lower(), "length": len(value)}

    return {key: short(value) for key, value in metadata.items()}


def _tensor(cursor: _Cursor, name: str, ahead: int) -> tuple[Tensor, int]:
    if not 1 <= (rank := cursor.number("I", ahead)) <= 4:
        cursor.refuse(f"{name:.80} claims {rank:,} dimensions")
    shape = tuple(reversed([cursor.number("Q", ahead) for _ in range(rank)]))
    if (code := cursor.number("I", ahead)) not in GGML_QUANT_SIZES:
        cursor.refuse(f"{name:.80} has the unknown type {code}")
    kind, (block, block_bytes) = GGMLQuantizationType(code).name, GGML_QUANT_SIZES[code]
    if shape[-1] % block:
        cursor.refuse(f"the rows of {name:.80} are not whole blocks of {kind}")
    stored = (*shape[:-1], shape[-1] // block * block_bytes)
    if kind in _PLAIN:
        return Tensor(shape=shape, dtype=_PLAIN[kind]), math.prod(stored)
    return Tensor(shape=stored, dtype="uint8", quantization=kind, logical_shape=shape), math.prod(stored)
