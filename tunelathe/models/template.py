"""Renders a chat template as transformers does, without importing it and with a date that never moves."""

import datetime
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

    def render(self, messages: Sequence[Mapping[str, Any]], *, prompt: bool) -> str:
        """With `prompt`, the text ends where the assistant's reply begins."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(str(error)) from error
