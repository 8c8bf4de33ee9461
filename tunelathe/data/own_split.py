"""Honours a file's own split: a column that says which rows are for training, and which are held out."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunelathe.data.column_names import column_key, is_path, matches, with_paths
from tunelathe.data.example import Example, Rejection
from tunelathe.data.rows import looking_at
from tunelathe.recipe.data import Column, Source

TRAIN = "train"
SPLIT_WORDS = (
    (TRAIN, "training"),
    ("validation", "valid", "val", "dev"),
    ("test", "testing"),
    ("eval", "evaluation"),
)
"""The spellings of each split, the usual one first."""

_PARTS = {word: words[0] for words in SPLIT_WORDS for word in words} | {
    **dict.fromkeys(("holdout", "hold_out", "heldout", "held_out"), "test"),
    **dict.fromkeys(("validate", "development"), "validation"),
}
_NAME = re.compile(r".*split(_?(name|type))?|(data_?|sub)?set(_?(name|type))?|partition|(.*[_/])?ml_?use|train_test")
_HOLDERS = ("metadata", "meta", "dataitemresourcelabels")
_ROWS_TRIED = 20


@dataclass(frozen=True)
class OwnSplit:
    column: Column
    chosen: str | None
    """The one part that the source's `split` asks for."""

    def apply(
        self, rows: Iterator[Example | Rejection], *, takes_training: bool, takes_held_out: bool
    ) -> Iterator[Example | Rejection]:
        """Mark each row as its file does, and pass over those of a part that is not taken."""
        for row in rows:
            if isinstance(row, Rejection):
                yield row
                continue
            part = _part(row.columns, self.column)
            if self.chosen:
                is_taken = (part or TRAIN) == self.chosen
            else:
                is_taken = part is None or (takes_training if part == TRAIN else takes_held_out)
                row.job = None if part is None else "training" if part == TRAIN else "held_out"
            reason = f"it is of the split '{part or TRAIN}'"
            yield row if is_taken else Rejection(row.source, row.line, reason, is_passed_over=True)


def is_split_name(name: str) -> bool:
    return _NAME.fullmatch(column_key(name)) is not None


def find_own_split(paths: dict[str, Path], source: Source) -> OwnSplit | None:
    """A source's own split. A column that is not named counts only if it has rows of both kinds.

    So a file that is one whole split, and says so in each row, is read like any other.
    """
    named = source.columns.split
    if named is False:
        return None
    chosen = _split_named(source.split)
    if named is not None and source.columns.says("split"):
        return OwnSplit(named, chosen)
    with looking_at(paths, source) as rows:
        objects = (row for _, _, row in itertools.islice(rows, source.max_samples) if isinstance(row, dict))
        return _unnamed_split(objects, source, chosen)


def _unnamed_split(objects: Iterator[dict[str, Any]], source: Source, chosen: str | None) -> OwnSplit | None:
    top = list(itertools.islice(objects, _ROWS_TRIED))
    taken = set(map(column_key, source.columns.names))
    seen: dict[str, set[str]] = {
        name: set() for row in top for name in _candidates(row) if column_key(name) not in taken
    }
    for row in itertools.chain(top, objects) if seen else ():
        for name, parts in seen.items():
            part = _part(row, name)
            if part and part not in parts:
                parts.add(part)
                if len(parts) > 1 and (chosen or TRAIN) in parts:
                    return OwnSplit(name, chosen)
    return None


def _candidates(row: dict[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        if isinstance(value, dict) and column_key(name) in _HOLDERS:
            yield from (f"{name}.{key}" for key in value if is_split_name(key))
        elif is_split_name(name):
            yield name


def _part(row: dict[str, Any], column: Column) -> str | None:
    """The split that a row says it is of."""
    if column in row:
        return _split_named(row[str(column)])
    row = with_paths(row, [str(column)]) if is_path(column) else row
    return next((_split_named(row[name]) for name in matches(row, column)), None)


def _split_named(value: Any) -> str | None:
    """The split that a value names, as in TEST, `test_set` or ["test"]."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, str):
        return None
    return _PARTS.get(value) or _PARTS.get(column_key(value).removesuffix("_set").removesuffix("_data"))
