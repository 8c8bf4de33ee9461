"""Spells an outcome as /v1/responses does: a list of items, which a stream opens, fills and closes."""

import itertools

from tunelathe.serve.bodies import Json, event_line
from tunelathe.serve.outcome import Choice, Outcome
from tunelathe.serve.request_log import Entry
from tunelathe.serve.spellings import Spelling

_PART_TYPES = {"reasoning_content": "reasoning_text", "content": "output_text"}
"""By the key of a chat message, the type of the part that holds its text."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseSpelling(Spelling):
    id_prefix = "resp"

    def __init__(self, entry: Entry, model: str, marks: Json) -> None:
        super().__init__(entry, model, marks)
        self._numbers = itertools.count()
        self._opened: list[str] = []
        """The keys whose items the stream has had, in their order."""

    def whole(self, outcome: Outcome) -> Json:
        (choice,) = outcome.choices
        texts = [self._text_item(key, choice) for key in self._text_keys(choice)]
        calls = [_call_item(call) for call in choice.message.get("tool_calls", ())]
        usage = {
            "input_tokens": outcome.prompt_tokens,
            "output_tokens": choice.tokens,
            "total_tokens": outcome.prompt_tokens + choice.tokens,
        }
        response = self._response("completed") | {"output": texts + calls, "usage": usage} | outcome.decision
        if reason := _INCOMPLETE.get(choice.finish_reason):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def growth(self, index: int, reasoning: str, content: str) -> bytes:
        events = b"" if self._sent else self._event("created", response=self._response("in_progress"))
        for key, text in self._unsent(index, reasoning, content).items():
            events += self._open(key)
            events += self._event(f"{_PART_TYPES[key]}.delta", **self._place(key), delta=text, logprobs=[])
        return events

    def ending(self, outcome: Outcome) -> bytes:
        (choice,) = outcome.choices
        events = self._last_growth(0, choice)
        for key in self._text_keys(choice):
            events += self._open(key)
        response = self.whole(outcome)
        for at, item in enumerate(response["output"]):
            events += self._call_events(at, item) if item["type"] == "function_call" else self._text_ends(at, item)
            events += self._event("output_item.done", output_index=at, item=item)
        return events + self._event(response["status"], response=response, **outcome.decision)

    def _response(self, status: str) -> Json:
        asked = self._request
        choice = asked.get("tool_choice", "auto")
        return {
            "id": self._entry.id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "tools": list(map(_flat, asked.get("tools") or ())),
            "tool_choice": choice if isinstance(choice, str) else _flat(choice),
            "parallel_tool_calls": asked.get("parallel_tool_calls", True),
        } | self._marks

    def _text_keys(self, choice: Choice) -> list[str]:
        """The keys of a message that are items. A reply with no call has its text, even if that is empty."""
        message = choice.message
        keys = [key for key in _PART_TYPES if message.get(key) or (key == "content" and "tool_calls" not in message)]
        return list(dict.fromkeys([*self._opened, *keys]))

    def _text_item(self, key: str, finished: Choice | None) -> Json:
        status = "in_progress" if finished is None else "completed"
        item = {"id": self._item_id(key), "status": status, "content": [_part(key, finished)] if finished else []}
        return item | (
            {"type": "message", "role": "assistant"} if key == "content" else {"type": "reasoning", "summary": []}
        )

    def _item_id(self, key: str) -> str:
        return f"{'msg' if key == 'content' else 'rs'}_{self._entry.id.rpartition('-')[2]}"

    def _place(self, key: str) -> Json:
        return {"item_id": self._item_id(key), "output_index": self._opened.index(key), "content_index": 0}

    def _open(self, key: str) -> bytes:
        if key in self._opened:
            return b""
        self._opened.append(key)
        added = self._event("output_item.added", output_index=len(self._opened) - 1, item=self._text_item(key, None))
        return added + self._event("content_part.added", **self._place(key), part=_part(key, None))

    def _text_ends(self, at: int, item: Json) -> bytes:
        (part,) = item["content"]
        place = self._place(self._opened[at])
        done = self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=part.get("logprobs", []))
        return done + self._event("content_part.done", **place, part=part)

    def _call_events(self, at: int, item: Json) -> bytes:
        place = {"item_id": item["id"], "output_index": at}
        return (
            self._event("output_item.added", output_index=at, item=item | {"arguments": "", "status": "in_progress"})
            + self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            + self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
        )

    def _event(self, kind: str, **fields: object) -> bytes:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields
        return f"event: response.{kind}\n".encode() + event_line(event)


def _part(key: str, finished: Choice | None) -> Json:
    part: Json = {"type": _PART_TYPES[key], "text": (finished and finished.message.get(key)) or ""}
    if key == "content":
        part["annotations"] = []
        if finished and finished.logprobs is not None:
            part["logprobs"] = finished.logprobs
    return part


def _call_item(call: Json) -> Json:
    item = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
    return item | dict(call["function"])


def _flat(tool: Json) -> Json:
    return {"type": "function", **tool["function"]}
