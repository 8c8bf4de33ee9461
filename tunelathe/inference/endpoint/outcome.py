"""Decides what an endpoint's answer is: whole, to be asked again, the row's fault, or the end of the run.

No wording proves that a row is at fault. A rejection counts against it only if the endpoint answers a control request.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tunelathe.data.values import TOO_DEEP, is_too_deep
from tunelathe.inference.endpoint.message import Completion, UnusableMessage, read_message

_SHOWN_CHARACTERS = 300
_REJECTING = (400, 403, 422, 451)
_PASSING = (408, 409, 425, 429)
_REMEDIES = {
    401: "Check its key.",
    402: "Check the account's credit.",
    403: "Access was denied, such as for the model, the project or the region.",
    404: "Check its `url` and `model`.",
}

# How servers spell `finish_reason`. Any other, such as `error` or `abort`, means that the reply broke off.
_ENDED = re.compile(r"stop(_sequence)?|tool_(calls?|use)|function_call|end_turn|eos(_token)?|completed?")
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_WITHHELD = re.compile(r"filter|refusal|safety|sensitive|recitation|prohibited|blocklist|spii|toxic|malformed")

_MAY_PASS = re.compile(
    r"rate.?limit|too many requests|overloaded|per minute|timed?.?out|took too long|temporar|busy|queue|try.{0,9}later"
)
_ACCOUNT = re.compile(r"insufficient.(quota|funds|balance)|credit|billing|budget|payment|spending")
_MAY_BE_THE_ROW = re.compile(r"context|length|too.l(ong|arge)|token|content|moderation|flagged|prompt")
_LIMIT_TOO_SMALL = re.compile(r"output limit was reached|max_\w*tokens\W+must be (greater|larger) than.{0,20}budget")
_LIMIT_TOO_LARGE = re.compile(r"max_\w*tokens\W+(is too large|must be <=)|\d (in|for) the completion|\d output tokens")


@dataclass(frozen=True)
class RowFault:
    """This request can get no usable answer, though others can."""

    reason: str
    is_cut: bool = False
    """Whether more room may cure it."""


@dataclass(frozen=True)
class Rejected(RowFault):
    """The server turned the request down. That is the row's fault only once `of_control` finds no other."""

    complaint: str = ""
    """All that the server said, in lower case. It may name a parameter."""
    remedy: str = ""

    @property
    def blames_limit(self) -> bool:
        """Whether the model has less room for this reply than was asked for."""
        return bool(_LIMIT_TOO_LARGE.search(self.complaint))


@dataclass(frozen=True)
class AskAgain:
    """A fault that may pass."""

    reason: str
    unconfirmed: Completion | RowFault | None = None
    """What the reply is if it comes a second time."""


@dataclass(frozen=True)
class EndOfRun:
    """A fault that the next request would meet too."""

    reason: str


Settled = Completion | RowFault | EndOfRun
Outcome = Settled | AskAgain
_NO_COMPLETION = EndOfRun("gave no chat completion. Check the endpoint's `url`.")


def outcome_of(status: int, body: bytes, limit: int | None) -> Outcome:
    """What a response is. Each `reason` continues a sentence that begins with the endpoint's address."""
    if status >= 300:
        return _of_error(status, error_in(body))
    try:
        document = json.loads(body)
    except RecursionError:
        return RowFault(f"gave a reply that is {TOO_DEEP}.")
    except UnicodeDecodeError:
        return RowFault("gave a reply that is not UTF-8.")
    except ValueError:
        is_begun = body.lstrip()[:1] in (b"", b"{")
        return AskAgain("gave a reply that breaks off.") if is_begun else _NO_COMPLETION
    if is_too_deep(document):
        return RowFault(f"gave a reply that is {TOO_DEEP}.")
    match document:
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            return _of_error(status, error)
        case {"object": "error"} | {"type": "error"}:
            return _of_error(status, document)
        case {"choices": [dict(choice), *_]}:
            return of_choice(choice, document, limit)
        case {"choices": [] | None}:
            return AskAgain("gave a reply with no choices.")
    return _NO_COMPLETION


