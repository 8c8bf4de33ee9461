"""Reads the rows of a data set that came as token ids."""

from typing import Any

from tunelathe.data.columns import MASK_COLUMNS
from tunelathe.data.example import RowError
from tunelathe.data.tokens import Sequence
from tunelathe.data.values import structure
from tunelathe.recipe.train import Objective

_UNTRAINED = -100


def read_sequences(cells: dict[str, Any], objective: Objective | None) -> list[Sequence]:
    """A row's one sequence, or its chosen and its rejected one."""
    is_pair = "chosen_input_ids" in cells
    if objective and is_pair != (objective in ("dpo", "rm")):
        raise RowError(f"these tokens are for {'dpo' if is_pair else 'sft'}, not {objective}")
    return [_sequence(cells, side) for side in (("chosen_", "rejected_") if is_pair else ("",))]


def _sequence(cells: dict[str, Any], side: str) -> Sequence:
    def numbers(name: str, side: str = side) -> list[int] | None:
        if cells.get(side + name) is None:
            return None
        values = structure(cells[side + name], f"'{side}{name}'")
        try:
            if isinstance(values, list):
                return [value if isinstance(value, int) else int(str(value)) for value in values]
        except ValueError:
            pass
        raise RowError(f"'{side}{name}' is not a list of whole numbers")

    ids = numbers("input_ids") or []
    masks = {name: numbers(name) for name in MASK_COLUMNS}
    trained = [True] * len(ids)
    for name, mask in masks.items():
        if mask is None:
            continue
        if len(mask) != len(ids):
            raise RowError(f"'{side}{name}' has {len(mask)} values for {len(ids)} tokens")
        if name == "labels":
            if any(label not in (_UNTRAINED, token) for label, token in zip(mask, ids, strict=True)):
                raise RowError(f"'{side}labels' differ from the tokens; they must not be shifted")
            mask = [label != _UNTRAINED for label in mask]
        trained = [old and bool(new) for old, new in zip(trained, mask, strict=True)]
    kept = [index for index, real in enumerate(masks["attention_mask"] or [1] * len(ids)) if real]
    ids, trained = [ids[index] for index in kept], [trained[index] for index in kept]
    prompt = numbers("input_ids", "prompt_") or []
    if ids[: len(prompt)] == prompt:
        ids, trained = ids[len(prompt) :], trained[len(prompt) :]
    ids, trained = prompt + ids, [False, *([False] * len(prompt) + trained)[1:]]
    if not any(trained):
        raise RowError("no token is trained")
    if not 0 <= min(ids) <= max(ids) < 2**31:
        raise RowError("a token id is out of range")
    return Sequence(ids, trained, side != "rejected_")
