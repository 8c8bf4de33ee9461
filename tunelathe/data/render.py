"""Renders each trained turn after exactly the prompt that serving would render, and refuses what a template loses."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tunelathe.data.example import UNTRAINED, Message, RowError
from tunelathe.models.template import (
    THINK,
    THINK_END,
    THINKING_SWITCHES,
    TOOL_LIST_KEYS,
    ChatTemplate,
    TemplateRefusal,
    reasoning_of,
)

ToolList = list[dict[str, Any]] | None
Options = dict[str, Any] | None

_MARK = "\ue000"


class Turn(NamedTuple):
    """What the model is given, and what it should write, up to and with its stop token."""

    prompt: str
    answer: str
    messages: list[Message]
    """The answer's own is the last."""
    options: Options = None
    """The chat_template_kwargs that the prompt was rendered with."""
    untrained: Sequence[tuple[int, int]] = ()
    """Spans of `answer` that are given and not learned."""


class Renderer:
    def __init__(self, template: ChatTemplate, stops: list[str], control_tokens: Iterable[str] = ()) -> None:
        self._template = template
        self._stop, self._any_stop = stops[0], re.compile("|".join(map(re.escape, stops)))
        # Reasoning is written with its tags, which some models count as control tokens.
        control = sorted({*stops, *(token for token in control_tokens if "think" not in token.lower())})
        self.control = re.compile("|".join(map(re.escape, control)))
        self._kept: set[tuple[str, ...]] = set()
        self._call_counts_kept = {0, 1}

    def spelt_control_token(self, text: str) -> str | None:
        return found[0] if (found := self.control.search(text)) else None

    def refuse_control_tokens(self, messages: list[Message], tools: ToolList, options: Options) -> None:
        texts = [turn["content"] if len(turn) == 2 else str(turn) for turn in messages]
        for text in (*texts, f"{tools}{options}") if tools or options else texts:
            if spelt := self.spelt_control_token(text):
                raise RowError(f"the text spells the control token {spelt}")

    def turn(self, messages: list[Message], tools: ToolList = None, options: Options = None) -> Turn:
        """The last turn, which is the assistant's, as it is trained."""
        reply = messages[-1]
        prompt = self._render(messages[:-1], tools, options, True)
        if (len(reply) > 2 or THINK_END in reply["content"]) and (reasoning := _reasoning(reply)):
            prompt, options = self._prompt_to_reason(messages, tools, options, prompt, reasoning)
        answer = self._answer(messages, tools, options, prompt)
        if len(reply.get("tool_calls", ())) not in self._call_counts_kept:
            self._check_every_call_kept(messages, tools, options, prompt)
        for call in reply.get("tool_calls", ()):
            if not all(_holds(answer, text) for text in (call["function"]["name"], *call["function"]["arguments"])):
                raise RowError("the chat template drops tool calls; use a model or a chat_template that has them")
        if reply["content"] not in answer or len(reply) > 2:
            parts = [*re.split("</?think>", reply["content"]), reasoning_of(reply)]
            if not all(_holds(answer, part) for part in parts):
                raise RowError("the chat template drops part of an answer, such as its reasoning")
        for turn in messages[:-1]:
            if turn["content"] not in prompt and not _holds(prompt, turn["content"].rpartition(THINK_END)[2]):
                raise RowError(f"the chat template drops a {turn['role']} turn")
        self._check_kept(messages[:-1], tools, options)
        untrained = self._untrained(messages, tools, options, prompt, answer) if UNTRAINED in reply else ()
        return Turn(prompt, answer, messages, options, untrained)

    def _prompt_to_reason(
        self, messages: list[Message], tools: ToolList, options: Options, prompt: str, reasoning: str
    ) -> tuple[str, Options]:
        """The prompt for an answer that reasons. A template whose thinking is off by default gets it switched on."""
        whole = self._render(messages, tools, options, False)
        is_shut = prompt.rstrip().endswith(THINK_END)
        if prompt.rstrip().endswith(THINK) or (
            not is_shut and whole.startswith(prompt) and _holds(whole[len(prompt) :], reasoning)
        ):
            return prompt, options
        for switch in THINKING_SWITCHES:
            switched = {switch: True} | (options or {})
            if (opened := self._render(messages[:-1], tools, switched, True)) != prompt:
                return opened, switched
        if is_shut:
            raise RowError("the answer holds reasoning, but its prompt has thinking switched off")
        return prompt, options

    def _answer(self, messages: list[Message], tools: ToolList, options: Options, prompt: str) -> str:
        whole = self._render(messages, tools, options, False)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._diverged(messages, tools, options, prompt, whole)
        if stop := self._any_stop.search(answer):
            return answer[: stop.end()]
        if "tool_calls" in messages[-1]:
            return answer + self._stop_after_calls(messages, tools, options, whole)
        return answer + self._stop

    def _untrained(
        self, messages: list[Message], tools: ToolList, options: Options, prompt: str, answer: str
    ) -> list[tuple[int, int]]:
        """The turn's untrained spans, moved from its text to the answer. A mark finds where the text begins."""
        reply = messages[-1]
        content, text = reply["content"], reply["content"].strip()
        mark = self._answer([*messages[:-1], reply | {"content": _MARK}], tools, options, prompt).find(_MARK)
        start = answer.find(text, mark if answer[mark:].lstrip().startswith(text) else 0)
        if start < 0:
            raise RowError("the chat template rewrites an answer of which only parts are trained")
        shift, end = start - content.index(text), start + len(text)
        return [(max(start, first + shift), min(end, last + shift)) for first, last in reply[UNTRAINED]]

    def _stop_after_calls(self, messages: list[Message], tools: ToolList, options: Options, whole: str) -> str:
        """Find the stop token that follows tool calls.

        A template that ends a turn by opening the next opens a tool's result with another token than a question.
        """
        with contextlib.suppress(RowError):
            answered = self._render([*messages, {"role": "tool", "content": _MARK}], tools, options, False)
            if answered.startswith(whole) and (stop := self._any_stop.match(answered[len(whole) :].lstrip())):
                return stop[0]
        return self._stop

    def _check_every_call_kept(self, messages: list[Message], tools: ToolList, options: Options, prompt: str) -> None:
        """Refuse a row if the template drops one of its calls.

        Calls of one function share their name and keys, so finding those does not show that each is there.
        """
        marked, marks = _with_marked_calls(messages[-1], 0)
        answer = self._answer([*messages[:-1], marked], tools, options, prompt)
        if not any(mark in answer for mark in marks):
            raise RowError("the chat template drops tool calls; use a model or a chat_template that has them")
        if not all(mark in answer for mark in marks):
            raise RowError("the chat template keeps only some of a turn's tool calls; give each a turn of its own")
        self._call_counts_kept.add(len(marks))

    @functools.cached_property
    def _opening(self) -> str:
        """What the model writes between the serving prompt and its answer, such as the name of a channel."""
        question = [{"role": "user", "content": "Question"}]
        with contextlib.suppress(RowError):
            prompt = self._render(question, None, None, True)
            whole = self._render([*question, {"role": "assistant", "content": _MARK}], None, None, False)
            lead = whole.rpartition(_MARK)[0]
            return lead[len(prompt) :] if lead.startswith(prompt) else ""
        return ""

    def _render(self, messages: list[Message], tools: ToolList, options: Options, prompt: bool) -> str:
        try:
            return self._template.render(messages, prompt=prompt, tools=tools, options=options)
        except TemplateRefusal as error:
            raise RowError(f"the chat template refuses it: {error}") from None

    def _diverged(self, messages: list[Message], tools: ToolList, options: Options, prompt: str, whole: str) -> str:
        """Find the answer where a finished turn does not extend the served prompt.

        The template writes a finished turn after another prompt than it serves, so a mark finds where it starts.
        """
        reply = messages[-1]
        marked = self._render([*messages[:-1], {"role": "assistant", "content": _MARK}], tools, options, False)
        lead, found, tail = marked.rpartition(_MARK)
        lead, is_open = lead.removesuffix(self._opening), prompt.rstrip().endswith(THINK)
        if THINK_END in reply["content"] and "tool_calls" not in reply and _reasoning(reply):
            answer: str = reply["content"] + tail
        elif found and whole.startswith(lead):
            answer = whole[len(lead) :]
        elif whole.startswith(opening := prompt.rstrip().removesuffix(THINK)):
            answer = whole[len(opening) :]
        else:
            raise RowError("the chat template renders the answer after another prompt than serving would")
        if not is_open:
            return answer
        if THINK_END in answer:
            return answer.lstrip().removeprefix(THINK).lstrip("\n")
        # Such a template reads no reasoning, but its model writes it before the tag that closes the prompt's.
        return f"{reasoning}\n{THINK_END}\n\n{answer}" if (reasoning := _reasoning(reply)) else THINK_END + answer

    def _check_kept(self, messages: list[Message], tools: ToolList, options: Options) -> None:
        """Refuse a row if the template drops one of its turns.

        A short text can be in a prompt by chance, so each order of roles is tried once with unmistakable ones.
        """
        kinds = (
            *["call" * len(turn.get("tool_calls", ())) or turn["role"] for turn in messages],
            "tools" * bool(tools),
            *(options or ()),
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
                marked.append(_without(turn, *TOOL_LIST_KEYS) | {"content": mark})
        if tools:
            marks["marktoolkram"] = "the list of tools"
            tools = [*tools, tools[0] | {"function": tools[0]["function"] | {"name": "marktoolkram"}}]
        prompt = self._render(marked, tools, options, True)
        if lost := next((what for mark, what in marks.items() if mark not in prompt), None):
            raise RowError(f"the chat template drops {lost}")
        self._kept.add(kinds)


def _reasoning(reply: Message) -> str:
    """A turn's reasoning, whether it has a key of its own or stands in a think block in the text."""
    inline, closed, _ = reply["content"].partition(THINK_END)
    return reasoning_of(reply) or (inline.rpartition(THINK)[2].strip() if closed else "")


def _holds(rendering: str, text: str) -> bool:
    """Whether a rendering holds a text. Templates may trim a text, or write it as a JSON string."""
    return text.strip() in rendering or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendering


def _without(turn: Message, *keys: str) -> Message:
    return {key: value for key, value in turn.items() if key not in keys}


def _with_marked_calls(turn: Message, number: int) -> tuple[Message, list[str]]:
    marks = [f"mark{number}x{place}kram" for place in range(len(turn["tool_calls"]))]
    pairs = zip(turn["tool_calls"], marks, strict=True)
    calls = [call | {"function": call["function"] | {"arguments": {mark: mark}}} for call, mark in pairs]
    return _without(turn, "function_calls") | {"tool_calls": calls}, marks
