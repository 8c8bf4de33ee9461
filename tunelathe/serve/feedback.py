"""Records a correction or an approval of a logged reply, once it is sure that training could learn from it."""

import asyncio
import difflib
from typing import Any

from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from tunelathe.data.example import Message, RowError
from tunelathe.data.tags import tags_answer, tags_in
from tunelathe.data.turns import check_turns
from tunelathe.data.values import DECODER, dump_json
from tunelathe.errors import TunelatheError
from tunelathe.inference.conversation import TURNS
from tunelathe.models.template import REASONING_KEYS
from tunelathe.privacy import FEWEST_SHARING_ROWS
from tunelathe.serve.bodies import Json, read_object, validated
from tunelathe.serve.errors import ApiError
from tunelathe.serve.request_log import FLUSH_SECONDS, RequestLog, segments_of
from tunelathe.serve.served import LoadedVersion

_LOOKS = 3
_MOST_LABELS_NAMED = 200
_SAYING = {"content", "tool_calls", "function_call"}
_MESSAGE_KEYS = {"role", "refusal", "annotations", "audio", *_SAYING, *REASONING_KEYS}


class _Feedback(BaseModel, strict=True, extra="forbid"):
    id: str
    correction: Any = None
    """The right answer: its text, its JSON, or a message, which may hold tool calls and reasoning."""
    good: bool | None = None
    new_label: bool = False
    """Whether the answer is meant to have a label or a tag that the version lacks."""


async def record_feedback(body: bytes, log: RequestLog, served: LoadedVersion | None) -> dict[str, str]:
    """Store one piece of feedback. Returns the reply's `id`, its `model`, and the feedback's `kind`.

    It keeps off asyncio's own threads, where a log that is away would hold up the reading of other requests.
    """
    given = await run_in_threadpool(_read, body)
    try:
        logged = await _find(given.id, log)
        kind = "corrected" if given.correction is not None else "good" if given.good else "bad"
        noted = {"id": given.id, "model": logged["model"], "kind": kind}
        answer = await run_in_threadpool(_answer, given, logged, served)
        await run_in_threadpool(log.add_feedback, noted | {"request": logged["request"], "answer": answer})
    except (TunelatheError, OSError) as error:
        raise ApiError(503, "The log cannot be reached, so the feedback was not recorded. Send it again.") from error
    return noted


def _read(body: bytes) -> _Feedback:
    given = validated(_Feedback, read_object(body))
    if (given.correction is None and given.good is None) or (given.correction is not None and given.good):
        raise ApiError(400, "Give either `correction`, with the right answer, or `good`, as true or false.")
    if not (given.correction is None or isinstance(given.correction, str) or _is_message(given.correction)):
        try:  # spelt as an answer in a data file would be, with each number as it was written
            given.correction = dump_json(DECODER.decode(body.decode("utf-8-sig"))["correction"])
        except (RowError, ValueError) as error:
            raise ApiError(400, f"The correction cannot be read: {error}.", param="correction") from None
    return given


def _is_message(value: Any) -> bool:
    """Whether an object is a message rather than a JSON answer, which may have a `role` or a `content` too."""
    if not (isinstance(value, dict) and value.keys() & _SAYING):
        return False
    return value.get("role") == "assistant" or value.keys() <= _MESSAGE_KEYS


async def _find(key: str, log: RequestLog) -> Json:
    """A reply's record. Another server may take a moment to write it, and no thread is held meanwhile."""
    for look in range(_LOOKS if segments_of(key) else 0):
        await asyncio.sleep(look * FLUSH_SECONDS)
        if logged := await run_in_threadpool(log.find, key):
            return logged
    raise ApiError(404, f"The log has no reply with the id {key!r:.100}.", param="id")


