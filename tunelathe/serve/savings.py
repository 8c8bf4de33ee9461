"""What the small model saves, and how often the audit disagrees with it, from the records of requests."""

import json
from dataclasses import dataclass
from typing import Any

from tunelathe.intervals import share_interval
from tunelathe.serve.bodies import Json

_USUAL_TOKENS_PER_CHARACTER = 0.25


@dataclass
class Savings:
    """The fallback never counts the tokens of a request that is answered here, so they are estimated by length."""

    answered: int = 0
    deferred: int = 0
    audited: int = 0
    disagreed: int = 0
    _characters_here: int = 0
    _characters_deferred: int = 0
    _characters_checked: int = 0
    """Of the audits that asked the fallback only to check an answer."""
    _billed_characters: int = 0
    _billed_tokens: int = 0
    """Both of the replies whose tokens the fallback has told."""

    def add(self, record: Json) -> None:
        if "deferred" not in record and "audit_of" not in record:  # a text completion, or an alarm
            return
        size = _characters(record)
        if "audit_of" in record:
            self._characters_checked += size
        elif record["deferred"]:
            self.deferred += 1
            self._characters_deferred += size
        else:
            self.answered += 1
            self._characters_here += size
        if record.get("mark") == "audited" and "disagreed" in record:
            self.audited += 1
            self.disagreed += bool(record["disagreed"])
        tokens = _count((record.get("usage") or {}).get("total_tokens"))
        if "fallback" in record and tokens and size:
            self._billed_characters += size
            self._billed_tokens += tokens

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("answered", "deferred", "audited", "disagreed")}

    @property
    def tokens(self) -> dict[str, int]:
        rate = self._billed_tokens / self._billed_characters if self._billed_characters else _USUAL_TOKENS_PER_CHARACTER
        sizes = {"answered": self._characters_here, "deferred": self._characters_deferred}
        return {name: round(rate * size) for name, size in (sizes | {"audited": self._characters_checked}).items()}

    @property
    def shares(self) -> dict[str, float]:
        """Of the requests and of the tokens, what is answered here. Empty before the first request."""
        if not (self.answered or self.deferred):
            return {}
        tokens = self._characters_here / max(1, self._characters_here + self._characters_deferred)
        return {"requests": self.answered / (self.answered + self.deferred), "tokens": tokens}

    @property
    def disagreement(self) -> dict[str, float]:
        """The share of audited requests that was answered here and wrongly, with its 95% interval."""
        if not self.audited:
            return {}
        share = self.disagreed / self.audited
        low, high = share_interval(share, self.audited)
        return {"share": share, "low": low, "high": high}

    def as_json(self) -> Json:
        figures = {"answered_share": self.shares or None, "disagreement": self.disagreement or None}
        return self.counts | {"tokens": self.tokens} | figures


def _characters(record: Json) -> int:
    request = record["request"]
    turns = [*request.get("messages", ()), record.get("reply") or {}]
    texts = sum(len(str(turn.get("content") or "")) + len(str(turn.get("tool_calls") or "")) for turn in turns)
    tools = len(json.dumps(request["tools"])) if request.get("tools") else 0
    return texts + tools + _count(request.get("dropped_characters"))


def _count(value: Any) -> int:
    """The reader of files keeps a number as it was written."""
    try:
        return round(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0