def of_choice(choice: dict[str, Any], response: dict[str, Any], limit: int | None = None) -> Outcome:
    """What one of a response's `choices` is. A stored answer has the same form, and is judged alike."""
    ending = str(choice.get("finish_reason") or "").lower()
    if _WITHHELD.search(ending):
        return RowFault(f"withheld a reply, with the finish_reason {_printable(ending)}.")
    if choice.get("error"):
        return _of_error(200, choice["error"])
    if ending and not (_ENDED.fullmatch(ending) or ending in _CUT_OFF):
        return AskAgain(f"broke a reply off, with the finish_reason {ending:.40}.")
    message = choice.get("message") or {}
    if not isinstance(message, dict) or ("text" in choice and not message):
        return _NO_COMPLETION
    tokens = _count(response, "usage", "completion_tokens")
    is_cut = ending in _CUT_OFF or (tokens is not None and tokens == limit)  # some servers say `stop` there too
    try:
        completion = read_message(message, is_cut=is_cut)
    except UnusableMessage as error:
        return RowFault(str(error))
    completion.model = _printable(response.get("model") or "")
    completion.has_reasoned |= bool(_count(response, "usage", "completion_tokens_details", "reasoning_tokens"))
    if is_cut:
        return completion
    if completion.is_empty and completion.has_reasoned:
        reason = "gave reasoning, and no answer."
        return AskAgain(reason, RowFault(reason, is_cut=tokens is None))
    if completion.is_empty and (tokens == 0 or message.get("content") is None):
        reason = "gave a reply with nothing in it."
        return AskAgain(reason, Rejected(reason))
    return completion if ending else AskAgain("gave a reply with no finish_reason.", completion)


def of_control(outcome: Settled) -> EndOfRun | None:
    """The fault of the endpoint or the account that a request with no row in it has shown."""
    if isinstance(outcome, Rejected):
        return EndOfRun(f"{outcome.reason} {outcome.remedy}".strip())
    return outcome if isinstance(outcome, EndOfRun) else None


def _of_error(status: int, error: Any) -> Outcome:
    """What an error is. One that comes with a 200 may give the status that it stands for."""
    details = error if isinstance(error, dict) else {"message": error}
    said = _printable(details.get("message") or details.get("detail") or error or "no message").rstrip(".")
    reason = f"answered {status}: {said}."
    complaint = " ".join(str(details.get(key) or "") for key in ("message", "detail", "code", "type", "param")).lower()
    if status < 300:
        codes = (str(details.get(key)) for key in ("code", "status", "status_code"))
        status = next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), status)
    remedy = _REMEDIES.get(status, "")
    if _LIMIT_TOO_SMALL.search(complaint):
        return read_message({}, is_cut=True)
    if status == 413 or "request too large" in complaint:  # for a rate limit too, which no wait would cure
        return Rejected(reason, complaint=complaint)
    if "insufficient_quota" in complaint and not _MAY_PASS.search(complaint):  # OpenAI sends it with a 429
        return EndOfRun(f"{reason} Check the account's billing: its credit and its spending limit.")
    if status in _PASSING or status >= 500 or (not remedy and _MAY_PASS.search(complaint)):
        return AskAgain(reason)
    if _ACCOUNT.search(complaint) or (status >= 300 and status not in _REJECTING):
        return EndOfRun(f"{reason} {remedy}".strip())
    if status < 300 and not _MAY_BE_THE_ROW.search(complaint):
        return AskAgain(reason)
    return Rejected(reason, complaint=complaint, remedy=remedy)


def error_in(body: bytes) -> Any:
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


def _count(value: Any, *path: str) -> int | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) else None


def _printable(value: Any) -> str:
    return " ".join(str(value)[:_SHOWN_CHARACTERS].split()).encode(errors="replace").decode()
