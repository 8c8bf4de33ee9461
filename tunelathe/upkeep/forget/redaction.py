"""Takes texts out of the records that must stay, such as a run's history and the registry's log."""

from typing import Any, TypeVar

from tunelathe.data.erasing.texts import Texts
from tunelathe.store.store import Record

R = TypeVar("R", bound=Record)

_PROSE = frozenset(
    {"error", "outline", "notices", "why", "reasons", "text", "overrides", "system", "rubric", "answers"}
    | {"chat_template_kwargs", "confusions", "lost", "unsure", "teachers_system", "teachers_answers"}
)
"""The fields that can quote a row or a prompt. All others are names, paths or figures, on which the record depends."""
_BY_LABEL = frozenset({"labels", "fields", "thresholds", "lost"})
"""The mappings whose keys are labels or the names of JSON fields."""


def redacted_record(texts: Texts, record: R) -> R:
    """The record, with a mark in place of each string that quotes a text. It is the same object if none does."""
    if not texts.are_in(record.model_dump_json()):
        return record
    values = record.model_dump(mode="json")
    changed = _in_fields(texts, values)
    return record if changed == values else type(record).model_validate(changed)


def redacted_value(texts: Texts, value: Any) -> Any:
    """A JSON value, with a mark in place of each string that holds a text. Its keys stay."""
    if isinstance(value, dict):
        return {key: redacted_value(texts, item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted_value(texts, item) for item in value]
    return texts.redacted(value) if isinstance(value, str) else value


def _in_fields(texts: Texts, value: Any) -> Any:
    if isinstance(value, list):
        return [_in_fields(texts, item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {}
    for key, item in value.items():
        if key in _BY_LABEL and isinstance(item, dict):
            item = {texts.redacted(label): figures for label, figures in item.items()}
        is_prose = key in _PROSE or (key == "tools" and isinstance(item, list))
        changed[key] = redacted_value(texts, item) if is_prose else _in_fields(texts, item)
    return changed
