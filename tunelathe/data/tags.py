"""Tags: an answer that is a set of labels, written as their JSON list."""

import json
from collections.abc import Iterable, Sequence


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


def labels_in(answer: str) -> list[str]:
    """An answer's tags, or else the one label that it is."""
    tags = tags_in(answer)
    return [answer] if tags is None else tags


def respelt(answer: str) -> str:
    """A list of tags in its one spelling. Any other text stays as it is."""
    tags = tags_in(answer)
    return answer if tags is None else tags_answer(tags)


def are_lists(answers: Sequence[str]) -> bool:
    """Whether most answers are JSON lists. Of answers that are known to be labels or tags, that says which."""
    return 2 * sum(tags_in(answer) is not None for answer in answers) > len(answers)
