"""Renders each trained turn after exactly the prompt that serving would render, and refuses what a template loses."""

import contextlib
import functools
import json
import re
from typing import Any, NamedTuple

from tunelathe.data.example import Message, RowError
from tunelathe.data.turns import REASONING_KEYS
from tunelathe.models.template import ChatTemplate, TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer

Tools = list[dict[str, Any]] | None

_MARK = "\ue000"
_THOUGHT_END = "</think>"


class Turn(NamedTuple):
    """What the model is given, and what it should write, up to and with its stop token."""

    prompt: str
    answer: str
    messages: list[Message]
    """The answer's own is the last."""


class Renderer:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._template = tokenizer.template
        stops = list(filter(None, map(tokenizer.backend.id_to_token, tokenizer.stop_ids)))
        self._stop, self._any_stop = stops[0], re.compile("|".join(map(re.escape, stops)))
        # Reasoning is written with its tags, which some models count as control tokens.
        control = sorted({*stops, *(t for t in tokenizer.control_tokens.values() if "think" not in t.lower())})
        self._control = re.compile("|".join(map(re.escape, control)))
        self._kept: set[tuple[str, ...]] = set()
        self._call_counts_kept = {0, 1}

    def spelt_control_token(self, text: str) -> str | None:
        return found[0] if (found := self._control.search(text)) else None

    def turns(self, messages: list[Message], tools: Tools, start: int) -> list[Turn]:
        """One for each trained assistant turn from `start` on."""
        for text in [turn["content"] if len(turn) == 2 else str(turn) for turn in messages] + [str(tools or "")]:
            if spelt := self.spelt_control_token(text):
                raise RowError(f"the text spells the control token {spelt}")
        return [
            self._turn(messages[: index + 1], tools)
            for index in range(start, len(messages))
            if messages[index]["role"] == "assistant" and "weight" not in messages[index]
        ]

    def _turn(self, messages: list[Message], tools: Tools) -> Turn:
        reply = messages[-1]
        prompt = self._render(messages[:-1], tools, True)
        answer = self._answer(messages, tools, prompt)
        if len(reply.get("tool_calls", ())) not in self._call_counts_kept:
            self._check_every_call_kept(messages, tools, prompt)
        for call in reply.get("tool_calls", ()):
            if not all(_holds(answer, text) for text in (call["function"]["name"], *call["function"]["arguments"])):
                raise RowError("the chat template drops tool calls; use a model or a chat_template that has them")
        if reply["content"] not in answer or len(reply) > 2:
            parts = [*re.split("</?think>", reply["content"]), *(reply.get(key, "") for key in REASONING_KEYS)]
            if not all(_holds(answer, part) for part in parts):
                raise RowError("the chat template drops part of an answer, such as its reasoning")
        for turn in messages[:-1]:
            if turn["content"] not in prompt and not _holds(prompt, turn["content"].rpartition(_THOUGHT_END)[2]):
                raise RowError(f"the chat template drops a {turn['role']} turn")
        self._check_kept(messages[:-1], tools)
        return Turn(prompt, answer, messages)

    def _answer(self, messages: list[Message], tools: Tools, prompt: str) -> str:
        whole = self._render(messages, tools, False)
        answer = whole[len(prompt) :] if whole.startswith(prompt) else self._diverged(messages, tools, prompt, whole)
        if stop := self._any_stop.search(answer):
            return answer[: stop.end()]
        return answer + (self._stop_after_calls(messages, tools, whole) if "tool_calls" in messages[-1] else self._stop)

    def _stop_after_calls(self, messages: list[Message], tools: Tools, whole: str) -> str:
        """A template that ends a turn by opening the next opens a tool's result with another token than a question."""
        with contextlib.suppress(RowError):
            answered = self._render([*messages, {"role": "tool", "content": _MARK}], tools, False)
            if answered.startswith(whole) and (stop := self._any_stop.match(answered[len(whole) :].lstrip())):
                return stop[0]
        return self._stop

    def _check_every_call_kept(self, messages: list[Message], tools: Tools, prompt: str) -> None:
        """Calls of one function share their name and keys, so finding those does not show that each is there."""
        marked, marks = _with_marked_calls(messages[-1], 0)
        answer = self._answer([*messages[:-1], marked], tools, prompt)
        if not all(mark in answer for mark in marks):
            raise RowError("the chat template keeps only some of a turn's tool calls; give each a turn of its own")
        self._call_counts_kept.add(len(marks))

    @functools.cached_property
    def _opening(self) -> str:
        """What the model writes between the serving prompt and its answer, such as the name of a channel."""
        question = [{"role": "user", "content": "Question"}]
        with contextlib.suppress(RowError):
            prompt = self._render(question, None, True)
            lead = self._render([*question, {"role": "assistant", "content": _MARK}], None, False).rpartition(_MARK)[0]
            return lead[len(prompt) :] if lead.startswith(prompt) else ""
        return ""

    def _render(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        return render(self._template, messages, tools, prompt)

    def _diverged(self, messages: list[Message], tools: Tools, prompt: str, whole: str) -> str:
        """The template writes a finished turn after another prompt than it serves, so a mark finds where it starts."""
        marked = self._render([*messages[:-1], {"role": "assistant", "content": _MARK}], tools, False)
        lead, found, tail = marked.rpartition(_MARK)
        lead = lead.removesuffix(self._opening)
        content: str = messages[-1]["content"]
        if _THOUGHT_END in content and len(messages[-1]) == 2:
            answer = content + tail
        elif found and whole.startswith(lead):
            answer = whole[len(lead) :]
        elif whole.startswith(opening := prompt.rstrip().removesuffix("<think>")):
            answer = whole[len(opening) :]
        else:
            raise RowError("the chat template renders the answer after another prompt than serving would")
        if not prompt.rstrip().endswith("<think>"):
            return answer
        return answer.removeprefix("<think>").lstrip("\n") if _THOUGHT_END in answer else _THOUGHT_END + answer

    def _check_kept(self, messages: list[Message], tools: Tools) -> None:
        """A short text can be in a prompt by chance, so each order of roles is tried once with unmistakable ones."""
        kinds = (
            *["call" * len(turn.get("tool_calls", ())) or turn["role"] for turn in messages],
            "tools" * bool(tools),
        )
        if kinds in self._kept:
            return
        marked: list[Message] = []
        marks: dict[str, str] = {}
        for number, turn in enumerate(messages):
            if "tool_calls" in turn:
                calling, own = _with_marked_calls(turn, number)
                marks |= dict.fromkeys(own, "tool calls")
                marked.append(calling)
            else:
                mark = f"mark{number}kram"
                marks[mark] = f"a {turn['role']} turn"
                marked.append(turn | {"content": mark})
        if tools:
            marks["marktoolkram"] = "the list of tools"
            tools = [*tools, tools[0] | {"function": tools[0]["function"] | {"name": "marktoolkram"}}]
        prompt = self._render(marked, tools, True)
        if lost := next((what for mark, what in marks.items() if mark not in prompt), None):
            raise RowError(f"the chat template drops {lost}")
        self._kept.add(kinds)


def render(template: ChatTemplate, messages: list[Message], tools: Tools, prompt: bool) -> str:
    """Most templates want a call's arguments as an object. Those that want JSON text fail, or print Python."""
    calls = [call for turn in messages for call in turn.get("tool_calls", ())]
    try:
        try:
            text = template.render(messages, prompt=prompt, tools=tools)
            if not any((arguments := call["function"]["arguments"]) and str(arguments) in text for call in calls):
                return text
        except TemplateRefusal:
            if not calls:
                raise
        return template.render(list(map(_with_text_arguments, messages)), prompt=prompt, tools=tools)
    except TemplateRefusal as error:
        raise RowError(f"the chat template refuses it: {error}") from None


def _holds(rendering: str, text: str) -> bool:
    """Templates may trim a text, or write it as a JSON string."""
    return text.strip() in rendering or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendering


def _with_marked_calls(turn: Message, number: int) -> tuple[Message, list[str]]:
    marks = [f"mark{number}x{place}kram" for place in range(len(turn["tool_calls"]))]
    pairs = zip(turn["tool_calls"], marks, strict=True)
    calls = [call | {"function": call["function"] | {"arguments": {mark: mark}}} for call, mark in pairs]
    return turn | {"tool_calls": calls}, marks


def _with_text_arguments(turn: Message) -> Message:
    def spelt(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": spelt(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn
