"""Honours a file's own split: columns that say which rows are for training, and which are held out."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunelathe.data.column_names import column_key, is_path, matches, nested_cells, with_paths
from tunelathe.data.columns import KNOWN_COLUMNS, parse_label
from tunelathe.data.example import Example, Rejection
from tunelathe.data.rows import looking_at
from tunelathe.errors import InputError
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
    **dict.fromkeys(("holdout", "heldout"), "test"),
    **dict.fromkeys(("validate", "development"), "validation"),
}
_NAME = re.compile(r".*(split|fold)s?(_?(name|type))?|partition|(.*[_/])?ml_?use|train_test")
_VAGUE_NAME = re.compile(r"(data_?|sub)?set(_?(name|type))?")  # which may as well say where a row came from
_FLAG = re.compile(rf"(?:.*\.)?(?:is_?|(?:in|for)_(?!train)|(?=hold|held))({'|'.join(_PARTS)}|h[eo]ld_out)(_set)?")
_ROWS_TRIED = 2000
_LONGEST_MARK = 60


@dataclass(frozen=True)
class OwnSplit:
    column: Column
    others: list[str]
    """More columns that mark rows, as `is_test` does beside `is_val`. A row is held out if any says so."""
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
            parts = [_part(row.columns, column) or TRAIN for column in (self.column, *self.others)]
            part = max(parts, key=lambda part: (not _is_of(part, TRAIN), part))
            if self.chosen:
                is_taken = _is_of(part, self.chosen)
            else:
                row.job = "training" if _is_of(part, TRAIN) else "held_out"
                is_taken = takes_training if row.job == "training" else takes_held_out
            reason = f"it is of the split '{part}'"
            yield row if is_taken else Rejection(row.source, row.line, reason, is_passed_over=True)


def is_split_name(name: str) -> bool:
    return any(pattern.fullmatch(column_key(name)) for pattern in (_NAME, _VAGUE_NAME, _FLAG))


def find_own_split(paths: dict[str, Path], source: Source) -> OwnSplit | None:
    """A source's own split. A column that is not named counts only if it has rows of both kinds.

    So a file that is one whole split, and says so in each row, is read like any other.
    """
    named = source.columns.given.get("split")
    chosen = _split_named(source.split or "")
    if named is False:
        return None
    if named is not None and not _FLAG.fullmatch(column_key(named)):
        return OwnSplit(named, [], chosen)
    with looking_at(paths, source) as rows:
        objects = (row for _, _, row in itertools.islice(rows, source.max_samples) if isinstance(row, dict))
        found = _splitting_columns(objects, source, chosen or TRAIN)
    for name in found:
        if column_key(name).endswith("valid"):
            raise InputError(
                f"In {next(iter(paths))}, '{name}' could mark the validation rows, or the rows that are sound. Give "
                f"the source `columns: {{split: {name}}}` to hold those rows out, `columns: {{weight: {name}}}` to "
                "train only on them, or `columns: {split: false}`."
            )
    if named is not None:
        return OwnSplit(named, found, chosen)
    return OwnSplit(found[0], found[1:], chosen) if found else None


def _splitting_columns(rows: Iterator[dict[str, Any]], source: Source, wanted: str) -> list[str]:
    """The columns by which some rows are of the wanted part, and some are not. A row with no mark is for training."""
    taken = KNOWN_COLUMNS | set(map(column_key, source.columns.names))
    seen: dict[str, set[bool]] = {}
    for number, row in enumerate(rows):
        if number < _ROWS_TRIED:
            for path, key, _ in nested_cells(row, [name for name in row if column_key(name) not in taken]):
                if path not in seen and is_split_name(key) and column_key(path) not in taken:
                    seen[path] = {wanted == TRAIN} if number else set()
        elif all(len(kinds) == 2 for kinds in seen.values()):
            break
        for name, kinds in seen.items():
            part = _part(row, name)
            if part or not _VAGUE_NAME.fullmatch(column_key(name).rpartition(".")[2]):
                kinds.add(_is_of(part or TRAIN, wanted))
    return [name for name, kinds in seen.items() if len(kinds) == 2]


def _is_of(part: str, wanted: str) -> bool:
    """Whether two names can mean one split, as `test` and `test_sft` can."""
    return part.startswith(wanted) or wanted.startswith(part)


def _part(row: dict[str, Any], column: Column) -> str | None:
    """The split that a row says it is of. None for a value that names no split."""
    if column in row:
        value = row[str(column)]
    else:
        row = with_paths(row, [str(column)]) if is_path(column) else row
        value = next((row[name] for name in matches(row, column)), None)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return TRAIN if value in (None, "") else _marked(column_key(column), str(value)[:_LONGEST_MARK])


@functools.lru_cache(maxsize=1024)
def _marked(key: str, value: str) -> str | None:
    flag = _FLAG.fullmatch(key)
    is_set = parse_label(value)
    if not flag or is_set is None:
        return _split_named(value)
    part = _split_named(flag[1])
    opposite = "test" if part == TRAIN else TRAIN
    return part if is_set else opposite


def _split_named(value: str) -> str | None:
    """The split that a value names, as in TEST or `test_set`, followed by its other words, as in `test_sft`."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"_out\b", "out", column_key(value)))
    parts = {_PARTS[word] for word in words if word in _PARTS}
    rest = [word for word in words if word not in (*_PARTS, "set", "data", "split")]
    return "_".join([*parts, *rest]) if len(parts) == 1 else None
