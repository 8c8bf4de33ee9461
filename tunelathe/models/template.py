"""Renders a chat template as transformers does, without importing it and with a date that never moves.

Templates disagree on where a conversation keeps its text, tools and reasoning, so each is asked with marked turns, and
then given conversations in the spelling that it reads.
"""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tunelathe.errors import InputError

# The date that Llama 3's templates fall back on. Today's would change token ids, and so keys, every night.
_FIXED_DATE = datetime.datetime(2024, 7, 26)

PLAIN_TEMPLATE = """\
{%- if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""
"""For a model with none. It needs no new token: a reply ends with the EOS that the model already knows."""

THINK, THINK_END = "<think>", "</think>"
THINKING_SWITCHES = ("enable_thinking", "thinking")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TOOL_LIST_KEYS = ("tools", "functions")
"""Where Phi-4-mini's and Olmo 3's system turns list tools, as JSON text."""

Turns = Sequence[Mapping[str, Any]]

_MARK = "mark0kram"


class TemplateRefusal(Exception):
    """The template cannot render one conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """Passes over `{% generation %}` marks: trained spans are found by comparing renderings instead."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_FIXED_DATE.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Set model.chat_template."
            ) from error

    def render(
        self, messages: Turns, *, prompt: bool, tools: Turns | None = None, options: Mapping[str, Any] | None = None
    ) -> str:
        """Render a conversation.

        With `prompt`, the text ends where the assistant's reply begins. `options` are chat_template_kwargs.
        """
        turns, tools = self.respell(messages, tools)
        calls = [call for turn in turns for call in turn.get("tool_calls") or ()]
        # Most templates want a call's arguments as an object. Those that want JSON text fail, or print Python.
        try:
            text = self._run(turns, prompt, tools, options)
            if not any((arguments := _arguments(call)) and str(arguments) in text for call in calls):
                return text
        except TemplateRefusal:
            if not calls:
                raise
        return self._run(list(map(with_text_arguments, turns)), prompt, tools, options)

    def respell(self, messages: Turns, tools: Turns | None) -> tuple[Turns, Turns | None]:
        """A conversation's turns and tools, as this template reads them."""
        if tools:
            messages, tools = self._place_tools(messages, tools)
        if self._doubles_think_blocks:
            messages = list(map(_with_reasoning_apart, messages))
        turns = [turn if len(turn) == 2 else _with_reasoning_keys(turn) for turn in messages]
        return list(map(_with_parts, turns)) if self._wants_parts else turns, tools

    def _run(self, messages: Turns, prompt: bool, tools: Turns | None, options: Mapping[str, Any] | None) -> str:
        values = {"documents": None, **(options or {}), "messages": messages, "add_generation_prompt": prompt}
        values["tools"] = tools or None
        try:
            return self._template.render(values)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise TemplateRefusal(str(error)) from error

    def _shows_mark(self, messages: Turns, tools: Turns | None = None) -> bool:
        try:
            return _MARK in self._run(messages, True, tools, None)
        except TemplateRefusal:
            return False

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Whether it reads a turn's text only from a list of parts, as some templates for images do."""
        turn = {"role": "user", "content": _MARK}
        return not self._shows_mark([turn]) and self._shows_mark([_with_parts(turn)])

    @functools.cached_property
    def _doubles_think_blocks(self) -> bool:
        """Whether it writes a think block of its own before one that stands in an answer's text."""
        turns = [{"role": "user", "content": _MARK}, {"role": "assistant", "content": f"{THINK}So{THINK_END}Answer"}]
        try:
            return self._run(turns, False, None, None).rpartition(_MARK)[2].count(THINK_END) > 1
        except TemplateRefusal:
            return False

    @functools.cached_property
    def _tool_places(self) -> list[str | None]:
        """Where it reads the list of tools: under keys of the system turn, or from its `tools` argument (None)."""
        system, question = {"role": "system", "content": "System"}, {"role": "user", "content": "Question"}
        keys: list[str | None] = [key for key in TOOL_LIST_KEYS if self._shows_mark([system | {key: _MARK}, question])]
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": parameters}}
        return [None, *keys] if not keys or self._shows_mark([system, question], [tool]) else keys

    def _place_tools(self, messages: Turns, tools: Turns) -> tuple[Turns, Turns | None]:
        """Put the tools where the template reads them.

        Tools stay where the row lists them if the template looks there, and else go to where it does.
        """
        if any(key in turn for key in self._tool_places if key for turn in messages):
            return messages, None
        if (key := self._tool_places[0]) is None:
            return messages, tools
        has_system = bool(messages) and messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": ""}
        listed = _to_json([tool.get("function", tool) for tool in tools])
        return [{**system, key: listed}, *messages[has_system:]], None


def joined_templates(default: str, tool_use: str) -> str:
    """One template that chooses between two named ones as transformers does, since an engine's format holds one."""
    # The empty expressions keep the white space at each template's end, of which Jinja drops one newline.
    first, second = (source.removesuffix("\n") + "{{ '' }}" for source in (tool_use, default))
    return "{% if tools %}\n" + first + "{% else %}\n" + second + "{% endif %}"


def reasoning_of(turn: Mapping[str, Any]) -> str:
    return next((str(turn[key]) for key in REASONING_KEYS if turn.get(key)), "")


def _with_reasoning_keys(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**dict.fromkeys(REASONING_KEYS, reasoning), **turn} if (reasoning := reasoning_of(turn)) else turn


def _with_reasoning_apart(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    thought, closed, text = str(turn.get("content")).partition(THINK_END)
    if not closed or turn["role"] != "assistant" or reasoning_of(turn):
        return turn
    return {**turn, "content": text.lstrip("\n"), REASONING_KEYS[0]: thought.strip().removeprefix(THINK).strip()}


def _with_parts(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    text = turn.get("content")
    return {**turn, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else turn


def _arguments(call: Mapping[str, Any]) -> Any:
    return call.get("function", call).get("arguments")


def with_text_arguments(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    def spelt(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" not in call or isinstance(_arguments(call), str):
            return call
        return {**call, "function": {**call["function"], "arguments": _to_json(_arguments(call))}}

    return {**turn, "tool_calls": list(map(spelt, turn["tool_calls"]))} if turn.get("tool_calls") else turn
