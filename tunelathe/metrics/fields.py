"""Compares a JSON reply with its answer leaf by leaf, for the metric `json_fields` and each field's own figures."""

import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tunelathe.data.call_syntax import refuse_constant
from tunelathe.data.fences import unfenced

Path = tuple[str | int, ...]
Leaves = set[tuple[Path, Any]]

_MOST_FIELDS = 200


def strict_json(text: str) -> Any:
    """Parse JSON that has no code fence and no NaN. Raises ValueError."""
    try:
        return json.loads(text, parse_constant=refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def leaves_of(text: str) -> Leaves:
    """Each leaf's path and value, or none unless the text is a JSON object or array, bare or in a code fence.

    An empty object or array is a leaf.
    """
    try:
        root = strict_json(unfenced(text))
    except ValueError:
        return set()
    found: Leaves = set()
    waiting: list[tuple[Path, Any]] = [((), root)] if isinstance(root, dict | list) else []
    while waiting:
        path, value = waiting.pop()
        if not _has_parts(value):
            found.add((path, _leaf(value)))
        elif isinstance(value, dict):
            waiting += [((*path, nfc(key)), item) for key, item in value.items()]
        else:
            waiting += [((*path, place), item) for place, item in enumerate(filter(_has_parts, value))]
            # Plain values have no places, so that their order does not count. Each repeat is a leaf of its own.
            plain = Counter(_leaf(item) for item in value if not _has_parts(item))
            found |= {((*path, repeat), leaf) for leaf, count in plain.items() for repeat in range(count)}
    return found


def reply_leaves(reply: str) -> Leaves:
    """The leaves of a reply, which may have words around its one fenced block."""
    return leaves_of(unfenced(reply, most_around=len(reply)))


def _has_parts(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _leaf(value: Any) -> Any:
    if isinstance(value, bool | dict | list):  # in Python, True equals 1
        return (json.dumps(value),)
    return nfc(value) if isinstance(value, str) else value


def f1(right: int, answered: int, replied: int) -> float:
    return 2 * right / (answered + replied)


def wrong_fields(reply: Leaves, answer: Leaves) -> list[str]:
    return sorted(field_counts(reply ^ answer))


def field_counts(leaves: Leaves) -> Counter[str]:
    return Counter(_field(path) for path, _ in leaves)


def field_values(leaves: Leaves) -> dict[str, str]:
    """Each field's values as JSON writes them. Those of a list's items are joined."""
    found = []
    for path, leaf in leaves:
        places = [part for part in path if isinstance(part, int)]
        written = leaf[0] if isinstance(leaf, tuple) else json.dumps(leaf, ensure_ascii=False)
        found.append((_field(path), places, written))
    by_field = itertools.groupby(sorted(found), key=lambda each: each[0])
    return {field: ", ".join(written for *_, written in values) for field, values in by_field}


def field_figures(pairs: Iterable[tuple[Leaves, Leaves]]) -> dict[str, dict[str, Any]]:
    """The figures of the commonest fields of the answers, from each row's reply and answer."""
    right, answered, replied, rows = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
    for reply, answer in pairs:
        for counter, leaves in ((right, reply & answer), (answered, answer), (replied, reply)):
            counter.update(field_counts(leaves))
        rows.update(field_counts(answer).keys())
    commonest = sorted(rows, key=lambda field: (-rows[field], field))[:_MOST_FIELDS]
    return {name: class_figures(rows[name], right[name], answered[name], replied[name]) for name in sorted(commonest)}


def class_figures(rows: int, right: int, answered: int, replied: int) -> dict[str, Any]:
    """The figures of one label or field."""
    precision = right / replied if replied else None
    return {"rows": rows, "precision": precision, "recall": right / answered, "f1": f1(right, answered, replied)}


def _field(path: Path) -> str:
    """A path as people write it. The items of a list share one."""
    return "".join("[]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".") or "(empty)"


def nfc(text: str) -> str:
    """Compose accents. Many tokenizers do, so their models cannot write the other spelling."""
    return unicodedata.normalize("NFC", str(text))
