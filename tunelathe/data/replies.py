"""Parses a model's reply into reasoning, content and tool calls. Metrics, `chat` and the Python API all read it here.

What a template puts around an answer is learned by rendering marked answers just as training would. Where that misreads
them, a model's own schema for transformers' response parsing is used, if it reads those marked answers rightly.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tunelathe.data.call_syntax import CALL_ID, MARKED_ARGUMENTS, NAME, Call, CallSyntax, learn_call_syntax
from tunelathe.data.example import RowError
from tunelathe.data.render import Renderer, Turn
from tunelathe.models.template import THINK, THINK_END, ChatTemplate, reasoning_of
from tunelathe.models.tokenizer import Tokenizer

ToolList = Sequence[Mapping[str, Any]] | None
_Parts = tuple[str, str, list[Call]]
"""A reply's reasoning, content and calls."""

_TEXT, _THOUGHT = "markanswer", "markthought"
_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])[^<>\[\]]*\Z")
_MARKED_JSON = re.compile(rf'\{{\s*"{next(iter(MARKED_ARGUMENTS))}"')
_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}


class ParsedReply(str):
    """A reply's text without its reasoning and the template's own marks. Tool calls stand in it as written."""

    reasoning: str = ""
    content: str = ""
    """The text without the tool calls."""
    tool_calls: Sequence[dict[str, Any]] = ()
    """Each is {"type": "function", "function": {"name": ..., "arguments": {...}}}."""
    raw: str = ""
    """All that the model wrote, but for its stop token."""

    @property
    def calls(self) -> list[Call]:
        return [call["function"] for call in self.tool_calls]


@dataclass(frozen=True)
class CallFrame:
    """A template's own text around the name of a call, up to where its arguments begin."""

    before_name: str
    after_name: str

    @property
    def name_end(self) -> str:
        """What shows that a name is over. It stops short of a tag, which may be a token that no grammar can spell."""
        return "".join(re.findall(r"\A(?:\n|[^\w\s<\[]+)", self.after_name))

    def before_arguments(self, name: str) -> str:
        return self.before_name + name + self.after_name.replace(NAME, name)


