"""The limits on a `pattern` in a caller's JSON schema.

llama.cpp writes each count out, and then follows every way in which the text so far could match. So a pattern of a few
characters, such as `(.*){1,100}`, could hold it up for all its clients.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

LONGEST_PATTERN = 500
DEEPEST_PATTERN = 8
MOST_CHARACTERS = 1_000
MOST_REPEATS = 12
MOST_LEEWAY = 128
DEEPEST_REPEAT = 2
MOST_ALTERNATIVES = 32

_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{\d+,?\d*\}|\(\?:|.", re.DOTALL)
_NOT_IN_STRINGS = r'\x00-\x1F\\"'
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}


@dataclass(frozen=True)
class _Size:
    """A part of a pattern, with its counts written out."""

    characters: int = 0
    repeats: int = 0
    """Parts of varying length, as `?`, `*`, `+`, `{2,5}` and an empty alternative make."""
    leeway: int = 0
    """The sum of how far their lengths may vary. One without an end counts as 1."""
    depth: int = 0
    """Repeats inside one another, other than `?`."""

    def plus(self, other: "_Size", times: int = 1) -> "_Size":
        return _Size(
            self.characters + other.characters * times,
            self.repeats + other.repeats * times,
            self.leeway + other.leeway * times,
            max(self.depth, other.depth),
        )


def excess_of(pattern: str) -> str | None:
    """Words for the limit that a pattern is over, if it is over any."""
    if len(pattern) > LONGEST_PATTERN:
        return f"over {LONGEST_PATTERN} characters"
    pieces = _PIECE.findall(pattern)
    if pieces.count("|") >= MOST_ALTERNATIVES:
        return f"over {MOST_ALTERNATIVES} alternatives"
    if any(map(_is_ambiguous, _repeated_groups(pieces))):
        return "a repeated group that can match a text in many ways"
    groups = [_Size()]
    last = _Size()
    widest = 0
    for before, piece in itertools.pairwise(["(", *pieces]):
        if piece in "|)" and (before == "|" or before.startswith("(")):
            groups[-1] = groups[-1].plus(_Size(characters=1, repeats=1))
        if piece.startswith("("):
            groups.append(_Size())
        elif piece == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] = groups[-1].plus(last)
        elif counts := _counts(piece):
            times, leeway = counts
            nested = last.leeway * (times - 1)  # each length of each copy is another way to match
            added = _Size(0, int(leeway > 0) + nested, leeway, last.depth + (piece != "?")).plus(last, times - 1)
            groups[-1] = groups[-1].plus(added)
            last = last.plus(added)
            widest = max(widest, leeway)
        elif piece not in "^$|":
            last = _Size(characters=1)
            groups[-1] = groups[-1].plus(last)
        if len(groups) - 1 > DEEPEST_PATTERN:
            return f"groups more than {DEEPEST_PATTERN} deep"
    whole = groups[0]
    if whole.characters > MOST_CHARACTERS:
        return f"over {MOST_CHARACTERS:,} characters, once its counts are written out"
    if whole.depth > DEEPEST_REPEAT:
        return f"repeats more than {DEEPEST_REPEAT} deep"
    if whole.repeats > MOST_REPEATS or whole.leeway - widest > MOST_LEEWAY:
        return "too many parts of varying length"
    return None


def with_plain_classes(pattern: str) -> str:
    """A pattern without the short names of classes, which llama.cpp does not read.

    No class matches a quote unless it names one, since llama.cpp would let that end the string.
    """

    def plain(piece: str) -> str:
        if piece == ".":
            return f"[^{_NOT_IN_STRINGS}]"
        if piece.startswith("[^") and not piece.startswith("[^-"):
            piece = f"[^{_NOT_IN_STRINGS}{piece[2:]}"
        if piece.startswith("["):
            return re.sub(r"\\.", lambda found: _CLASSES.get(found[0], found[0]), piece)
        return f"[{_CLASSES[piece]}]" if piece in _CLASSES else piece

    return "".join(map(plain, _PIECE.findall(pattern)))


def _repeated_groups(pieces: list[str]) -> Iterator[list[str]]:
    starts = []
    for at, (piece, following) in enumerate(itertools.pairwise([*pieces, ""])):
        if piece.startswith("("):
            starts.append(at + 1)
        elif piece == ")" and starts:
            start = starts.pop()
            if following != "?" and _counts(following):
                yield pieces[start:at]


def _is_ambiguous(group: list[str]) -> bool:
    """Whether a group has a class and a choice, and no fixed character that tells its copies apart.

    Each character of a token would then multiply the work on that token.
    """
    has_class = any(map(_is_class, group))
    has_choice = any(piece == "|" or (_counts(piece) or (1, 0))[1] for piece in group)
    depth = 0
    outermost = []
    for piece, following in itertools.pairwise([*group, ""]):
        depth += piece.startswith("(") - (piece == ")")
        if not (depth or piece == ")" or _counts(piece) or _counts(following)):
            outermost.append(piece)
    has_separator = "|" not in outermost and not all(map(_is_class, outermost))
    return has_class and has_choice and not has_separator


def _is_class(piece: str) -> bool:
    return piece == "." or piece.startswith("[") or piece.lower() in _CLASSES


def _counts(piece: str) -> tuple[int, int] | None:
    """For a repeat, how often it writes out what it repeats, and how far that may vary."""
    if piece in ("?", "*", "+"):
        return 1, 1
    if not (piece.startswith("{") and piece.endswith("}")):
        return None
    numbers = list(map(int, re.findall(r"\d+", piece)))
    return max(1, *numbers), 1 if piece.endswith(",}") else max(numbers) - min(numbers)
