"""Gives exactly the ids that the tokenizer would, while asking it about each distinct piece of text only once.

Text is cut only where no token can span the cut: after a word or a number, for byte-level tokenizers whose rules are
known to break there, and otherwise before the control tokens that the template writes.
"""

import itertools
import json
import re
import unicodedata
from array import array
from typing import Any

from tunelathe.models.tokenizer import ChatTokenizer

_MOST_BYTES = 64 * 2**20
_BYTES_PER_ENTRY = 160
_BEFORE_WORD = re.compile(r" (?<=[^\s\u180e] )")
_NOWHERE = re.compile(r"\A(?!)")
_KNOWN_SPLITS = {  # Qwen's and Llama 3's
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}


class Encoder:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._backend = tokenizer.backend
        self.by_word = _breaks_at_words(tokenizer.backend)
        self._cut = _BEFORE_WORD if self.by_word else _before_control_tokens(tokenizer)
        self._cut_again = _after_numbers(tokenizer.backend) if self.by_word else _NOWHERE
        self._parts: dict[str, bytes] = {}
        self._firsts: dict[str, bytes] = {}
        self._others: dict[str, bytes] = {}
        self._size = 0

    def encode(self, texts: list[str]) -> list[bytes]:
        """Each text's ids, as 32-bit integers."""
        if self._size > _MOST_BYTES:
            self._parts, self._firsts, self._others, self._size = {}, {}, {}, 0
        cut = list(map(self._cut.split, texts))
        firsts = [pieces.pop(0) for pieces in cut]
        self._learn(self._firsts, set(firsts), "")
        self._learn(self._others, set(itertools.chain.from_iterable(cut)), " " if self.by_word else "")
        find = self._others.__getitem__
        return [self._firsts[first] + b"".join(map(find, pieces)) for first, pieces in zip(firsts, cut, strict=True)]

    def _learn(self, known: dict[str, bytes], pieces: set[str], lead: str) -> None:
        """Encode the pieces that are new.

        A sum or a date is seldom seen twice, but its parts are. Only new pieces pay for that second cut.
        """
        new = list(pieces.difference(known))
        cut = [self._cut_again.split(lead + piece) for piece in new]
        parts = list(set(itertools.chain.from_iterable(cut)).difference(self._parts))
        encodings = self._backend.encode_batch_fast(parts, add_special_tokens=False)
        self._keep(self._parts, parts, [array("i", encoding.ids).tobytes() for encoding in encodings])
        find = self._parts.__getitem__
        self._keep(known, new, [b"".join(map(find, piece)) for piece in cut])

    def _keep(self, known: dict[str, bytes], new: list[str], ids: list[bytes]) -> None:
        known.update(zip(new, ids, strict=True))
        self._size += 3 * sum(map(len, new)) + _BYTES_PER_ENTRY * len(new)


def _breaks_at_words(backend: Any) -> bool:
    def steps(part: Any, key: str) -> list[dict[str, Any]]:
        state = json.loads(part.__getstate__()) if part else {key: []}
        return list(state.get(key, [state]))

    if getattr(backend.model, "dropout", None) or any(
        s["type"] != "NFC" for s in steps(backend.normalizer, "normalizers")
    ):
        return False
    if any(t.rstrip or _BEFORE_WORD.search(t.content) or (t.single_word and " " in t.content) for t in _added(backend)):
        return False
    breaks = False
    for step in steps(backend.pre_tokenizer, "pretokenizers"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            return breaks or step["use_regex"]
        if step["type"] == "Split" and step["pattern"].get("Regex") in _KNOWN_SPLITS and step["behavior"] == "Isolated":
            breaks = True
        elif step["type"] != "Digits":
            return False
    return False


def _after_numbers(backend: Any) -> re.Pattern[str]:
    """A pattern for cuts between an ASCII digit and other ASCII, unless an added token could span or notice one."""
    added = _added(backend)
    if any(token.single_word for token in added):
        return _NOWHERE
    spanned = {c for t in added for c in re.findall(r"(?s)(?<=[0-9]).", unicodedata.normalize("NFD", t.content))}
    others = "".join(c for c in map(chr, range(128)) if not c.isdigit() and c not in spanned)
    return re.compile(f"(?<=[0-9])(?=[{re.escape(others)}])") if others else _NOWHERE


def _before_control_tokens(tokenizer: ChatTokenizer) -> re.Pattern[str]:
    added = _added(tokenizer.backend)

    def stands_alone(text: str) -> bool:
        starts = tuple(text[:end] for end in range(1, len(text)))
        return not any(text in other.content[1:] or other.content[1:].endswith(starts) for other in added)

    written = [t for t in added if t.content in tokenizer.template.source and not t.content[0].isspace()]
    safe = [t.content for t in written if not (t.lstrip or t.single_word or t.normalized) and stands_alone(t.content)]
    return re.compile(f"(?={'|'.join(map(re.escape, safe))})") if safe else _NOWHERE


def _added(backend: Any) -> list[Any]:
    return list(backend.get_added_tokens_decoder().values())
