"""Records a correction or an approval of a logged reply, once it is sure that training could learn from it."""

from typing import Any

from pydantic import BaseModel

from tunelathe.data.example import Message, RowError
from tunelathe.data.turns import check_turns
from tunelathe.engines.chat import Chat
from tunelathe.errors import TunelatheError
from tunelathe.serve.errors import ApiError
from tunelathe.serve.jobs import TURNS, read_object, validated
from tunelathe.serve.request_log import RequestLog


class _Feedback(BaseModel, strict=True, extra="forbid"):
    id: str
    correction: str | dict[str, Any] | None = None
    """The right answer: its text, or a message, which may hold tool calls and reasoning."""
    good: bool | None = None


def record_feedback(body: bytes, log: RequestLog, chat: Chat) -> dict[str, str]:
    """Store one piece of feedback. Returns the reply's `id`, its `model`, and the feedback's `kind`."""
    given = validated(_Feedback, read_object(body))
    if (given.correction is None and given.good is None) or (given.correction is not None and given.good):
        raise ApiError(400, "Give either `correction`, with the right answer, or `good`, as true or false.")
    try:
        if (logged := log.find(given.id)) is None:
            raise ApiError(404, f"The log has no reply with the id {given.id!r:.100}.", param="id")
        kind = "corrected" if given.correction is not None else "good" if given.good else "bad"
        noted = {"id": given.id, "model": logged["model"], "kind": kind}
        log.add_feedback(noted | {"request": logged["request"], "answer": _answer(given, logged, chat)})
    except (TunelatheError, OSError) as error:
        raise ApiError(503, "The log cannot be reached, so the feedback was not recorded. Send it again.") from error
    return noted


def _answer(given: _Feedback, logged: dict[str, Any], chat: Chat) -> Message | None:
    """The turn to train on, if the feedback gives one."""
    request, answer = logged["request"], given.correction
    if "messages" not in request:
        raise ApiError(400, "Feedback is for chat completions, and this id is a text completion's.", param="id")
    if given.good:
        if logged.get("finish_reason") not in ("stop", "tool_calls"):
            raise ApiError(400, "That reply was cut off, or came from the engine's own route. Send a `correction`.")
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
        chat.renderer.refuse_control_tokens(*conversation)
        chat.renderer.turn(*conversation)
    except RowError as error:
        raise ApiError(400, f"This cannot be trained on: {error}.") from None
    return turns[0]
