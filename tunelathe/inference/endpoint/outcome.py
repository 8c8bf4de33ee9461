"""Decides what an endpoint's answer is: whole, to be asked again, the row's fault, or the end of the run.

Whatever is not known to be the row's own fault never counts against the row.
"""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from tunelathe.data.values import TOO_DEEP, is_too_deep
from tunelathe.inference.endpoint.message import Completion, UnusableMessage, read_message

_SHOWN_CHARACTERS = 300
_BAD_REQUEST = (400, 413, 422)
_PASSING = (408, 409, 425, 429)
_REMEDIES = {
    401: "Check its key.",
    402: "Check the account's credit.",
    403: "Access was denied, such as for the model, the project or the region.",
    404: "Check its `url` and `model`.",
}

# How servers spell `finish_reason`. Any other, such as `error` or `abort`, means that the reply broke off.
_ENDED = ("stop", "tool_calls", "function_call", "tool_use", "end_turn", "stop_sequence", "eos", "eos_token")
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_FILTERED = ("content_filter", "refusal", "safety", "sensitive", "recitation", "prohibited_content")

_MAY_PASS = re.compile(r"rate.?limit|too many requests|overloaded|per minute|timed?.?out|took too long|temporar", re.I)
_ACCOUNT = re.compile(r"insufficient.(quota|funds|balance)|credit|billing|budget|payment|spending", re.I)
_ROW_IS_AT_FAULT = re.compile(
    r"context.?(length|size|window|limit)|maximum (model|prompt|input) length|too.long|too many (input )?tokens"
    r"|(prompt|input|request|payload|entity)( is)? too large|input token count|`inputs` (tokens|must have less)"
    r"|content.?(filter|policy|management)|moderation|flagged|inappropriate content|invalid_prompt|must alternate",
    re.I,
)


@dataclass(frozen=True)
class AskAgain:
    """A fault that may pass."""

    reason: str
    unconfirmed: Completion | None = None
    """A reply that gave no reason for ending. It is whole if it comes a second time."""


@dataclass(frozen=True)
class RowFault:
    """This request can get no usable answer, though others can."""

    reason: str
    was_rejected: bool = False
    """Whether the server turned the request down, rather than answering it unusably."""


@dataclass(frozen=True)
class EndOfRun:
    """A fault that the next request would meet too."""

    reason: str
    complaint: str = ""
    """All that the server said of a request that it found invalid, in which it may name a parameter."""


Outcome = Completion | AskAgain | RowFault | EndOfRun


def outcome_of(status: int, body: bytes) -> Outcome:
    """What a response is. Each `reason` continues a sentence that begins with the endpoint's address."""
    if status >= 300:
        return _of_error(status, _error_in(body))
    try:
        document = json.loads(body)
    except RecursionError:
        return RowFault(f"gave a reply that is {TOO_DEEP}.")
    except UnicodeDecodeError:
        return RowFault("gave a reply that is not UTF-8.")
    except ValueError:
        is_begun = body.lstrip()[:1] in (b"", b"{")
        return AskAgain("gave a reply that breaks off.") if is_begun else _no_completion()
    if is_too_deep(document):
        return RowFault(f"gave a reply that is {TOO_DEEP}.")
    match document:
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            return _of_error(status, error)
        case {"object": "error"} | {"type": "error"}:
            return _of_error(status, document)
        case {"choices": [dict(choice), *_]}:
            return of_choice(choice, document.get("model"), _has_reasoned(document))
        case {"choices": [] | None}:
            return AskAgain("gave a reply with no choices.")
    return _no_completion()


def of_choice(choice: dict[str, Any], model: Any, has_reasoned: bool = False) -> Outcome:
    """What one of a response's `choices` is. A stored answer has the same form, and is judged alike."""
    given = choice.get("finish_reason", "stop")
    ending = str(given).lower()
    if ending in _FILTERED:
        return RowFault("refused: its content filter.")
    if choice.get("error"):
        return _of_error(200, choice["error"])
    if given and ending not in (*_ENDED, *_CUT_OFF):
        return AskAgain(f"broke a reply off, with the finish_reason {ending:.40}.")
    if not isinstance(choice.get("message"), dict):
        return _no_completion()
    try:
        completion = read_message(choice["message"], is_cut=ending in _CUT_OFF)
    except UnusableMessage as error:
        return RowFault(str(error))
    completion = dataclasses.replace(
        completion,
        model=_printable(model) if model else None,
        has_reasoned=has_reasoned or completion.has_reasoned,
    )
    return completion if given else AskAgain("gave a reply with no finish_reason.", completion)


def _of_error(status: int, error: Any) -> Outcome:
    """What an error is. One that comes with a 200 may give the status that it stands for."""
    details = error if isinstance(error, dict) else {"message": error}
    said = _printable(details.get("message") or details.get("detail") or error or "no message").rstrip(".")
    reason = f"answered {status}: {said}."
    complaint = " ".join(str(details.get(key) or "") for key in ("message", "detail", "code", "type", "param"))
    if status < 300:
        codes = (str(details.get(key)) for key in ("code", "status", "status_code"))
        status = next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), status)
    if status in _REMEDIES:
        return EndOfRun(f"{reason} {_REMEDIES[status]}")
    if status in _PASSING or status >= 500 or _MAY_PASS.search(complaint):
        return AskAgain(reason)
    if _ACCOUNT.search(complaint):
        return EndOfRun(reason)
    if status == 413 or _ROW_IS_AT_FAULT.search(complaint):
        return RowFault(reason, was_rejected=True)
    return AskAgain(reason) if status < 300 else EndOfRun(reason, complaint if status in _BAD_REQUEST else "")


def _error_in(body: bytes) -> Any:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    match None if is_too_deep(document) else document:
        case {"error": dict(error)} | [{"error": dict(error)}, *_]:
            return error
        case {"error": str(message)} if "message" not in document:
            return message
        case dict(error):
            return error
    return body.decode(errors="replace")


def _has_reasoned(document: dict[str, Any]) -> bool:
    """Whether tokens went into reasoning that the reply does not show."""
    match document:
        case {"usage": {"completion_tokens_details": {"reasoning_tokens": int(tokens)}}}:
            return tokens > 0
    return False


def _no_completion() -> EndOfRun:
    return EndOfRun("gave no chat completion. Check the endpoint's `url`.")


def _printable(value: Any) -> str:
    return " ".join(str(value)[:_SHOWN_CHARACTERS].split()).encode(errors="replace").decode()
