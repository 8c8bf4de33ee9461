"""Hashes prompts, and decides how often and in what order the training rows are used."""

import hashlib

import numpy as np

from tunelathe.data.example import Example
from tunelathe.data.stored_rows import StoredSource
from tunelathe.errors import InputError
from tunelathe.recipe.data import Data

_MOST_REPEATED_ROWS = 10_000_000
_MOST_REPEATS = 10
"""A mix may have that many rows, or that many times the rows that were read."""


def hash_prompt(example: Example) -> int:
    """Hash a row's first prompt. A text stands for its own, and a tokenized row's is what precedes its answer."""
    prompt = str(example.prompt_ids) if example.tokens else example.text or example.prompts[0]
    return int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8])


def draw_rows(passed_over: list[bool], wanted: int, seed: int) -> set[int]:
    """Rows in random order until `wanted` are for training, with the held-out and unusable ones met on the way."""
    order = _shuffled(len(passed_over), seed)
    end = np.searchsorted(np.cumsum(~np.array(passed_over, bool)[order]), wanted) + 1
    return set(order[:end].tolist())


def training_order(sizes: list[int], sources: list[StoredSource], data: Data) -> np.ndarray | None:
    """Numbers of the training rows, counted across sources. None when each is used once, as it was read."""
    if data.mix == "concatenate" and not any(source.samples for source in sources):
        return None
    starts = np.cumsum([0, *sizes])
    used = [index for index, size in enumerate(sizes) if size]
    if not used:
        return None
    most = max(_MOST_REPEATED_ROWS, _MOST_REPEATS * sum(sizes))
    _refuse_too_many(sum(sources[i].samples or sizes[i] for i in used), most, "`samples`")
    parts = [starts[i] + _resized(sizes[i], sources[i].samples or sizes[i], data.seed) for i in used]
    if data.mix == "concatenate":
        return np.concatenate(parts)
    weights = [sources[index].weight or 1 for index in used]
    spans = [len(part) / weight for part, weight in zip(parts, weights, strict=True)]
    span = min(spans) if data.mix == "interleave_shortest" else max(spans)
    _refuse_too_many(span * sum(weights), most, "Interleaving by these weights")
    parts = [p[_resized(len(p), max(1, round(span * w)), data.seed)] for p, w in zip(parts, weights, strict=True)]
    places = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts])
    return np.concatenate(parts)[np.argsort(places, kind="stable")]


def _refuse_too_many(rows: float, most: int, cause: str) -> None:
    if rows > most:
        raise InputError(
            f"{cause} would repeat the rows to make {rows:,.0f}, over the limit of {most:,}. "
            "To go over them more often, raise train.epochs."
        )


def _resized(size: int, wanted: int, seed: int) -> np.ndarray:
    """Every row as often as fits, and a random choice for the rest."""
    rest = np.sort(_shuffled(size, seed)[: wanted % size])
    return np.concatenate([np.tile(np.arange(size), wanted // size), rest])


def _shuffled(size: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(size)  # the one generator whose stream NumPy promises to keep
