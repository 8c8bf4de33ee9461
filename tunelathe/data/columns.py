"""Decides from a row's column names what shape it has and which column holds what. A tie is never guessed."""

import itertools
from dataclasses import dataclass
from typing import Any

from tunelathe.data.column_names import MadeUpName, column_key, listed, matches, nested_paths
from tunelathe.data.example import RowError
from tunelathe.recipe.data import Column, Columns, Shape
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
    **{f"{side}_ids": f"{side}_input_ids" for side in ("prompt", "chosen", "rejected")},
    "prompt_input_ids": "prompt_input_ids",
}
KNOWN_COLUMNS = frozenset(name for names in _USUAL.values() for name in names) | {"input_ids"}

_ANSWERS = ("response", "tags", "chosen", "rejected", "label")
_MAY_BE_ABSENT = ("input", "system", "history", "tools", "weight", "split")  # rows of JSON may leave these out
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
    """Where several columns make the answer, the row's own name for each of its keys or tags."""
    named: frozenset[str]
    """The roles that were not found by a usual name."""


def parse_label(value: Any) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def has_usual_column(row: dict[str, Any], *roles: str) -> bool:
    return any(column_key(name) in _USUAL[role] for role in roles for name in row)


def map_columns(row: dict[str, Any], given: Columns, asked: Shape | None, objective: Objective | None) -> ColumnMap:
    """Find which of a row's columns play which part. Without an objective, the most specific shape that fits wins."""
    if given.says("tags"):
        given = given.model_copy(update={"response": given.tags, "tags": None})
    fields = _fields(row, given)
    found = _candidates(row, given, fields)
    if given.says("response") and "text" in found and found.keys().isdisjoint({"messages", "prompt"}):
        found["prompt"] = found["text"]
    named = _named_roles(given)
    tokens = {_TOKEN_COLUMNS[column_key(name)]: name for name in row if column_key(name) in _TOKEN_COLUMNS}
    shapes = [shape for shape in _fitting_shapes(found, tokens) if asked in (None, shape)]
    shapes = [shape for shape in shapes if named <= set(_READS[shape])] or shapes
    passed_label = None
    if "labelled" in shapes and objective != "kto" and "label" not in named and not asked:
        is_answer_named = bool(named & {"response", "messages"})
        if is_answer_named or parse_label(row[found["label"][0]]) is None:
            shapes.remove("labelled")  # a column of some other kind of label
            passed_label = None if is_answer_named or "preference" in shapes else found["label"][0]
        elif "preference" not in shapes:
            shapes = ["labelled"]  # sft would learn the undesirable answers
    if not shapes:
        wanted = f"the shape '{asked}'" if asked else "any known shape"
        raise ShapeError(f"the columns {listed(row)} do not make {wanted}; say which holds what with {_how(row)}")
    shape = next((shape for shape in shapes if objective in (None, *OBJECTIVES[shape])), None)
    if shape is None:
        remedy = "set `shape` to ignore the labels" if shapes == ["labelled"] else "set `columns`"
        likely = OBJECTIVES[shapes[0]][0]
        raise RowError(f"this looks like {likely} data, not {objective}; set train.objective: {likely}, or {remedy}")
    columns = tokens if shape == "tokens" else _settle(row, found, shape, named)
    unused = _unused(row, {*columns.values(), *fields.values(), *found.get("weight", ()), *found.get("split", ())})
    media = tuple(name for name in unused if column_key(name) in MEDIA_COLUMNS)
    return ColumnMap(shape, columns, unused, media, passed_label, fields if "response" in columns else {}, named)


def map_question(row: dict[str, Any], given: Columns) -> ColumnMap:
    """Find the columns of a row that need have no answer. Without a prompt's, its `text` or its only column is one."""
    row = _without_tags(row, given)
    given = given.model_copy(update=dict.fromkeys(_ANSWERS))
    found = _candidates(row, given, {})
    if not found.keys() & {"messages", "prompt"}:
        only = _unused(row, set()) or tuple(row)
        found["prompt"] = found.get("text") or list(only if len(only) == 1 else ())
        if not found["prompt"]:
            raise ShapeError(f"none of the columns {listed(row)} is a prompt; say which is with {_how(row)}")
    answers = [name for role in _ANSWERS for name in found.pop(role, ())]
    shape: Shape = "messages" if "messages" in found and not given.says("prompt") else "prompt_response"
    columns = _settle(row, found, shape, frozenset())
    media = tuple(name for name in row if column_key(name) in MEDIA_COLUMNS)
    return ColumnMap(shape, columns, _unused(row, {*columns.values(), *answers}), media, None, {}, _named_roles(given))


