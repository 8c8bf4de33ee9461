"""The rows that the split step stores: a file of JSON lines for each source, and one with the sources' accounts."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tunelathe.data.example import Example, Job, Rejection
from tunelathe.data.predictions import stream_rows
from tunelathe.data.tokens import Sequence
from tunelathe.recipe.data import SplitName, source_name
from tunelathe.recipe.train import Objective

SOURCES = "sources.jsonl"


@dataclass
class StoredSource:
    """The account of one source."""

    split: SplitName
    number: int
    """Its place in `data.train` or `data.eval`, from 0."""
    files: list[str]
    samples: int | None
    """How many rows to draw, which a dataset_info.json may have said in place of the recipe."""
    weight: float | None
    has_teacher: bool
    objective: Objective | None
    """The one that was asked for, or else the one that the first usable row fits."""
    rows: int = 0
    shapes: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    system: str | None = None
    """Of an eval source: the system prompt that all training rows share, for its rows that have none."""
    notices: list[str] = field(default_factory=list)
    has_own_split: bool = False
    """Whether its files say which rows are held out."""
    seen_rows: list[int] = field(default_factory=list)
    """Its held-out rows whose prompt a training row has, which are not scored. Rows are numbered from 0."""
    traffic: dict[str, Any] | None = None
    """Of a log that has a fallback's answers: its Traffic."""

    @property
    def rows_file(self) -> str:
        return f"{source_name(self.split, self.number)}.jsonl"


class StoredRows:
    """Reads the folder that the split step wrote, a row at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sources = [StoredSource(**values) for values in stream_rows(folder / SOURCES)]
        """Those of `data.eval` come first."""

    def read(self, source: StoredSource) -> Iterator[Example | Rejection]:
        """All of a source's rows in the order of its files, with the account of each that was left out."""
        return map(_from_json, stream_rows(self._folder / source.rows_file))

    def examples(self, job: Job) -> Iterator[Example]:
        """Every usable row that has a job, once. `samples` and a tokenizer may leave some of them out of a training."""
        for source in self.sources:
            for row in self.read(source):
                if isinstance(row, Example) and row.job == job and not row.is_unanswered:
                    yield row


def stored_json(row: Example | Rejection) -> dict[str, Any]:
    """A row as it is stored, without the fields that are at their defaults."""
    if isinstance(row, Rejection):
        return asdict(row)
    flags = {name: True for name in ("is_taught", "is_unanswered", "is_logged", "only_teaches") if getattr(row, name)}
    columns = {"columns": row.columns} if row.columns else {}
    return row.as_json(row.tokens) | {"job": row.job, "prompt_hash": row.prompt_hash} | flags | columns


def _from_json(values: dict[str, Any]) -> Example | Rejection:
    if "reason" in values:
        return Rejection(**values)
    if "sequences" in values:
        values["tokens"] = list(map(Sequence.from_json, values.pop("sequences")))
    return Example(**values)
