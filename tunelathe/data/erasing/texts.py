"""Matches texts whatever their case, spacing, Unicode form or escaping, as they are or by their fingerprints."""

import html
import json
import re
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from tunelathe.errors import InputError
from tunelathe.files import sha256
from tunelathe.work.base import Fingerprint

_IGNORED = " \t\n\r\v\f\"'\\"
"""What formats add to a text or change in it."""
_IGNORED_BEYOND_ASCII = "\u00ad\u200b\u2018\u2019\u201c\u201d\u2028\ufeff"
_ESCAPED_SPACE = ("\\n", "\\t", "\\r", "\\x0a", "\\x09")
_ESCAPED_UNICODE = re.compile(r"(?:\\++u[0-9a-fA-F]{4})++")
_LEAST_BYTES = 3
MOST_CHARACTERS = 2000
_MULTIPLIER = 0x9E3779B97F4A7C15
_SIEVE_BITS = 20


class Texts:
    """Texts to look for. One must begin where a word does, and a number in it is not the part of a longer one."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._patterns = {key: _pattern(key.decode(errors="replace")) for key in map(_key_of, texts)}

    def __bool__(self) -> bool:
        return bool(self._patterns)

    @classmethod
    def checked(cls, texts: Sequence[str]) -> "Texts":
        """Texts that a user gave. No message quotes one."""
        if not texts:
            raise InputError("Name at least one text to forget.")
        for number, text in enumerate(texts, 1):
            letters = "".join(filter(str.isalnum, _lowered(text)))
            if len(letters) < 2 or len(letters.encode()) < _LEAST_BYTES:
                raise InputError(
                    f"Text {number} has fewer than {_LEAST_BYTES} letters or digits, so most rows would hold it. "
                    "Give what only those rows have, such as a whole name, an address or an id."
                )
            if len(text) > MOST_CHARACTERS:
                raise InputError(f"Text {number} has over {MOST_CHARACTERS:,} characters. Give a part of it.")
        return cls(texts)

    def are_in(self, text: str | bytes) -> bool:
        return any(pattern.search(form) for form in _forms(text) for pattern in self._likely_in(form))

    def are_in_value(self, value: Any) -> bool:
        """Whether a JSON value holds one, in a key or in a value."""
        return self.are_in(as_searched(value))

    def count(self, text: str) -> int:
        return max(sum(len(pattern.findall(form)) for pattern in self._likely_in(form)) for form in _forms(text))

    def places(self, lines: Sequence[str] | Sequence[bytes], first: int = 0) -> Iterator[int]:
        """The numbers of the lines that hold one. Splitting them in groups finds them sooner than looking at each."""
        if not lines or not self.are_in(lines[0][:0].join(lines)):  # type: ignore[arg-type]
            return
        if len(lines) == 1:
            yield first
            return
        size = -(-len(lines) // 16)
        for start in range(0, len(lines), size):
            yield from self.places(lines[start : start + size], first + start)

    def redacted(self, text: str) -> str:
        """The text, or a mark in place of all of it if it holds one. Different texts get different marks."""
        return f"[forgotten {sha256(text.encode(errors='replace'))[:6]}]" if self.are_in(text) else text

    def fingerprints(self, known: Sequence[Fingerprint]) -> list[Fingerprint]:
        """One for each text, which is among the `known` ones if it has been forgotten before."""
        return [next((each for each in known if _fits(each, key)), None) or _fingerprint(key) for key in self._patterns]

    def _likely_in(self, form: str) -> list[re.Pattern[str]]:
        squeezed = _squeezed(form)
        return [pattern for key, pattern in self._patterns.items() if key in squeezed]


def as_searched(value: Any) -> str:
    """A row or any other value as one text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def recognised(fingerprints: Sequence[Fingerprint], pieces: Iterable[str]) -> Texts:
    """The forgotten texts that occur in some pieces of text, read back from there."""
    by_length = defaultdict[int, list[Fingerprint]](list)
    for fingerprint in fingerprints:
        by_length[fingerprint.length].append(fingerprint)
    found = set()
    for content in (_squeezed(form) for piece in pieces for form in _forms(piece)):
        windows = _Windows(content)
        for length, wanted in by_length.items():
            passes = np.zeros(2**_SIEVE_BITS, bool)
            passes[[each.sieve for each in wanted]] = True
            keys = {content[start : start + length] for start in np.flatnonzero(passes[windows.sieves(length)])}
            found |= {key for key in keys if any(_fits(each, key) for each in wanted)}
    return Texts(key.decode(errors="replace") for key in found)


class _Windows:
    """Rabin and Karp's hash of every stretch of some bytes, modulo 2**64."""

    def __init__(self, content: bytes) -> None:
        size = len(content)
        self._undone = np.cumprod(np.full(size, pow(_MULTIPLIER, -1, 2**64), np.uint64))
        terms = np.cumprod(np.full(size + 1, _MULTIPLIER, np.uint64))
        terms[1:] *= np.frombuffer(content, np.uint8)
        self._sums = np.cumsum(terms)

    def sieves(self, length: int) -> np.ndarray:
        """The top bits of the hash of each stretch of that length."""
        sums = self._sums[length:] - self._sums[:-length]
        return (sums * self._undone[: len(sums)]) >> np.uint64(64 - _SIEVE_BITS)


def _fingerprint(key: bytes) -> Fingerprint:
    salt = secrets.token_hex(16)
    (sieve,) = _Windows(key).sieves(len(key))
    return Fingerprint(length=len(key), sieve=int(sieve), salt=salt, digest=sha256(salt.encode() + key))


def _fits(fingerprint: Fingerprint, key: bytes) -> bool:
    return sha256(fingerprint.salt.encode() + key) == fingerprint.digest


def _key_of(text: str) -> bytes:
    return _squeezed(_lowered(text))


def _pattern(key: str) -> re.Pattern[str]:
    first, *rest = map(re.escape, key)
    # The look back comes after the first character, which lets the search skip ahead to that.
    start = f"(?<![0-9]{first})" if key[0].isdigit() else f"(?<![a-z]{first})" if "a" <= key[0] <= "z" else ""
    end = "(?![0-9])" if key[-1].isdigit() else ""
    return re.compile(f"[{re.escape(_IGNORED)}]*+".join([first + start, *rest]) + end)


def _forms(text: str | bytes) -> Iterator[str]:
    """A text as it is, and then with the escapes of JSON, HTML and URLs undone, if it has any."""
    text = plain = text if isinstance(text, str) else text.decode(errors="replace")
    yield _lowered(text)
    if "\\" in plain:
        plain = _ESCAPED_UNICODE.sub(lambda run: json.loads('"' + re.sub(r"\\+", r"\\", run[0]) + '"'), plain)
        for escape in _ESCAPED_SPACE:
            plain = plain.replace(escape, " ")
    plain = unquote(html.unescape(plain))
    if plain != text:
        yield _lowered(plain)


def _lowered(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKC", text).casefold()
    for character in _IGNORED_BEYOND_ASCII:
        text = text.replace(character, " ")
    return text


def _squeezed(lowered: str) -> bytes:
    return lowered.encode(errors="replace").translate(None, _IGNORED.encode())
