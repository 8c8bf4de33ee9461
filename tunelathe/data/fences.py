"""Finds the JSON that a model has put in a Markdown code fence."""

import json
import re

_FENCED_JSON = re.compile(r"(?P<fence>`+|~{3,})[ \t]*(?:json[c5]?)?\s*(?P<json>[\[{].*[\]}])\s*(?P=fence)", re.S | re.I)
_FENCE = re.compile(r"`{3,}|~{3,}")


def unfenced(text: str, most_around: int = 0) -> str:
    """The JSON in a text's one fence, with at most so many characters around it. Any other text comes back as it is."""
    fences = list(_FENCE.finditer(text))
    block = text[fences[0].start() : fences[-1].end()] if fences else text.strip()
    found = _FENCED_JSON.fullmatch(block) if len(text.strip()) - len(block) <= most_around else None
    return found["json"] if found and _is_json(found["json"]) and not _is_json(text) else text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
