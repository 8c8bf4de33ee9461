"""Takes from each row of a source the cell of each role, finding the columns once for all rows that have the same."""

from typing import Any

from tunelathe.data.annotations import may_be_annotated, read_annotated
from tunelathe.data.api_calls import check_row_ending, is_request, is_response
from tunelathe.data.column_names import is_path, listed, with_paths
from tunelathe.data.columns import ColumnMap, ShapeError, map_columns, map_question, parse_label
from tunelathe.data.example import RowError
from tunelathe.data.masks import check_masks, is_mask
from tunelathe.data.tag_cells import flagged_tags, listed_tags
from tunelathe.data.tags import tags_answer
from tunelathe.data.values import dump_json
from tunelathe.recipe.data import Columns, Shape
from tunelathe.recipe.train import Objective

_MOST_MAPPINGS = 1000


class CellFinder:
    """Without `with_answers`, only the cells of a question are found. Masks apply only if rows are `for_training`."""

    def __init__(self, columns: Columns, shape: Shape | None, *, with_answers: bool, for_training: bool = True) -> None:
        self.unused_columns: dict[str, None] = {}
        self._columns = columns
        self._shape = shape
        self._with_answers = with_answers
        self._for_training = for_training
        self._paths = [str(name) for name in columns.names if is_path(name)]
        self._found: dict[tuple[Any, ...], ColumnMap] = {}
        """By the names of a row's columns. If the row had to be unpacked, also by the roles that this gave."""
        self._shapeless: dict[tuple[str, ...], str] = {}

    def find(
        self, row: dict[str, Any], objective: Objective | None, name: str, line: int
    ) -> tuple[ColumnMap, dict[str, Any]]:
        """A row's mapping, and its cells by role. Raises RowError."""
        mapping = self._known(tuple(row), row)
        if mapping is None:
            row, mapping = self._unpack_and_map(row, objective)
        cells = {role: row[column] for role, column in mapping.columns.items()}
        if self._for_training:
            cells["is_last_only"] = check_masks(row, mapping, self._columns, f"{name}, line {line}")
            if self._with_answers and self._columns.weight is not False:
                check_row_ending(row, mapping.unused)
        for column in mapping.media:
            if row[column]:
                raise RowError(f"it has '{column}', and only text can be trained on")
        fields = {key: row[column] for key, column in mapping.fields.items()}
        for value in (*cells.values(), *fields.values()):
            if type(value) is RowError:
                raise RowError(str(value))
        if "response" in cells and self._columns.says("tags"):
            tags = flagged_tags(fields) if fields else listed_tags(cells["response"], mapping.columns["response"])
            cells["response"] = tags_answer(tags)
        elif fields:
            cells["response"] = dump_json(fields)
        return mapping, cells

    def forget(self) -> None:
        """Find the columns again, as another objective needs."""
        self._found.clear()

    def _known(self, key: tuple[Any, ...], row: dict[str, Any]) -> ColumnMap | None:
        found = self._found.get(key)
        passed_label = found and found.passed_label
        has_label_after_all = passed_label and parse_label(row[passed_label]) is not None
        return None if has_label_after_all else found

    def _unpack_and_map(self, row: dict[str, Any], objective: Objective | None) -> tuple[dict[str, Any], ColumnMap]:
        names = tuple(row)
        if names in self._shapeless:
            raise ShapeError(self._shapeless[names])
        if self._paths or may_be_annotated(row):
            row, roles = read_annotated(row, self._columns, with_answer=self._with_answers)
            row = with_paths(row, self._paths)
            key = (tuple(row), *roles.values())
            return row, self._known(key, row) or self._keep(key, self._map(row, self._with_roles(roles), objective))
        try:
            return row, self._keep(names, self._map(row, self._columns, objective))
        except ShapeError as error:
            is_flat = all(isinstance(value, str) and value[:1] not in ("", "{") for value in row.values())
            if is_flat and len(self._shapeless) < _MOST_MAPPINGS:  # so no later row with these columns holds a request
                self._shapeless[names] = str(error)
            raise

    def _keep(self, key: tuple[Any, ...], mapping: ColumnMap) -> ColumnMap:
        if len(self._found) < _MOST_MAPPINGS:
            read = {path.replace("[", ".").partition(".")[0] for path in self._paths}
            unused = (name for name in mapping.unused if not (name in read or is_mask(name, mapping)))
            self.unused_columns |= dict.fromkeys(unused)
            self._found[key] = mapping
        return mapping

    def _with_roles(self, roles: dict[str, str]) -> Columns:
        """The source's columns, and these for the roles that it leaves open."""
        if self._columns.says("messages", "text"):
            roles = {role: name for role, name in roles.items() if role != "prompt"}
        return self._columns.model_copy(update=roles | self._columns.given)

    def _map(self, row: dict[str, Any], columns: Columns, objective: Objective | None) -> ColumnMap:
        """Map by the columns' names. What those leave open, a cell that holds a request or a response fills."""
        try:
            mapping = self._by_names(row, columns, objective)
        except ShapeError:
            roles = _calls_in(row, list(row), columns, with_answer=self._with_answers)
            if not roles:
                raise
            mapping = self._by_names(row, self._with_roles(roles), objective)
        if self._with_answers and mapping.shape == "messages" and "response" not in mapping.columns:
            response = _calls_in(row, list(mapping.unused), columns, with_answer=True).get("response")
            if response:
                mapping = self._by_names(row, self._with_roles({"response": response}), objective)
        return mapping

    def _by_names(self, row: dict[str, Any], columns: Columns, objective: Objective | None) -> ColumnMap:
        return map_columns(row, columns, self._shape, objective) if self._with_answers else map_question(row, columns)


def _calls_in(row: dict[str, Any], names: list[str], given: Columns, *, with_answer: bool) -> dict[str, str]:
    """The one column that holds a request, as the prompt, and the one that holds a response."""
    found = {"prompt": [name for name in names if is_request(row[name])]}
    if with_answer:
        found["response"] = [name for name in names if row[name] and is_response(row[name])]
    found = {role: columns for role, columns in found.items() if columns and not given.says(role)}
    for role, columns in found.items():
        if len(columns) > 1:
            raise RowError(f"any of {listed(columns)} could be the {role}; choose with `columns: {{{role}: ...}}`")
    return {role: columns[0] for role, columns in found.items()}
