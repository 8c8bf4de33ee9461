"""Remembers what a server last said that a name means, for when it cannot be asked."""

import json
import os
from collections.abc import Callable
from typing import TypeVar

from tunelathe.environment import home
from tunelathe.errors import TransientError
from tunelathe.files import canonical_json, sha256, write_json

T = TypeVar("T")


def is_offline() -> bool:
    """Whether HF_HUB_OFFLINE is set. It serves every kind of source, since people already know it."""
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def last_known(question: object, ask: Callable[[], T], *, must_be_fresh: bool = False) -> tuple[T, bool]:
    """Ask a server, or else take its last answer. Returns the answer, which must be JSON, and whether it is fresh."""
    last = home() / "cache" / "pins" / f"{sha256(canonical_json(question))}.json"
    try:
        answer = ask()
    except TransientError:
        if must_be_fresh or not last.exists():
            raise
        return json.loads(last.read_bytes()), False
    write_json(last, answer)
    return answer, True
