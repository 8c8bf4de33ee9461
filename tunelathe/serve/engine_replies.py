"""Corrects what the engine's own server says, before a client or the log sees it.

Its figures of what was cached would let one client confirm a guess at another's prompt.
"""

from collections.abc import Iterator
from typing import Any

from tunelathe.serve.bodies import Json

_TELLING = ("timings", "tokens_cached", "prompt_progress", "id_slot", "__verbose")
_ENVELOPES = ("response", "message")
"""Where the events of a stream of /v1/responses and of /v1/messages have their reply."""
_CALL_TYPES = ("function_call", "tool_use")


def correct(document: Json) -> None:
    """Remove all that tells what was cached, and the probabilities that are not true."""
    for key in _TELLING:
        document.pop(key, None)
    if isinstance(usage := document.get("usage"), dict):
        _as_if_uncached(usage)
    for key in _ENVELOPES:
        if isinstance(document.get(key), dict):
            correct(document[key])
    for token in _tokens_with_probabilities(document):
        if token.get("top_logprobs") == []:  # llama-server gives a token that it drafted the probability 1
            token["logprob"] = None
        if token.get("top_probs") == []:
            token["prob"] = None


def _as_if_uncached(usage: Json) -> None:
    if "cache_read_input_tokens" in usage:  # which Anthropic's `input_tokens` leaves out
        usage["input_tokens"] = usage.get("input_tokens", 0) + usage["cache_read_input_tokens"]
        usage["cache_read_input_tokens"] = 0
    for details in usage.values():
        if isinstance(details, dict) and "cached_tokens" in details:
            details["cached_tokens"] = 0


def _tokens_with_probabilities(document: Json) -> Iterator[Json]:
    yield from document.get("completion_probabilities") or ()
    for choice in document.get("choices") or ():
        yield from (choice.get("logprobs") or {}).get("content") or ()


def holds_call(value: Any) -> bool:
    """Whether a reply or its events hold a tool call, in any route's spelling."""
    if isinstance(value, dict):
        return bool(value.get("tool_calls")) or value.get("type") in _CALL_TYPES or holds_call(list(value.values()))
    return isinstance(value, list) and any(map(holds_call, value))


def lacks_call(documents: list[Any]) -> bool:
    """Whether any of the replies to a request that forced a call has none, or was cut off within it."""
    choices = [choice for each in documents if isinstance(each, dict) for choice in each.get("choices") or ()]
    endings = {choice.get("finish_reason") for choice in choices} - {None}
    return "length" in endings or not holds_call(documents)
