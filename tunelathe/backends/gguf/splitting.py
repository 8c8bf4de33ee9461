"""Finds llama.cpp's name for the way that a tokenizer.json splits text.

A GGUF file holds only that name. With a wrong one it loads and tokenizes nearly right, so unknown ways are refused.
"""

from collections.abc import Mapping
from typing import Any

from tunelathe.errors import InputError

SENTENCEPIECE = "sentencepiece"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS = r"| ?[^\s\p{L}\p{N}]+"

PATTERNS = {
    "llama-bpe": _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES,
    "qwen2": _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES,
    "tekken": "|".join(_CASED_WORDS) + r"|\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES,
    "gpt-4o": "|".join(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS)
    + (r"|\p{N}{1,3}" + _SIGNS + r"[\r\n/]*" + _SPACES),
}
_BY_STEPS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("each digit", "words"): "smollm",
    ("Punctuation Contiguous", "words", "runs of digits", "[0-9][0-9][0-9]"): "falcon",
    ("Punctuation Contiguous", "words", "[0-9][0-9][0-9]"): "falcon",
    **{(pattern, "bytes"): name for name, pattern in PATTERNS.items()},
}


def steps_of(stage: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [step for part in stage.get("normalizers") or stage.get("pretokenizers") or [] for step in steps_of(part)]


def tokenizer_kind(tokenizer: Mapping[str, Any]) -> str:
    """SENTENCEPIECE, or the name of a byte-level pre-tokenizer."""
    model = tokenizer.get("model") or {}
    normalizers, splitters = steps_of(tokenizer.get("normalizer")), steps_of(tokenizer.get("pre_tokenizer"))
    kinds = [step["type"] for step in normalizers + splitters]
    if "merges" in model and model.get("byte_fallback") and "ByteLevel" not in kinds:
        if normalizers + splitters and all(map(_only_marks_spaces, normalizers + splitters)):
            return SENTENCEPIECE
    elif "merges" in model and all(step["type"] == "NFC" for step in normalizers):
        steps = tuple(map(_describe, splitters))
        if steps in _BY_STEPS:
            return _BY_STEPS[steps]
    raise InputError(
        f"llama.cpp has no known match for how this model's tokenizer splits text ({model.get('type', 'BPE')} after "
        f"{', '.join(kinds) or 'nothing'}), so a GGUF file would tokenize prompts wrongly. Choose another backend."
    )


def _only_marks_spaces(step: Mapping[str, Any]) -> bool:
    if step["type"] in ("Replace", "Split"):  # Gemma splits at spaces when none are left
        return bool(step["pattern"] == {"String": " "} and step.get("content", "▁") == "▁")
    return step["type"] in ("Prepend", "Metaspace")


def _describe(step: Mapping[str, Any]) -> str:
    match step["type"]:
        case "ByteLevel" if not step.get("add_prefix_space"):
            return "words" if step.get("use_regex", True) else "bytes"
        case "Digits":
            return "each digit" if step["individual_digits"] else "runs of digits"
        case "Split" if (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            return str(step["pattern"].get("Regex"))
    return f"{step['type']} {step.get('behavior')}"
