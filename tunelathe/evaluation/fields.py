"""Compares a JSON reply with its answer leaf by leaf, for the metric `json_fields` and each field's own figures."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

Path = tuple[str | int, ...]
Leaves = set[tuple[Path, Any]]

_MOST_FIELDS = 200


def strict_json(text: str) -> Any:
    """Parse JSON that has no code fence and no NaN. Raises ValueError."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def leaves_of(text: str) -> Leaves:
    """Each leaf's path and value, or none unless the text is a JSON object or array. An empty one is a leaf."""
    try:
        root = strict_json(text)
    except ValueError:
        return set()
    found: Leaves = set()
    waiting: list[tuple[Path, Any]] = [((), root)] if isinstance(root, dict | list) else []
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict) and value:
            waiting += [((*path, _nfc(key)), item) for key, item in value.items()]
        elif isinstance(value, list) and value:
            waiting += [((*path, index), item) for index, item in enumerate(value)]
        elif isinstance(value, bool | dict | list):  # in Python, True equals 1
            found.add((path, (json.dumps(value),)))
        else:
            found.add((path, _nfc(value) if isinstance(value, str) else value))
    return found


def f1(right: int, answered: int, replied: int) -> float:
    return 2 * right / (answered + replied)


def wrong_fields(reply: Leaves, answer: Leaves) -> list[str]:
    return sorted({_field(path) for path, _ in reply ^ answer})


def field_figures(pairs: Iterable[tuple[Leaves, Leaves]]) -> dict[str, dict[str, Any]]:
    """The figures of the commonest fields of the answers, from each row's reply and answer."""
    right, answered, replied, rows = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
    for reply, answer in pairs:
        for counter, leaves in ((right, reply & answer), (answered, answer), (replied, reply)):
            counter.update(_field(path) for path, _ in leaves)
        rows.update({_field(path) for path, _ in answer})
    return {
        field: {
            "rows": rows[field],
            "precision": right[field] / replied[field] if replied[field] else None,
            "recall": right[field] / answered[field],
            "f1": f1(right[field], answered[field], replied[field]),
        }
        for field in sorted(sorted(rows, key=lambda field: (-rows[field], field))[:_MOST_FIELDS])
    }


def _field(path: Path) -> str:
    """A path as people write it. The items of a list share one."""
    return "".join("[]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".") or "(empty)"


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
