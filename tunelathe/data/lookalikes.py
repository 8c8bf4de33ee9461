"""Tells pre-training text from the files that look like it because they have a `text` column."""

import re
from typing import Any

from tunelathe.data.columns import column_key, map_columns
from tunelathe.data.example import RowError
from tunelathe.data.turns import is_role
from tunelathe.errors import InputError
from tunelathe.recipe.data import Columns, Source
from tunelathe.recipe.train import Objective

ROWS_LOOKED_AT = 2000
_LONGEST_CLASS = 60
_CLASS_NAME = re.compile("label|categor|intent|class|sentiment|topic|target")


def text_column(row: Any, source: Source) -> str | None:
    """The column that a row would be pre-training text by, unless the source itself says that it is."""
    if not isinstance(row, dict) or source.shape or source.columns != Columns():
        return None
    try:
        return map_columns(row, source, None).columns.get("text")
    except RowError:
        return None


def reconsidered(
    source: Source, text: str, rows: list[dict[str, Any]], name: str, objective: Objective | None, notices: list[str]
) -> Source:
    """How to read a source whose first rows have that column. Only a look at the data, with no objective, guesses."""
    keys = {column_key(key): key for key in rows[0]}
    role = next((keys[key] for key in ("role", "from", "speaker") if key in keys), None)
    if role and all(is_role(row.get(role)) for row in rows):
        kind = "a tree" if "parent_id" in keys else "conversations"
        fault = f"The rows of {name} are single messages of {kind}, not texts of their own."
        if objective != "pt":
            raise InputError(f"{fault} Join each conversation into one row of `messages`, or set `shape: text`.")
        notices.append(f"{fault} Each is trained on alone.")
    elif answer := _class_column(rows, text):
        offer = f"`columns: {{prompt: {text}, response: {answer}}}`"
        if objective is None:
            notices.append(
                f"{name} is shown with '{text}' as the prompt and '{answer}' as the response. To train it so, give the "
                f"source {offer}. To pre-train on the text instead, set train.objective: pt."
            )
            return source.model_copy(update={"columns": Columns(prompt=text, response=answer)})
        if objective == "sft":
            raise InputError(
                f"{name} has a text and a short, repeating '{answer}'. To learn that from the text, give the source "
                f"{offer}. To pre-train on the text instead, set train.objective: pt."
            )
    return source


def _class_column(rows: list[dict[str, Any]], text: str) -> str | None:
    """Find a column of short values that repeat. One with a class's usual name need not, since files come sorted."""
    found = []
    for name in rows[0]:
        values = [row.get(name) for row in rows if row.get(name) not in (None, "")]
        is_short = all(isinstance(each, str | int | float) and len(str(each)) <= _LONGEST_CLASS for each in values)
        if name != text and values and is_short:
            is_named, distinct = bool(_CLASS_NAME.search(column_key(name))), len(set(values))
            if is_named or 1 < distinct <= 2 * len(values) / 3:
                found.append((not is_named, name))
    return min(found, key=lambda each: each[0])[1] if found else None
