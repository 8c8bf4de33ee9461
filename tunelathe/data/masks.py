"""What a row says about being trained on is honoured, or stops the run. It is never passed over in silence."""

import re
from typing import Any

from tunelathe.data.column_names import column_key, matches
from tunelathe.data.columns import ColumnMap, parse_label
from tunelathe.data.example import PassedOverError
from tunelathe.errors import InputError
from tunelathe.recipe.data import Columns

_SPEAKS_OF_TRAINING = re.compile(r"mask|weight|(?<![bfg])loss|(?<!cons)(?<!res)train", re.I)
_TRAINS = re.compile(
    r"(.*_)?(loss|train|training|sample|example|row|turn|message|assistant|response|completion|action)s?_?(mask|weight)s?"
    r"|(.*_)?loss_?scale|(is_?)?trainable|(use_|used_|include_)?(for|in)_train(ing)?"
)
_SKIPS = re.compile(r"(skip|no|do_not|dont|exclude_from)_(train|training|loss)")
# In a table, these may be a parcel's weight or a course. Beside a conversation they are not.
_TRAINS_CONVERSATION = ("weight", "weights", "train", "training")
_SKIPS_CONVERSATION = ("mask", "masked")

Masks = dict[str, bool]
"""Columns that say whether their row is trained, each with the value that means that it is."""


def speaks_of_training(key: object) -> bool:
    return _SPEAKS_OF_TRAINING.search(str(key)) is not None


def mask_columns(row: dict[str, Any], mapping: ColumnMap, given: Columns) -> Masks:
    if given.says("weight"):
        return {} if given.weight is False or given.weight is None else dict.fromkeys(matches(row, given.weight), True)
    if mapping.shape != "tokens" and "input_ids" in row:  # its masks are those of tokens that are not read
        return {}
    is_conversation = "messages" in mapping.columns
    masks = {}
    for name in mapping.unused:
        key = column_key(name)
        if _SKIPS.fullmatch(key) or (is_conversation and key in _SKIPS_CONVERSATION):
            masks[name] = False
        elif _TRAINS.fullmatch(key) or (is_conversation and key in _TRAINS_CONVERSATION):
            masks[name] = True
    return masks


def check_masks(row: dict[str, Any], masks: Masks, origin: str) -> None:
    """Pass over a row that is not to be trained. Only a whole row can be masked from outside its turns."""
    for name, trains in masks.items():
        value = row[name]
        if value in (None, "", []):
            continue
        flags = set(map(parse_label, value if isinstance(value, list) else [value]))
        if flags == {not trains}:
            raise PassedOverError(f"its '{name}' says not to train on it")
        if flags != {trains}:
            raise InputError(
                f"{origin} has '{name}', which speaks of training but is not one 0 or 1. Give a turn that is not to "
                "be trained `weight: 0`. To ignore the column, give the source `columns: {weight: false}`."
            )
