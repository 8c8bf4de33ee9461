"""The files that tokenizing hands to training and scoring. They name no source file, so a rename changes no digest."""

import dataclasses
import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

SEQUENCES = "sequences.arrow"
CASES = "cases.jsonl"

_SCHEMA = pa.schema(
    {"example": pa.int64(), "input_ids": pa.list_(pa.int32()), "trained": pa.list_(pa.bool_()), "desirable": pa.bool_()}
)
_ROWS_PER_BATCH = 1024


@dataclass(frozen=True, slots=True)
class Sequence:
    input_ids: list[int]
    trained: list[bool]
    """Whether the model learns to predict the token at each place. Never the first."""
    desirable: bool = True
    """False for an answer that the model should move away from."""


class Packed(NamedTuple):
    """A Sequence as bytes, which is how tokenizing stays fast: four to an id, and one to a flag."""

    ids: bytes
    trained: bytes
    desirable: bool = True

    @classmethod
    def of(cls, sequence: Sequence) -> "Packed":
        return cls(array("i", sequence.input_ids).tobytes(), bytes(sequence.trained), sequence.desirable)


@dataclass(frozen=True, slots=True)
class Case:
    """A held-out prompt, and the answer that a reply is scored against."""

    source: int
    """Its place in `data.eval`, or in `data.train` when it was held out of that."""
    prompt_text: str
    prompt_ids: list[int]
    answer_ids: list[int]
    reference: str
    """The answer's text, which is empty when it only calls tools."""
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The prompt's, OpenAI-style. Empty for a data set that came tokenized."""
    tools: list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The calls that the answer makes, each {"name": ..., "arguments": {...}}."""
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def question(self) -> str:
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), self.prompt_text)


class SequenceWriter:
    def __init__(self, file: pa.ipc.RecordBatchFileWriter) -> None:
        self._file = file
        self._rows: list[Packed] = []
        self._numbers: list[int] = []
        self.examples = 0
        self.tokens = 0
        self.trained_tokens = 0
        self.largest_id = 0

    def add(self, example: Iterable[Sequence | Packed]) -> None:
        for sequence in example:
            packed = sequence if isinstance(sequence, Packed) else Packed.of(sequence)
            self._rows.append(packed)
            self._numbers.append(self.examples)
            self.tokens += len(packed.trained)
            self.trained_tokens += packed.trained.count(1)
        self.examples += 1
        if len(self._rows) >= _ROWS_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        if not self._rows:
            return
        ids, trained, desirable = zip(*self._rows, strict=True)
        offsets = _column(np.cumsum([0, *map(len, trained)], dtype=np.int32))
        values = np.frombuffer(b"".join(ids), np.int32)
        self.largest_id = int(values.max(initial=self.largest_id))
        columns = [
            _column(np.array(self._numbers, np.int64)),
            pa.ListArray.from_arrays(offsets, _column(values)),
            pa.ListArray.from_arrays(offsets, _column(np.frombuffer(b"".join(trained), np.bool_))),
            _column(np.array(desirable)),
        ]
        self._file.write_batch(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA))
        self._rows, self._numbers = [], []


def _column(values: np.ndarray) -> pa.Array:
    """Make an Arrow array from bytes. pa.array would import pandas, which takes longer than tokenizing a small file."""
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


@contextmanager
def write_sequences(folder: Path) -> Iterator[SequenceWriter]:
    with pa.ipc.new_file(str(folder / SEQUENCES), _SCHEMA) as file:
        writer = SequenceWriter(file)
        yield writer
        writer.flush()


class TokenizedExamples:
    """Examples by number, each a list of sequences. The file is mapped, not read, so its size does not matter."""

    def __init__(self, folder: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / SEQUENCES))).read_all()
        numbers = self._table["example"].to_numpy()
        self._starts = np.searchsorted(numbers, np.arange(numbers[-1] + 2 if len(numbers) else 1))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> list[Sequence]:
        start, end = self._starts[number], self._starts[number + 1]
        rows = self._table.slice(start, end - start).to_pylist()
        return [Sequence(row["input_ids"], row["trained"], row["desirable"]) for row in rows]


def write_cases(folder: Path, cases: Iterable[Case]) -> None:
    with (folder / CASES).open("w", encoding="utf-8", newline="\n") as file:
        for case in cases:
            values = {name: getattr(case, name) for name in Case.__slots__}
            if not case.chat_template_kwargs:  # so that other rows keep their digest, and nothing is trained again
                del values["chat_template_kwargs"]
            file.write(json.dumps(values) + "\n")


def read_cases(folder: Path) -> list[Case]:
    return parse_cases((folder / CASES).read_bytes())


def parse_cases(content: bytes) -> list[Case]:
    return [Case(**json.loads(line)) for line in content.splitlines()]
