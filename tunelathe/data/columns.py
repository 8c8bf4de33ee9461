"""Decides from a row's column names what shape it has and which column holds what. A tie is never guessed."""

import re
from dataclasses import dataclass
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.recipe.data import Shape, Source
from tunelathe.recipe.train import Objective

MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
MASK_COLUMNS = ("labels", "completion_mask", "assistant_masks", "loss_mask", "attention_mask")

_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user"),
    "input": ("input", "context"),
    "response": ("output", "response", "completion", "answer", "solution", "assistant"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "text": ("text",),
    "options": ("chat_template_kwargs",),
}
_SELDOM = {
    "messages": (("contents",), ("messages", "prompt", "response", "text")),
    "response": (("answers",), ("messages", "response", "chosen")),
    "system": (("systeminstruction", "system_instruction"), ("system",)),
    "tools": (("toolconfig", "tool_config"), ("tools",)),
    "chosen": (("chosen_response",), ("chosen",)),
    "rejected": (("rejected_response", "rejected_messages"), ("rejected",)),
}
"""Names that mean something else in many files, each with the roles that must be unfilled for it to count."""
_TOKEN_COLUMNS = {
    **{side + name: side + name for side in ("", "chosen_", "rejected_") for name in ("input_ids", *MASK_COLUMNS)},
    **{
        side + name: f"{side}input_ids" for side in ("prompt_", "chosen_", "rejected_") for name in ("input_ids", "ids")
    },
}
KNOWN_COLUMNS = frozenset(name for names in _USUAL.values() for name in names) | {"input_ids"}

_CONTEXT = ("messages", "prompt", "input", "system", "history", "tools", "options")
_READS: dict[Shape, tuple[str, ...]] = {
    "messages": ("messages", "system", "tools", "options"),
    "prompt_response": (*_CONTEXT[1:], "response"),
    "preference": (*_CONTEXT, "chosen", "rejected"),
    "labelled": (*_CONTEXT, "response", "label"),
    "text": ("text",),
    "tokens": (),
}
OBJECTIVES: dict[Shape, tuple[Objective, ...]] = {
    "preference": ("dpo", "rm"),
    "labelled": ("kto",),
    "messages": ("sft",),
    "prompt_response": ("sft",),
    "text": ("pt",),
    "tokens": ("sft", "pt", "dpo", "rm"),
}
"""In the order in which shapes are tried."""

_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "undesirable"), False),
}


class ShapeError(RowError):
    """A row lacks the columns that an example takes."""


@dataclass(frozen=True)
class ColumnMap:
    shape: Shape
    columns: dict[str, str]
    """The row's own name for each thing that is read."""
    unused: tuple[str, ...]
    media: tuple[str, ...]
    passed_label: str | None
    """A label column that was passed over only because this row's value is neither true nor false."""
    fields: dict[str, str]
    """Where several columns make the answer, the row's own name for each of its keys."""


def column_key(name: Any) -> str:
    """A column's name as it is compared: without case, spacing or stray quotes."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff\u200b\"' \t\r\n\xa0").casefold())


def parse_label(value: Any) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def map_columns(row: dict[str, Any], source: Source, objective: Objective | None) -> ColumnMap:
    """Find which of a row's columns play which part. Without an objective, the most specific shape that fits wins."""
    listed = source.columns.response if isinstance(source.columns.response, list) else []
    fields = {key: _column(row, key) for key in listed}
    found = _candidates(row, source, fields)
    named = {role for role, name in source.columns if name}
    tokens = {_TOKEN_COLUMNS[column_key(name)]: name for name in row if column_key(name) in _TOKEN_COLUMNS}
    is_asked, is_answered = "prompt" in found, "response" in found
    fits: dict[Shape, bool] = {
        "preference": "rejected" in found and ("chosen" in found or _is_chosen_implied(found)),
        "labelled": "label" in found and ("messages" in found or (is_asked and is_answered)),
        "messages": "messages" in found,
        "prompt_response": is_asked and is_answered,
        "text": "text" in found,
        "tokens": "input_ids" in tokens or {"chosen_input_ids", "rejected_input_ids"} <= set(tokens),
    }
    shapes = [shape for shape in OBJECTIVES if fits[shape] and source.shape in (None, shape)]
    shapes = [shape for shape in shapes if named <= set(_READS[shape])] or shapes
    passed_label = None
    if "labelled" in shapes and objective != "kto" and "label" not in named and not source.shape:
        if named & {"response", "messages"} or parse_label(row[found["label"][0]]) is None:
            shapes.remove("labelled")  # a column of some other kind of label
            passed_label = None if named & {"response", "messages"} or "preference" in shapes else found["label"][0]
        elif "preference" not in shapes:
            shapes = ["labelled"]  # sft would learn the undesirable answers
    if not shapes:
        wanted = f"the shape '{source.shape}'" if source.shape else "any known shape"
        raise ShapeError(f"the columns {_listed(row)} do not make {wanted}; say which holds what with `columns`")
    shape = next((shape for shape in shapes if objective in (None, *OBJECTIVES[shape])), None)
    if shape is None:
        remedy = "set `shape` to ignore the labels" if shapes == ["labelled"] else "set `columns`"
        likely = OBJECTIVES[shapes[0]][0]
        raise RowError(f"this looks like {likely} data, not {objective}; set train.objective: {likely}, or {remedy}")
    columns = tokens if shape == "tokens" else _settle(found, shape, named)
    used = {*columns.values(), *fields.values()}
    unused = tuple(str(name) for name in row if name not in used and str(name).strip())
    media = tuple(name for name in unused if column_key(name) in MEDIA_COLUMNS)
    return ColumnMap(shape, columns, unused, media, passed_label, fields if "response" in columns else {})


