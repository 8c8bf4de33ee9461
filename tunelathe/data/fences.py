"""Finds the JSON that a model has put in a Markdown code fence."""

import re

_FENCED_JSON = re.compile(r"(?P<fence>`+|~{3,})[ \t]*(?:json[c5]?)?\s*(?P<json>[\[{].*[\]}])\s*(?P=fence)", re.S | re.I)
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.M)


def unfenced(text: str) -> str:
    """The JSON of a text that is nothing but fenced JSON. Any other text comes back as it is."""
    found = _FENCED_JSON.fullmatch(text.strip()) if len(_FENCE.findall(text)) <= 2 else None
    return found["json"] if found else text


def only_code_block(text: str) -> str:
    """The one fenced block of a text, without the words around it. With none or several, the text itself."""
    fences = list(_FENCE.finditer(text))
    return text[fences[0].start() : fences[1].end()] if len(fences) == 2 else text
