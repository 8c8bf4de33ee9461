"""The files that tokenizing hands to training and scoring. They name no source file, so a rename changes no digest.

pyarrow is imported where it is used, since it would take two fifths of an environment that only runs an export.
"""

import dataclasses
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tunelathe.data.predictions import parse_rows, write_rows

if TYPE_CHECKING:
    import pyarrow as pa

SEQUENCES = "sequences.arrow"
CASES = "cases.jsonl"

_ROWS_PER_BATCH = 1024
_TRAINED_SPAN = re.compile(b"\1+")


@dataclass(frozen=True, slots=True)
class Sequence:
    input_ids: list[int]
    trained: list[bool]
    """Whether the model learns to predict the token at each place. Never the first."""
    desirable: bool = True
    """False for an answer that the model should move away from."""

    @property
    def trained_spans(self) -> list[tuple[int, int]]:
        """The start and the end of each run of trained tokens."""
        return [run.span() for run in _TRAINED_SPAN.finditer(bytes(self.trained))]

    def as_json(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids, "trained": list(bytes(self.trained)), "desirable": self.desirable}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(values["input_ids"], list(map(bool, values["trained"])), values["desirable"])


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
    """Writes examples, each a list of sequences, and counts their tokens."""

    def __init__(self, file: "pa.ipc.RecordBatchFileWriter") -> None:
        self._file = file
        self._waiting: list[tuple[int, bytes, bytes, bool]] = []
        self._examples = 0
        self.tokens = 0
        self.trained_tokens = 0

    def add(self, example: Iterable[Sequence]) -> None:
        for sequence in example:
            trained = bytes(sequence.trained)
            ids = array("i", sequence.input_ids).tobytes()
            self._waiting.append((self._examples, ids, trained, sequence.desirable))
            self.tokens += len(trained)
            self.trained_tokens += trained.count(1)
        self._examples += 1
        if len(self._waiting) >= _ROWS_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        import pyarrow as pa

        if not self._waiting:
            return
        numbers, ids, trained, desirable = zip(*self._waiting, strict=True)
        offsets = _column(np.cumsum([0, *map(len, trained)], dtype=np.int32))
        columns = [
            _column(np.array(numbers, np.int64)),
            pa.ListArray.from_arrays(offsets, _column(np.frombuffer(b"".join(ids), np.int32))),
            pa.ListArray.from_arrays(offsets, _column(np.frombuffer(b"".join(trained), np.bool_))),
            _column(np.array(desirable)),
        ]
        self._file.write_batch(pa.RecordBatch.from_arrays(columns, schema=_schema()))
        self._waiting = []


def _schema() -> "pa.Schema":
    import pyarrow as pa

    lists = {"input_ids": pa.list_(pa.int32()), "trained": pa.list_(pa.bool_())}
    return pa.schema({"example": pa.int64(), **lists, "desirable": pa.bool_()})


def _column(values: np.ndarray) -> "pa.Array":
    """Make an Arrow array from bytes. pa.array would import pandas, which takes longer than tokenizing a small file."""
    import pyarrow as pa

    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


@contextmanager
def write_sequences(folder: Path) -> Iterator[SequenceWriter]:
    import pyarrow as pa

    with pa.ipc.new_file(str(folder / SEQUENCES), _schema()) as file:
        writer = SequenceWriter(file)
        yield writer
        writer.flush()


class TokenizedExamples:
    """Examples by number, each a list of sequences. The file is mapped, not read, so its size does not matter."""

    def __init__(self, folder: Path) -> None:
        import pyarrow as pa

        self._table = pa.ipc.open_file(pa.memory_map(str(folder / SEQUENCES))).read_all()
        numbers = self._table["example"].to_numpy()
        self._starts = np.searchsorted(numbers, np.arange(numbers[-1] + 2 if len(numbers) else 1))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> list[Sequence]:
        start, end = self._starts[number : number + 2]
        return _sequences(self._table.slice(start, end - start))

    def sequences(self) -> Iterator[Sequence]:
        """Those of all examples, in order."""
        for batch in self._table.to_batches():
            yield from _sequences(batch)


def _sequences(rows: "pa.Table | pa.RecordBatch") -> list[Sequence]:
    return [Sequence(row["input_ids"], row["trained"], row["desirable"]) for row in rows.to_pylist()]


def write_cases(folder: Path, cases: Iterable[Case]) -> None:
    write_rows(folder, CASES, map(_case_json, cases))


def _case_json(case: Case) -> dict[str, Any]:
    values = {name: getattr(case, name) for name in Case.__slots__}
    if not case.chat_template_kwargs:  # so that other rows keep their digest, and nothing is trained again
        del values["chat_template_kwargs"]
    return values


def read_cases(folder: Path) -> list[Case]:
    return parse_cases((folder / CASES).read_bytes())


def parse_cases(content: bytes) -> list[Case]:
    return [Case(**values) for values in parse_rows(content)]
