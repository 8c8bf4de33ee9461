"""What `serve` and training agree on about a large model's traffic: how a request is marked, and which task it is."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from tunelathe.files import sha256

Mark = Literal["passed_on", "audited", "deferred", "answered"]
"""`passed_on` is for a request that went to the fallback whatever it said, as all do before there is a version."""
RANDOM_MARKS: tuple[Mark, ...] = ("passed_on", "audited")
"""The requests that are a random sample of their task."""
WHOLE_ENDINGS = ("stop", "tool_calls")


def task_of(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, schema: Any = None) -> str:
    """A digest of a request's system prompt, and then one of its tools and its reply's schema."""
    systems = [turn.get("content") for turn in messages if turn.get("role") == "system"]
    offered = sorted(json.dumps(tool, sort_keys=True) for tool in tools or ())
    return f"{system_digest(systems)}-{_digest([offered, schema])}"


def system_digest(texts: Iterable[Any]) -> str:
    return _digest([str(text).strip() for text in texts])


def _digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode())[:8]
