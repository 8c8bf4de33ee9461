"""Judges by a source's first rows which of its columns hold tags, and words the question where that is in doubt."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from tunelathe.data.column_names import column_key
from tunelathe.data.example import RowError
from tunelathe.data.first_rows import FirstRows, mostly
from tunelathe.data.masks import speaks_of_row
from tunelathe.data.own_split import is_split_name
from tunelathe.data.tag_cells import flag_in, listed_tags
from tunelathe.data.tags import tags_in
from tunelathe.data.trained_answers import finder_of
from tunelathe.recipe.data import Column

_LIST_NAME = re.compile(r"(gold_|true_)?((tag|label|intent|topic)s?|categor(y|ies)|class(es)?)(_?(name|text)s?)?")
_LIST_OF_STRINGS = re.compile(r"""\s*\[\s*['"\]]""")
_ANY_LIST = re.compile(r"""\s*\[\s*['"\]\d]""")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_MOST_ODD_SHARE = 0.05
_FEWEST_SURE_FLAGS = 3


class TagColumns:
    """What the cells of each column say for and against its holding tags."""

    def __init__(self, top: FirstRows) -> None:
        self._top = top

    @staticmethod
    def has_tags(cell: Any) -> bool:
        """Whether one cell could list tags."""
        return _tags_of(cell) is not None

    def are_named_tags(self, column: str) -> bool:
        """Whether a column is called `tags`, or has lists under a name such as `labels`."""
        if column_key(column) == "tags":
            return bool(self._tags(column))
        # JSON text that is no tags, such as a list of names, must keep its order.
        return self._are_named_lists(column) and (self._recur(column) or not self.are_json(column))

    def are_given_tags(self, column: str) -> bool:
        """Whether a response's column has real lists, or text that is a list but would not be scored as one."""
        if self._are_named_lists(column) and not self.are_json(column):
            return True
        return mostly([isinstance(cell, list) for cell in self._top.values(column)]) and bool(self._tags(column))

    def may_be_tags(self, column: str) -> bool:
        """Whether a column has lists of recurring labels, or labels that are evidently made of other labels."""
        return self._recur(column) and (self._are_lists(column) or self._are_combinations(column))

    def are_json(self, column: str) -> bool:
        """Whether a column's cells are the text of JSON lists of strings, which need no setting to be tags."""
        return mostly([isinstance(cell, str) and tags_in(cell) is not None for cell in self._top.values(column)])

    def flags(self, columns: Iterable[str]) -> list[str]:
        """The columns of 0 and 1, if several tell rows apart. One that marks or masks rows is no tag."""
        names = [name for name in columns if column_key(name) and not (is_split_name(name) or speaks_of_row(name))]
        said = {name: [flag_in(row.get(name)) for row in self._top.rows] for name in names if self._top.values(name)}
        most_odd = round(_MOST_ODD_SHARE * len(self._top.rows))
        flags = [name for name, cells in said.items() if cells.count(None) <= most_odd]
        return flags if sum({True, False} <= set(said[name]) for name in flags) > 1 else []

    def are_alike(self, flags: Sequence[str]) -> bool:
        """Whether columns are many and spelt in one way, so that none is likely to be a note on its row."""
        yeses = {str(cell).strip().lower() for name in flags for cell in self._top.values(name) if flag_in(cell)}
        return len(flags) >= _FEWEST_SURE_FLAGS and len(yeses) == 1

    def question(self, column: str, *, prompt: Column | None) -> str:
        """It quotes no cell, since a notice may leave the store."""
        given = {} if prompt is None else {"prompt": prompt}
        return (
            f"In {self._top.name}, the cells of '{column}' seem to list several labels. Are they tags? If so, give the "
            f"source {setting(**given, tags=column)}, and each is scored by itself. With "
            f"{setting(**given, response=column)}, each whole cell is one answer."
        )

    def proposal(self, prompt: Column, flags: list[str], others: Sequence[str]) -> str:
        """`others` are columns that may be the text's one class instead."""
        readings = " or ".join(setting(prompt=prompt, response=name) for name in [*others[:4], *flags[:2]])
        return (
            f"{self._top.name} has a text, and {len(flags)} columns of 0 and 1 that may be its tags. To learn them, "
            f"give the source {setting(prompt=prompt, tags=flags)}. To learn one column, name it, as in {readings}."
        )

    def _tags(self, column: str) -> list[list[str]]:
        """The tags of each filled cell. It is empty if over a few cells have none that can be read."""
        cells = [_tags_of(cell) for cell in self._top.values(column)]
        is_readable = cells.count(None) <= _MOST_ODD_SHARE * len(cells)
        return [tags for tags in cells if tags is not None] if is_readable else []

    def _are_lists(self, column: str) -> bool:
        """Text such as `(A)`, `[POSITIVE]` or `[3, 4]` may be one answer. Numbers count under a plural name."""
        opening = _ANY_LIST if column_key(column).endswith("s") else _LIST_OF_STRINGS
        are_lists = [isinstance(cell, list) or opening.match(str(cell)) for cell in self._top.values(column)]
        return mostly(are_lists) and bool(self._tags(column))

    def _are_named_lists(self, column: str) -> bool:
        return bool(_LIST_NAME.fullmatch(column_key(column))) and self._are_lists(column)

    def _recur(self, column: str) -> bool:
        return finder_of(map(json.dumps, self._tags(column))).are_tags

    def _are_combinations(self, column: str) -> bool:
        """Whether most parts also stand alone, or both lead and follow. Those of `Smith, John` do neither."""
        cells = {tuple(tags) for tags in self._tags(column) if not _THOUSANDS.fullmatch(",".join(tags))}
        alone = {tags[0] for tags in cells if len(tags) == 1}
        several = [tags for tags in cells if len(tags) > 1]
        leading = {tags[0] for tags in several}
        following = {tag for tags in several for tag in tags[1:]}
        free = alone | (leading & following)
        return len(several) > 1 and mostly([tag in free for tag in leading | following])


def setting(**roles: Column | list[str]) -> str:
    """`columns` as it is to be pasted, with any name quoted that YAML would misread."""
    plain = json.loads(json.dumps(roles))
    written = yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**9)
    return f"`columns: {written.strip()}`"


def _tags_of(cell: Any) -> list[str] | None:
    """None if a cell lists no tags. A list that repeats an item is a sequence, such as a class for each word."""
    try:
        tags = listed_tags(cell, "")
    except RowError:
        return None
    return tags if len(set(tags)) == len(tags) else None