class ReplyParser:
    def __init__(self, template: ChatTemplate, stops: list[str], schema: dict[str, Any] | None = None) -> None:
        self._renderer, self._stops = Renderer(template, stops), stops
        self._has_think_tags = THINK_END in template.source
        self._blocks = [*self._own_reasoning_block(), (THINK, THINK_END)]
        """The opening and the closing of each kind of reasoning block. Data brings think tags to any template."""
        self._leads: list[str] = []
        self._tails: list[str] = []
        self._find_text_marks()
        self._schema: dict[str, Any] | None = None
        # The schema comes second, since it needs transformers, which a server otherwise does without.
        if schema and not self._is_read_by(self._parts) and self._is_read_by(functools.partial(_by_schema, schema)):
            self._schema = schema

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer.template, tokenizer.stops, tokenizer.response_template)

    @functools.cached_property
    def syntax(self) -> CallSyntax | None:
        """How the template writes tool calls, if that could be learned."""
        both = self._marked(_TEXT, MARKED_ARGUMENTS)
        after_text = self._split(self.without_stop(both.answer), both.prompt)[1].partition(_TEXT)[2] if both else ""
        return learn_call_syntax(self._written_calls, after_text)

    @functools.cached_property
    def reads_calls(self) -> bool:
        """Whether a call that is trained can be read back."""
        turn = self._marked("", MARKED_ARGUMENTS)
        return bool(turn and self.parse(self.without_stop(turn.answer), turn.prompt, [_TOOL]).tool_calls)

    @property
    def needs_transformers(self) -> bool:
        return self._schema is not None

    @property
    def writes_types(self) -> bool:
        return self.syntax is None or self.syntax.writes_types

    def parse(self, text: str, prompt: str = "", tools: ToolList = None) -> ParsedReply:
        """Split a reply into reasoning, content and tool calls.

        `prompt` may have opened a reasoning block, and `tools` give types to arguments that are written bare.
        """
        reasoning, rest = self._split(text, prompt)
        content, calls = rest, list[Call]()
        if self._schema:
            with contextlib.suppress(ValueError):  # a malformed call stays text
                reasoning, content, calls = _by_schema(self._schema, text, prompt, tools)
        elif self.syntax and (tools or not self.syntax.is_unmarked):
            functions = [tool.get("function", tool) for tool in tools or ()]
            content, calls = self.syntax.read(rest, {each.get("name"): each.get("parameters") for each in functions})
        reply = ParsedReply(rest)
        reply.raw, reply.reasoning, reply.content = text, reasoning, content.strip() if calls else rest
        reply.tool_calls = [{"type": "function", "function": call} for call in calls]
        return reply

    def parse_answer(self, text: str, tools: ToolList = None) -> ParsedReply:
        """Parse an answer as a data set writes it, which may hold a think block, or only the end of one."""
        return self.parse(text, THINK if self._has_think_tags and THINK_END in text else "", tools)

    def answer_lead(self, prompt: str) -> str:
        """What the template writes between a prompt and an answer's first word, if the answer has no reasoning."""
        turn = self._marked(_TEXT)
        return self._after(prompt, turn.answer.partition(_TEXT)[0] if turn else "")

    def call_frame(self, prompt: str, earlier: Sequence[Call] = ()) -> CallFrame:
        """How an answer goes on to a call, after the `earlier` ones. Without a syntax, it is a `plain_call`."""
        if not self.reads_calls:
            return CallFrame(self.answer_lead(prompt), "\n")
        marked = {"name": NAME, "arguments": MARKED_ARGUMENTS}
        turn = self._answer("", [*earlier, marked]) or self._answer("", [marked])  # some take one call at a time
        assert turn
        before, _, after = turn.answer.partition(NAME)
        arguments = _MARKED_JSON.search(after)
        return CallFrame(self._after(prompt, before), after[: arguments.start()] if arguments else "\n")

    def with_calls(self, reply: ParsedReply, calls: Sequence[Call]) -> ParsedReply:
        """A reply with other calls. With none, those that it had stay in it as text."""
        turn = self._answer("", calls) if calls else None
        if turn:
            spelt = self._split(self.without_stop(turn.answer), turn.prompt)[1]
        else:
            spelt = "\n".join(map(plain_call, calls))
        changed = ParsedReply("\n".join(filter(None, [reply.content, spelt])) if calls else reply)
        changed.raw = reply.raw
        changed.reasoning = reply.reasoning
        changed.content = reply.content if calls else str(reply)
        changed.tool_calls = [{"type": "function", "function": call} for call in calls]
        return changed

    def _after(self, prompt: str, start: str) -> str:
        """An answer's start, less what a request's options have put into the prompt, and past any reasoning."""
        shared = next(size for size in range(len(start), -1, -1) if prompt.endswith(start[:size]))
        rest = start[shared:] if start[:shared].strip() else start
        for opening, closing in self._blocks:
            if prompt.rstrip().endswith(opening) and closing not in rest:
                return closing + rest
        return rest

    def so_far(self, text: str, prompt: str) -> tuple[str, str]:
        """The reasoning and the text of a reply that is still being written, less what may become a template's mark."""
        while held := max((len(start) for start in self._mark_starts if text.endswith(start)), default=0):
            text = text[:-held]
        reasoning, rest = self._split(text, prompt)
        return reasoning, rest.rstrip()

    def content_so_far(self, text: str, prompt: str, tools: ToolList) -> tuple[str, str]:
        """Like `so_far`, but the text ends where a tool call may begin."""
        reasoning, rest = self.so_far(text, prompt)
        if self.syntax and (tools or not self.syntax.is_unmarked):
            return reasoning, self.syntax.before_calls(rest).rstrip()
        return reasoning, "" if self._schema and tools else rest

    @functools.cached_property
    def _mark_starts(self) -> set[str]:
        marks = [mark.strip() for mark in (*sum(self._blocks, ()), *self._leads, *self._tails)]
        return {mark[:size] for mark in marks for size in range(1, len(mark))}

    def without_stop(self, answer: str) -> str:
        return next((answer.removesuffix(stop) for stop in self._stops if answer.endswith(stop)), answer)

    def _split(self, text: str, prompt: str) -> tuple[str, str]:
        """The reasoning, and the rest without the marks around it. A block that never closes is all reasoning."""
        thoughts: list[str] = []
        for opening, closing in self._blocks:
            if text.lstrip().startswith(opening) or (not thoughts and prompt.rstrip().endswith(opening)):
                thought, _, text = text.lstrip().removeprefix(opening).partition(closing)
                thoughts.append(thought.strip())
                text = text.lstrip("\n")
            if (opening, closing) == self._blocks[0]:
                text = self._without_lead(text)
        tail = next((tail for tail in self._tails if text.rstrip().endswith(tail.strip())), None)
        if tail is not None:
            text = text.removesuffix(tail) if text.endswith(tail) else text.rstrip().removesuffix(tail.strip())
        return "\n".join(filter(None, thoughts)), text

    def _without_lead(self, text: str) -> str:
        for lead in self._leads:
            if text.startswith(lead):
                return text.removeprefix(lead)
            if lead.strip() and text.lstrip().startswith(lead.strip()):
                return text.lstrip().removeprefix(lead.strip())
        return text

    def _marked(self, content: str, *arguments: dict[str, Any], **more: str) -> Turn | None:
        """An answer with a call for each mapping of arguments, as it is trained. None if it cannot be."""
        return self._answer(content, [{"name": NAME, "arguments": each} for each in arguments], **more)

    def _answer(self, content: str, functions: Sequence[Call], **more: str) -> Turn | None:
        calls = [
            {"id": f"{CALL_ID}{number}", "type": "function", "function": function}
            for number, function in enumerate(functions)
        ]
        answer = {"role": "assistant", "content": content} | more | ({"tool_calls": calls} if calls else {})
        with contextlib.suppress(RowError):
            return self._renderer.turn([{"role": "user", "content": "Question"}, answer], [_TOOL] if calls else None)
        return None

    def _written_calls(self, *arguments: dict[str, Any]) -> str:
        if (turn := self._marked("", *arguments)) is None:
            raise RowError("the chat template does not write these calls")
        return self._split(self.without_stop(turn.answer), turn.prompt)[1]

    def _own_reasoning_block(self) -> list[tuple[str, str]]:
        """Find the marks that the template puts around reasoning.

        Some templates write reasoning only before a tool call.
        """
        for content, arguments in ((_TEXT, ()), ("", (MARKED_ARGUMENTS,))):
            plain, reasoned = self._marked(content, *arguments), self._marked(content, *arguments, reasoning=_THOUGHT)
            if plain and reasoned:
                opening, _, after = reasoned.answer.partition(_THOUGHT)
                if not opening.strip() and (tag := _LAST_TAG.search(reasoned.prompt)):
                    opening = tag[0]
                closing = after.removesuffix(plain.answer).partition(_TEXT)[0].strip() or after.partition(_TEXT)[0]
                if opening.strip() and closing.strip():
                    return [(opening.strip(), closing.strip())]
        return []

    def _find_text_marks(self) -> None:
        """What stands before and after an answer's text, alone and beside a call."""
        leads, tails = [], []
        for turn in filter(None, (self._marked(_TEXT), self._marked(_TEXT, MARKED_ARGUMENTS))):
            lead, found, tail = self._split(self.without_stop(turn.answer), turn.prompt)[1].partition(_TEXT)
            leads += [lead] if found and lead and NAME not in lead else []
            tails += [tail] if tail.strip() and NAME not in tail else []
        self._leads, self._tails = (sorted(set(marks), key=lambda mark: (-len(mark), mark)) for marks in (leads, tails))

    def _parts(self, text: str, prompt: str, tools: ToolList) -> _Parts:
        reply = self.parse(text, prompt, tools)
        return reply.reasoning, reply.content.strip(), reply.calls

    def _is_read_by(self, read: Callable[[str, str, ToolList], _Parts]) -> bool:
        """Whether marked answers are read rightly. A schema can be older than the template beside it."""
        call = {"name": NAME, "arguments": MARKED_ARGUMENTS}
        expected = [
            (self._marked(_TEXT), ("", _TEXT, [])),
            (self._marked(_TEXT, reasoning=_THOUGHT), (_THOUGHT, _TEXT, [])),
            (self._marked("", MARKED_ARGUMENTS), ("", "", [call])),
        ]
        try:
            return all(
                read(self.without_stop(turn.answer), turn.prompt, [_TOOL]) == parts for turn, parts in expected if turn
            )
        except ValueError:
            return False


def plain_call(call: Call) -> str:
    """A call as text, for a template that writes none."""
    return f"{call['name']}\n{json.dumps(call['arguments'], ensure_ascii=False)}"


def _by_schema(schema: dict[str, Any], text: str, prompt: str, tools: ToolList) -> _Parts:
    from transformers.utils.chat_parsing import parse_response

    try:
        message = parse_response(text, schema, prefix=prompt, tools=[dict(tool) for tool in tools or ()])
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [{"name": each["name"], "arguments": each["arguments"]} for each in functions]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("the reply does not fit the schema") from error
    return reasoning_of(message).strip(), str(message.get("content") or "").strip(), calls