def map_question(row: dict[str, Any], source: Source) -> ColumnMap:
    """Find the columns of a row that need have no answer. Without a prompt's, its `text` or its only column is one."""
    columns = source.columns.model_copy(update=dict.fromkeys(("response", "chosen", "rejected", "label")))
    found = _candidates(row, source.model_copy(update={"columns": columns}), {})
    if not found.keys() & {"messages", "prompt"}:
        if not (names := found.get("text") or (list(row) if len(row) == 1 else None)):
            raise ShapeError(f"none of the columns {_listed(row)} is a prompt; say which is with `columns`")
        found["prompt"] = names
    found.pop("response", None)
    shape: Shape = "messages" if "messages" in found and not columns.prompt else "prompt_response"
    media = tuple(name for name in row if column_key(name) in MEDIA_COLUMNS)
    return ColumnMap(shape, _settle(found, shape, set()), (), media, None, {})


def _matches(row: dict[str, Any], wanted: str) -> list[str]:
    return [wanted] if wanted in row else [name for name in row if column_key(name) == column_key(wanted)]


def _column(row: dict[str, Any], wanted: str) -> str:
    if not (names := _matches(row, wanted)):
        raise ShapeError(f"no column '{wanted}' among {_listed(row)}")
    if len(names) > 1:
        raise RowError(f"any of {_listed(names)} could be the column '{wanted}'; give its exact name")
    return names[0]


def _candidates(row: dict[str, Any], source: Source, fields: dict[str, str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"response": [next(iter(fields.values()))]} if fields else {}
    for role, wanted in source.columns:
        if wanted and role not in found:
            if names := _matches(row, wanted):
                found[role] = names
            elif role not in ("input", "system", "history", "tools"):  # rows of JSON may leave these out
                raise ShapeError(f"no column '{wanted}' among {_listed(row)}")
    taken = {name for names in (*found.values(), fields.values()) for name in names}
    for role, usual in _USUAL.items():
        names = [name for name in row if column_key(name) in usual and name not in taken]
        # Someone who names the prompt's column has said what the prompt is.
        if names and not getattr(source.columns, role, None) and not (role == "input" and source.columns.prompt):
            found[role] = names
    for role, (seldom, rivals) in _SELDOM.items():
        if not any(map(found.get, rivals)):
            found[role] = [name for name in row if column_key(name) in seldom and name not in taken]
    found = {role: names for role, names in found.items() if names}
    if "prompt" not in found and (inputs := [name for name in found.get("input", []) if column_key(name) == "input"]):
        found["prompt"] = inputs
        found["input"] = [name for name in found["input"] if name not in inputs]
    if "text" not in found and list(found) == ["prompt"] and source.columns.prompt:
        found["text"] = found["prompt"]  # LLaMA-Factory names pre-training text so
    return {role: names for role, names in found.items() if names}


def _is_chosen_implied(found: dict[str, list[str]]) -> bool:
    """Whether a row's own answer is the chosen one, as in ms-swift, which adds only the rejected answer."""
    is_answered = "messages" in found or ("prompt" in found and "response" in found)
    return is_answered and column_key(found["rejected"][0]) in _SELDOM["rejected"][0]


def _settle(found: dict[str, list[str]], shape: Shape, named: set[str]) -> dict[str, str]:
    if shape == "preference" and "chosen" not in found:
        answer = "messages" if "messages" in found else "response"
        found = {role: names for role, names in found.items() if role != answer} | {"chosen": found[answer]}
    roles = [role for role in _READS[shape] if role in found]
    if "messages" in roles and "prompt" in roles:
        # Preference sets often keep a `messages` that already holds the chosen answer.
        is_prompt = "prompt" in named or (shape == "preference" and "messages" not in named)
        roles.remove("messages" if is_prompt else "prompt")
    if shape == "messages" and len(found.get("response", ())) == 1:
        roles.append("response")  # read where the messages hold no answer
    if "messages" in roles:
        roles = [role for role in roles if role not in ("input", "history")]
    for role in roles:
        if len(found[role]) > 1:
            raise RowError(f"any of {_listed(found[role])} could be the {role}; choose with `columns: {{{role}: ...}}`")
    return {role: found[role][0] for role in roles}


def _listed(names: Any) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "(none)"
