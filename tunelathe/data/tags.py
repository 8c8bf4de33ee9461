"""Tags: an answer that is a set of labels, written as their JSON list."""

import json
from collections.abc import Iterable


def tags_answer(tags: Iterable[str]) -> str:
    """The one spelling that a set of tags is trained and replied in."""
    return json.dumps(sorted(set(tags)), ensure_ascii=False)


def tags_in(answer: str) -> list[str] | None:
    """The strings of an answer that is a JSON list of them, which may be empty. None for any other answer."""
    if not answer.lstrip().startswith("["):
        return None
    try:
        items = json.loads(answer)
    except (ValueError, RecursionError):
        return None
    return items if all(isinstance(item, str) for item in items) else None
