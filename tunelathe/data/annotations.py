"""Reads the exports of labelling tools, Prodigy and Label Studio. Only what an annotator accepted teaches."""

from typing import Any, NamedTuple

from tunelathe.data.column_names import column_key, listed
from tunelathe.data.columns import has_usual_column
from tunelathe.data.example import PassedOverError, RowError
from tunelathe.recipe.data import Columns

_PRODIGY_KEYS = {"_input_hash", "_task_hash", "_view_id", "_session_id", "_annotator_id"}
_VERDICTS = {"accept": None, "reject": "its annotator rejected it", "ignore": "its annotator ignored it"}
_VALUE_KEYS = {"choices": "choices", "textarea": "text", "rating": "rating", "number": "number", "datetime": "datetime"}
_NOT_PLAIN = RowError("its annotation is not one choice or one text; name a part of it by its path in `columns`")


class Annotated(NamedTuple):
    row: dict[str, Any]
    """With what was annotated, and what was said of it, as plain columns."""
    roles: dict[str, str]
    """The columns that the export itself says are the prompt and the response."""


def may_be_annotated(row: dict[str, Any]) -> bool:
    """Whether a row has the columns of such an export. Only its cells tell for sure."""
    return "data" in row or _verdict_column(row) is not None


def read_annotated(row: dict[str, Any], given: Columns, *, with_answer: bool) -> Annotated:
    """Unpack a row of an export. Any other comes back as it is."""
    data = row.get("data")
    annotations = row.get("annotations", row.get("completions"))
    is_task = isinstance(annotations, list) and all(isinstance(each, dict) and "result" in each for each in annotations)
    if isinstance(data, dict) and is_task and with_answer:
        return _label_studio(row, data, annotations or [], given)
    if isinstance(data, dict) and not with_answer and not has_usual_column(row, "messages", "prompt", "input", "text"):
        if is_task or "text" in data:
            return Annotated(row | data, _labelled_text(data, None))
        return Annotated(row | data if has_usual_column(data, "messages", "prompt") else row, {})
    verdict = _verdict_column(row)
    if not (verdict and with_answer and is_verdict(row[verdict])) or "answer" in map(column_key, given.names):
        return Annotated(row, {})
    # With none of these signs, accept and reject may as well be the answers.
    is_export = has_usual_column(row, "text") or not _PRODIGY_KEYS.isdisjoint(row) or given.says("response", "tags")
    return _prodigy(row, verdict, given) if is_export else Annotated(row, {})


def is_verdict(value: Any) -> bool:
    return str(value).strip().lower() in _VERDICTS


def _verdict_column(row: dict[str, Any]) -> str | None:
    names = {column_key(name): name for name in row}
    return None if names.keys().isdisjoint({"label", "accept", "spans", *_PRODIGY_KEYS}) else names.get("answer")


def _prodigy(row: dict[str, Any], verdict: str, given: Columns) -> Annotated:
    reason = _VERDICTS[str(row[verdict]).strip().lower()]
    if reason:
        raise PassedOverError(reason)
    row = {name: value for name, value in row.items() if name != verdict}
    names = {column_key(name): name for name in row}
    if has_usual_column(row, "response", "messages", "chosen"):
        return Annotated(row, {})
    prompt = {"prompt": names["text"]} if "text" in names else {}
    if isinstance(row.get("accept"), list):
        return Annotated(row | {"accept": _chosen(row["accept"], "accept", given)}, prompt | {"response": "accept"})
    return Annotated(row, prompt | {"response": names["label"]} if "label" in names else {})


def _label_studio(row: dict[str, Any], data: dict[str, Any], annotations: list[Any], given: Columns) -> Annotated:
    kept = [each for each in annotations if each["result"] and not (each.get("was_cancelled") or each.get("skipped"))]
    if not kept:
        raise PassedOverError("it has no annotation, or that was skipped")
    kept = [each for each in kept if each.get("ground_truth")] or kept
    answers = [_answers(each["result"], given) for each in kept]
    if any(each != answers[0] for each in answers):
        answers[0] = dict.fromkeys(answers[0], RowError("its annotators disagree; mark one as the ground truth"))
    if len(answers[0]) > 1 and not given.says("response", "tags"):
        raise RowError(f"any of {listed(answers[0])} could be the response; choose with `columns: {{response: ...}}`")
    roles = _labelled_text(data, kept[0]["result"][0].get("to_name"))
    # An answer that has the name of a field of the data must not hide the prompt.
    named = {f"{name}_answer" if name in data else name: value for name, value in answers[0].items()}
    return Annotated(row | data | named | {"annotations": kept}, roles | {"response": next(iter(named))})


def _labelled_text(data: dict[str, Any], target: Any) -> dict[str, str]:
    """The prompt's role, if one field of a task's data can be what was labelled."""
    texts = [name for name, value in data.items() if type(value) is str]
    fitting = [name for name in texts if name == target] or [name for name in texts if name == "text"] or texts
    return {"prompt": fitting[0]} if len(fitting) == 1 else {}


def _answers(results: Any, given: Columns) -> dict[str, Any]:
    """What an annotator gave each control of the form. A fault spoils the row only if that control is read."""
    if not (isinstance(results, list) and all(isinstance(each, dict) for each in results)):
        raise RowError("an annotation's `result` is not a list of objects")
    answers: dict[str, Any] = {}
    for result in results:
        name = str(result.get("from_name") or "result")
        value = result.get("value")
        key = _VALUE_KEYS.get(str(result.get("type")))
        if isinstance(value, dict) and key in value and "start" not in value and name not in answers:
            answers[name] = _chosen(value[key], name, given)
        else:
            answers[name] = _NOT_PLAIN
    return answers


def _chosen(value: Any, name: str, given: Columns) -> Any:
    """The one thing that an annotator chose, or all of them if they are tags."""
    if not isinstance(value, list):
        return value
    if given.says("tags"):
        return sorted(value, key=str)  # so that annotators agree in any order
    if len(value) == 1:
        return value[0]
    return RowError(f"{_NOT_PLAIN}, or read several choices with `columns: {{tags: {name}}}`")