def _answer(given: _Feedback, logged: Json, served: LoadedVersion | None) -> Message | None:
    """The turn to train on, if the feedback gives one."""
    request = logged["request"]
    answer = given.correction
    if "messages" not in request:
        raise ApiError(400, "Feedback is for chat completions of text, and this id is not of one.", param="id")
    if given.good:
        if logged.get("finish_reason") not in ("stop", "tool_calls"):
            raise ApiError(400, "That reply was cut off, or the log does not have it whole. Send a `correction`.")
        if "other_replies" in logged:
            raise ApiError(400, "That request got several replies. Send the right one as a `correction`.")
        answer = logged["reply"]
    if answer is None:
        return None
    try:
        turns = TURNS.read([{"role": "assistant"} | (answer if isinstance(answer, dict) else {"content": answer})], "")
        if [turn["role"] for turn in turns] != ["assistant"]:
            raise RowError("a correction must be the assistant's message")
        earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in request["messages"]]
        conversation = ([*earlier, *turns], request["tools"], request["chat_template_kwargs"] or None)
        check_turns(conversation[0])
        if served is None or not _is_its_task(request, served):
            return turns[0]
        served.chat.renderer.refuse_control_tokens(*conversation)
        served.chat.renderer.turn(*conversation)
    except RowError as error:
        raise ApiError(400, f"This cannot be trained on: {error}.") from None
    if not served.labels:
        return turns[0]
    if _are_tags(turns[0], logged, served):
        return _as_tags(turns[0], served, allows_new=given.new_label)
    return turns[0] if given.new_label else _as_label(turns[0], served)


def _is_its_task(request: Json, served: LoadedVersion) -> bool:
    traffic = served.checkout.defaults.traffic
    return traffic is None or request.get("task", traffic.task) == traffic.task


def _are_tags(turn: Message, logged: Json, served: LoadedVersion) -> bool:
    """Whether the version's labels are tags. Its reply shows that, or else the correction does."""
    reply = ((logged.get("reply") or {}).get("content") or "").strip()
    if reply in served.labels:
        return False
    return tags_in(reply) is not None or tags_in(_content(turn, served)) is not None


def _as_tags(turn: Message, served: LoadedVersion, *, allows_new: bool) -> Message:
    """The turn, with its tags in their one spelling. Refuses one that is no list of the version's tags."""
    content = _content(turn, served)
    tags = tags_in(content)
    if tags is None or "tool_calls" in turn:
        message = f"{served.name} answers with tags. Give a JSON list of strings, which may be empty."
        raise ApiError(400, message, param="correction")
    for tag in tags:
        if not (allows_new or tag in served.labels):
            raise _unknown_label(tag, served)
    reasoning = turn["content"].rpartition(content)[0].lstrip()
    return turn | {"content": reasoning + tags_answer(tags)}


def _as_label(turn: Message, served: LoadedVersion) -> Message:
    """The turn, without any white space around its label. Refuses one whose answer is not a label of the version."""
    label = _content(turn, served)
    if label not in served.labels or "tool_calls" in turn:
        raise _unknown_label(label, served)
    return turn | {"content": turn["content"].strip()}


def _content(turn: Message, served: LoadedVersion) -> str:
    return served.chat.parser.parse_answer(turn["content"]).content.strip()


def _unknown_label(label: str, served: LoadedVersion) -> ApiError:
    labels = [name for name, is_shared in served.labels.items() if is_shared]
    message = f"{label!r:.100} is not a label of {served.name}."
    if nearest := difflib.get_close_matches(label[:100], labels, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    if len(labels) > _MOST_LABELS_NAMED:
        message += f" `error.labels` lists all {len(labels):,}."
    elif labels:
        message += f" Its labels are: {', '.join(labels)}."
    if len(labels) < len(served.labels):
        message += f" Those that fewer than {FEWEST_SHARING_ROWS} training rows have are not named."
    message += ' To teach it a new one, add `"new_label": true`.'
    return ApiError(400, message, param="correction", code="unknown_label", details={"labels": labels})
