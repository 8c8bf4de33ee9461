"""Renders a chat template as transformers does, without importing it and with a date that never moves."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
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

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


class TemplateRefusal(Exception):
    """The template cannot render one conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """Passes over `{% generation %}` marks: trained spans are found by comparing renderings instead."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Answers `message.role` and `loop.first` at once. The sandbox's checks of them took half of all rendering time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is jinja2.runtime.LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = _Sandbox(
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
        self._globals = dict(environment.globals, documents=None)
        self._template.globals = {}  # Jinja would copy their names for every rendering

    def render(
        self, messages: Sequence[Mapping[str, Any]], *, prompt: bool, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str:
        """With `prompt`, the text ends where the assistant's reply begins."""
        values = {**self._globals, "messages": messages, "add_generation_prompt": prompt, "tools": tools or None}
        try:
            return "".join(self._template.root_render_func(self._template.new_context(values, shared=True)))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise TemplateRefusal(str(error)) from error
