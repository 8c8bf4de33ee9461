"""Whether tokenized rows fit the model that is to read them."""

from collections.abc import Mapping
from typing import Any

from tunelathe.models.portable import context_of, text_config
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data
from tunelathe.recipe.train import Objective


def longest_sequence(report: Mapping[str, Any], data: Data, objective: Objective) -> int:
    """In tokens, by a tokenizing report. Pre-training text is packed into blocks, whatever its rows' lengths."""
    if objective == "classify":  # whose rows are cut to fit
        return 0
    if objective != "pt":
        return int(report["longest"] or 0)
    most = sum(each["rows"] * each["to"] for each in report["lengths"]["histogram"]) if report["lengths"] else 0
    return min(data.max_length, most)


def length_problems(longest: int, limit: int | None, what: str, other_remedy: str = "") -> list[str]:
    if not limit or longest <= limit:
        return []
    return [
        f"Rows of up to {longest:,} tokens are too long for {what}, which takes {limit:,}. "
        f"Set data.max_length to {limit} or less{other_remedy}."
    ]


def model_length_problems(longest: int, config: Mapping[str, Any]) -> list[str]:
    return length_problems(longest, context_of(text_config(config)), "the model")


def vocabulary_problems(tokenizer: ChatTokenizer, config: Mapping[str, Any], largest_used: int) -> list[str]:
    """Control tokens that no row uses may lie past the embedding, as Gemma 3's image token does."""
    rows = text_config(config).get("vocab_size")
    if not rows:
        return []
    largest_used = largest_used if tokenizer.has_token(largest_used) else 0  # a label has no embedding
    rows = max([rows, *(number + 1 for number in tokenizer.added_ids)])  # training makes room for those
    beyond = {number: token for token, number in tokenizer.backend.get_vocab().items() if number >= rows}
    needed = [number for number in beyond if number not in tokenizer.control_tokens or number <= largest_used]
    if not needed and largest_used < rows:
        return []
    last = max([*needed, largest_used])
    return [
        f"The token {beyond.get(last, '')!r} has the id {last:,}, past the model's {rows:,} embedding rows. "
        "Use the model's own tokenizer, or list new tokens in train.added_tokens."
    ]