def _without_tags(row: dict[str, Any], given: Columns) -> dict[str, Any]:
    """A tag's own column may have a name that would give it a role, such as `system` or `video`."""
    if not isinstance(given.tags, list) or given.positions:
        return row
    tags = {name for wanted in given.tags for name in matches(row, wanted)}
    return {name: value for name, value in row.items() if name not in tags}


def _named_roles(given: Columns) -> frozenset[str]:
    return frozenset(role for role, name in given.given.items() if name is not False) - {"weight", "split"}


def _unused(row: dict[str, Any], used: set[str]) -> tuple[str, ...]:
    return tuple(name for name in row if name not in used and column_key(name))


def _how(row: dict[str, Any]) -> str:
    """The end of a message that asks for `columns`."""
    paths = list(itertools.islice(nested_paths(row), 6))
    if paths:
        return f"`columns`, which takes paths such as {listed(paths)}"
    return "`columns`, by name or by position from 0"


def _fitting_shapes(found: dict[str, list[str]], tokens: dict[str, str]) -> list[Shape]:
    is_answered = "prompt" in found and "response" in found
    fits: dict[Shape, bool] = {
        "preference": "rejected" in found and ("chosen" in found or _is_chosen_implied(found)),
        "labelled": "label" in found and ("messages" in found or is_answered),
        "messages": "messages" in found,
        "prompt_response": is_answered,
        "text": "text" in found,
        "tokens": "input_ids" in tokens or {"chosen_input_ids", "rejected_input_ids"} <= set(tokens),
    }
    return [shape for shape in OBJECTIVES if fits[shape]]


def _fields(row: dict[str, Any], given: Columns) -> dict[str, str]:
    """Where several columns make the answer, the row's name for each of its keys."""
    fields = {}
    for wanted in given.response if isinstance(given.response, list) else ():
        names = _required(row, wanted)
        if len(names) > 1:
            raise RowError(f"any of {listed(names)} could be the column '{wanted}'; give its exact name or position")
        fields[wanted if isinstance(wanted, str) else names[0]] = names[0]
    return fields


def _required(row: dict[str, Any], wanted: Column) -> list[str]:
    names = matches(row, wanted)
    if not names:
        raise ShapeError(f"no column {wanted!r} among {listed(itertools.chain(row, nested_paths(row)))}")
    return names


def _candidates(row: dict[str, Any], given: Columns, fields: dict[str, str]) -> dict[str, list[str]]:
    """The columns that could play each role."""
    found: dict[str, list[str]] = {"response": [next(iter(fields.values()))]} if fields else {}
    for role, wanted in given.given.items():
        if wanted is not False and role not in found:
            found[role] = matches(row, wanted) if role in _MAY_BE_ABSENT else _required(row, wanted)
    taken = {name for names in (*found.values(), fields.values()) for name in names}
    keys = {name: column_key(name) for name in row if name not in taken}
    for role, usual in _USUAL.items():
        # Someone who names the prompt's column has said what the prompt is.
        if not given.says(role) and not (role == "input" and given.says("prompt")):
            found[role] = [name for name, key in keys.items() if key in usual]
    for role, (seldom, rivals) in _SELDOM.items():
        if not any(map(found.get, rivals)) and given.given.get(role) is not False:
            found[role] = [name for name, key in keys.items() if key in seldom]
    inputs = [name for name in found.get("input", []) if column_key(name) == "input"]
    if inputs and not found["prompt"]:
        found["prompt"] = inputs
        found["input"] = [name for name in found["input"] if name not in inputs]
    found = {role: names for role, names in found.items() if names}
    if list(found) == ["prompt"] and given.says("prompt"):
        found["text"] = found["prompt"]  # LLaMA-Factory names pre-training text so
    return found


def _is_chosen_implied(found: dict[str, list[str]]) -> bool:
    """Whether a row's own answer is the chosen one, as in ms-swift, which adds only the rejected answer."""
    is_answered = "messages" in found or ("prompt" in found and "response" in found)
    return is_answered and column_key(found["rejected"][0]) in _SELDOM["rejected"][0]


def _settle(row: dict[str, Any], found: dict[str, list[str]], shape: Shape, named: frozenset[str]) -> dict[str, str]:
    """The one column of each role that the shape reads."""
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
            raise RowError(f"any of {listed(found[role])} could be the {role}; {_choices(row, role, found[role])}")
    return {role: found[role][0] for role in roles}


def _choices(row: dict[str, Any], role: str, names: list[str]) -> str:
    if any(isinstance(name, MadeUpName) for name in names):  # they have one name in the file
        position = list(row).index(names[0])
        return f"choose by position, as in `columns: {{{role}: {position}}}` with `header: true`"
    return f"choose with `columns: {{{role}: ...}}`"
