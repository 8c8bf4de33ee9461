"""Holds a reply to its constraint with llguidance, and refuses a caller's schema that it could not hold it to."""

import functools
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError
from tunelathe.inference.schemas import bounded, narrowed
from tunelathe.models.tokenizer import ChatTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \t\n]{1,20}", "coerce_one_of": True}
"""A weak model would otherwise write white space until it is cut off."""


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, matcher: "LLMatcher", stop_ids: list[int]) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids

    def allows(self, token: int) -> bool:
        """It is far quicker than a mask, and a trained model's own choice is nearly always allowed."""
        if token in self._stop_ids:
            return self._matcher.is_accepting()
        return not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for each token that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").astype(bool)
        return np.where(allowed, logits, -np.inf)

    def add(self, *tokens: int) -> None:
        self._matcher.consume_tokens([token for token in tokens if token not in self._stop_ids])
        self._check()

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._stop_ids)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _too_hard(self._matcher.get_error())


class Grammars:
    """Compiles constraints for one tokenizer, and keeps the last few."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled = functools.lru_cache(16)(self._compile)

    def matcher(self, constraint: Constraint, vocabulary: int) -> Matcher:
        """`vocabulary` is the number of logits, which may be more than the tokenizer's tokens."""
        return Matcher(self._compiled(constraint, vocabulary).deep_copy(), self._tokenizer.stop_ids)

    def _compile(self, constraint: Constraint, vocabulary: int) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(_tokens_of(self._tokenizer, vocabulary), _grammar_of(constraint), log_level=0)


def checked_schema(schema: dict[str, Any]) -> Constraint:
    """The constraint of a caller's JSON schema, which is refused unless every engine can keep to it at little cost."""
    return _checked(json.dumps(schema))


@functools.lru_cache(256)
def _checked(schema: str) -> Constraint:
    from llguidance import LLMatcher

    constraint = Constraint.of_schema(narrowed(bounded(json.loads(schema))))
    try:
        is_error, messages = LLMatcher.validate_grammar_with_warnings(_grammar_of(constraint))
    except ValueError as error:
        raise _too_hard(str(error)) from None
    if is_error:
        raise _too_hard(messages[0])
    return constraint


def _too_hard(reason: str) -> InputError:
    first = reason.splitlines()[0].rstrip(":")
    return InputError(f"A reply cannot be kept to this schema: {first:.200}. Simplify it.")


def _grammar_of(constraint: Constraint) -> str:
    from llguidance import LLMatcher, grammar_from

    if constraint.grammar:
        return grammar_from("gbnf", constraint.grammar)
    return LLMatcher.grammar_from_json_schema(json.loads(constraint.json_schema or "{}"), overrides=_JSON_OPTIONS)


@functools.lru_cache(1)
def _tokens_of(tokenizer: ChatTokenizer, vocabulary: int) -> "LLTokenizer":
    from llguidance import LLTokenizer

    size = max(vocabulary, tokenizer.backend.get_vocab_size())
    return LLTokenizer(tokenizer.backend.to_str(), size, tokenizer.stop_ids)
