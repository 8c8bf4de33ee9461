"""The first rows of a source, by which the questions that its columns' names leave open are judged."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from tunelathe.data.cells import CellFinder
from tunelathe.data.column_names import column_key, is_path, with_paths
from tunelathe.data.columns import ColumnMap
from tunelathe.data.example import RowError
from tunelathe.recipe.data import Source

_ROWS_LOOKED_AT = 2000
_ROWS_TRIED = 20
_CHARACTERS_KEPT = 1000


class FirstRows:
    """The top of a source, which is read further only for a question that its first row leaves open."""

    def __init__(self, rows: Iterator[tuple[str, int, Any]], source: Source, *, with_answers: bool) -> None:
        self.source = source
        self.name = ""
        self.mapping: ColumnMap | None = None
        """Of the first row that has one."""
        self.first: dict[str, Any] = {}
        self._rest = itertools.islice(rows, min(_ROWS_LOOKED_AT, source.max_samples or _ROWS_LOOKED_AT))
        finder = CellFinder(source.columns, source.shape, with_answers=with_answers, for_training=False)
        self._unmapped: list[dict[str, Any]] = []
        for name, line, row in itertools.islice(self._rest, _ROWS_TRIED):
            if type(row) is not dict:
                continue
            self.name = name
            try:
                self.mapping = finder.find(row, None, name, line)[0]
            except RowError:
                self._unmapped.append(row)
                continue
            self.first = row
            break

    def reading(self, **roles: Any) -> Source:
        """The source with these columns."""
        return self.source.model_copy(update={"columns": self.source.columns.model_copy(update=roles)})

    @property
    def names(self) -> dict[str, str]:
        """The columns, by their keys."""
        return {column_key(name): name for name in self.first}

    @property
    def unused(self) -> tuple[str, ...]:
        return self.mapping.unused if self.mapping else ()

    def values(self, column: str) -> list[Any]:
        """A column's cells that are not empty."""
        return [row[column] for row in self.rows if row.get(column) not in (None, "")]

    def texts(self, column: str) -> list[str]:
        return [value for value in self.values(column) if isinstance(value, str)]

    def guessed(self, role: str) -> str | None:
        """The column that has a role only by its usual name."""
        return self.mapping.columns.get(role) if self.mapping and role not in self.mapping.named else None

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """From the first that has a mapping, if any has. They are shortened, so as not to fill memory."""
        rows = itertools.chain([self.first] if self.mapping else self._unmapped, (row for _, _, row in self._rest))
        paths = [str(name) for name in self.source.columns.names if is_path(name)]
        return [_shortened_row(with_paths(row, paths)) for row in rows if type(row) is dict]


def _shortened_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _shortened(value) for name, value in row.items()}


def _shortened(value: Any) -> Any:
    """Texts are cut. Objects are emptied, and so are lists that cannot be tags."""
    if isinstance(value, list) and len(value) < _CHARACTERS_KEPT and all(isinstance(each, str | int) for each in value):
        return value if sum(len(str(each)) for each in value) <= _CHARACTERS_KEPT else ()
    if isinstance(value, dict | list):
        return ()
    return value[:_CHARACTERS_KEPT] if isinstance(value, str) else value


def mostly(findings: list[Any]) -> bool:
    return 2 * sum(map(bool, findings)) > len(findings)
