"""What a row says about being trained on is honoured, or stops the run. It is never passed over in silence."""

import functools
import re
from collections.abc import Iterable
from typing import Any, Literal

from tunelathe.data.column_names import column_key, matches, nested_cells
from tunelathe.data.columns import ColumnMap, parse_label
from tunelathe.data.example import PassedOverError
from tunelathe.errors import InputError
from tunelathe.recipe.data import Columns

_Meaning = Literal["trains", "skips", "last turn", "turns", "vague"]
"""What a key says when it is true. The last two are not understood: they speak of some turns, or just of training."""

_SPEAKS_OF_TRAINING = re.compile(r"mask|weight|(?<![bfg])loss|(?<!cons)(?<!res)train", re.I)
_IN_ANY_ROW: dict[_Meaning, str] = {
    "skips": r"(skip|no|not_for|do_not|dont|ignore|exclude_from)_?(train|training|loss)",
    "last turn": r"mask_history|(?=.*only)(?=.*(train|loss))((only|train|loss|on)_)*last_turn(_(only|loss))*",
    "trains": (
        r"(.*_)?(loss|train|training|sample|example|row|turn|message|assistant|response|completion|action)s?_?"
        r"(mask|weight)s?|(.*_)?loss_?scale|(is_?)?trainable|(use_|used_|include_)?(for|in)_train(ing)?"
        r"|(should|do|can|ok_to)_?train(_on)?"
    ),
    "turns": r"(train|loss)_on_.*|(?=(.*_)?(train|trainable|loss|mask)(_|$))(.*_)?(turn|message|role)s?(_.*)?",
}
# In a table, these may be a parcel's weight or a course. Beside a conversation, or in its metadata, they are not.
_OF_A_CONVERSATION: dict[_Meaning, str] = {
    "skips": "mask|masked",
    "trains": "weights?|train|training",
    "vague": r"(?!is_train(ing)?$|train_test$|.*split)(.*_)?(train(ing|ed)?|loss|masks?|weights?)(_.*)?",
}


def speaks_of_training(key: object) -> bool:
    return _SPEAKS_OF_TRAINING.search(str(key)) is not None


def speaks_of_row(name: str) -> bool:
    """Whether a column's name says, in any table, how its row is trained."""
    return _meaning(name, False) is not None


def is_mask(name: str, mapping: ColumnMap) -> bool:
    return _meaning(name, "messages" in mapping.columns) not in (None, "vague")


def check_masks(row: dict[str, Any], mapping: ColumnMap, given: Columns, origin: str) -> bool:
    """Pass over a row that is not to be trained. Returns whether it says that only its last reply is."""
    is_last_only = False
    for name, meaning, value in _masks(row, mapping, given):
        if meaning is None or value in (None, "", []):
            continue
        is_list = isinstance(value, list)
        flags = set(map(parse_label, value if is_list else [value]))
        if meaning == "vague" and flags == {None} and not is_list:  # such as a date, or a loss that was measured
            continue
        if meaning in ("turns", "vague") or flags not in ({True}, {False}):
            raise InputError(
                f"{origin} has '{name}', which speaks of training but is not understood. Give a turn that is not to "
                "be trained `weight: 0`. To ignore the column, give the source `columns: {weight: false}`, or name "
                "one that says with 0 or 1 whether a whole row is trained."
            )
        if meaning == "last turn":
            is_last_only |= flags == {True}
        elif flags == {meaning == "skips"}:
            raise PassedOverError(f"its '{name}' says not to train on it")
    return is_last_only


def _masks(row: dict[str, Any], mapping: ColumnMap, given: Columns) -> Iterable[tuple[str, _Meaning | None, Any]]:
    """The name, the meaning and the value of each cell that may say how its row is trained."""
    named = given.weight
    if named is not None and named != "":
        return [] if named is False else [(name, "trains", row[name]) for name in matches(row, named)]
    if mapping.shape != "tokens" and "input_ids" in row:  # its masks are those of tokens that are not read
        return []
    is_conversation = "messages" in mapping.columns
    return (
        (path, _meaning(key, is_conversation or path.lower().startswith("meta")), value)
        for path, key, value in nested_cells(row, mapping.unused)
        if path not in row or path in mapping.unused  # `columns` may read a nested one
    )


@functools.lru_cache(maxsize=1024)
def _meaning(name: str, is_of_conversation: bool) -> _Meaning | None:
    key = column_key(re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name).rpartition(".")[2]))
    patterns = [*_IN_ANY_ROW.items(), *(_OF_A_CONVERSATION.items() if is_of_conversation else ())]
    return next((meaning for meaning, pattern in patterns if re.fullmatch(pattern, key)), None)
