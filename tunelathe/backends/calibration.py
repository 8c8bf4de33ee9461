"""Chooses the training rows that calibrate a quantization."""

import random
from pathlib import Path

from tunelathe.data.tokens import Sequence, TokenizedExamples
from tunelathe.models.tokenizer import ChatTokenizer, without_prefix

MOST_TOKENS = 2048


def calibration_rows(train: Path, count: int) -> list[Sequence]:
    """Draw rows from the whole set, since files are often sorted by label, and the same ones every time."""
    examples = TokenizedExamples(train)
    numbers = random.Random(0).sample(range(len(examples)), min(count, len(examples)))
    rows = [next((row for row in examples[n][::-1] if row.desirable), examples[n][-1]) for n in numbers]
    return [Sequence(row.input_ids[:MOST_TOKENS], row.trained[:MOST_TOKENS]) for row in rows]


def added_prefix(tokenizer: ChatTokenizer) -> list[int]:
    """The BOS token, if the tokenizer puts one before plain text."""
    plain, added = (tokenizer.backend.encode("a", add_special_tokens=add).ids for add in (False, True))
    return list(added[: added.index(plain[0])])


def calibration_texts(rows: list[Sequence], tokenizer: ChatTokenizer) -> list[str]:
    """The rows as text, for tools that tokenize again and so add a BOS token of their own."""
    prefix = added_prefix(tokenizer)
    return [tokenizer.decode(without_prefix(row.input_ids, prefix)) for row in rows]
