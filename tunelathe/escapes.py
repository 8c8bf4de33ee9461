"""Makes users' text safe to show: whatever a terminal, an editor or a browser would obey is spelt out instead."""

import re

# Control characters, the marks that turn text around or break lines, and bytes of a file's name that are not text.
_OBEYED = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT, _IN_LINE = re.compile(f"[{_OBEYED}]"), re.compile(f"[\n{_OBEYED}]")


def visible(text: object) -> str:
    """Text with its control characters written out. It may still have several lines."""
    return _IN_TEXT.sub(_spelt, str(text))


def one_line(text: object) -> str:
    """Text on one line, for an entry of a list, which must not be able to pass for two."""
    return _IN_LINE.sub(_spelt, str(text))


def _spelt(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
