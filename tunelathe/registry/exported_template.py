"""Rewrites a chat template for an export, so that any runtime renders the prompt that was scored.

The result fills in the version's defaults, reads `developer` as `system`, and keeps the date that training saw. It
does not rely on `trim_blocks` or `lstrip_blocks`, which transformers sets and onnxruntime-genai does not.
"""

import json
import re
from typing import Any

import jinja2

from tunelathe.models.template import TOOL_LIST_KEYS, ChatTemplate, TemplateRefusal
from tunelathe.work.defaults import Defaults

_NOTHING = "{{ '' }}"
"""Keeps white space beside it from being trimmed as a tag's."""
_TAG_ENDS = ("block_end", "comment_end")
_RAW_TAGS = ("raw_begin", "raw_end")
_TODAY = re.compile(r"""strftime_now\(\s*("[^"\\]*"|'[^'\\]*')\s*\)""")
_DEVELOPER_AS_SYSTEM = (
    "{% set asked = namespace(turns=[]) %}{% for turn in messages %}{% if turn['role'] == 'developer' %}"
    "{% set asked.turns = asked.turns + [{ 'role': 'system', 'content': turn['content'] }] %}"
    "{% else %}{% set asked.turns = asked.turns + [turn] %}{% endif %}{% endfor %}{% set messages = asked.turns %}"
)


def exported_template(template: ChatTemplate, named_tokens: dict[str, str], defaults: Defaults) -> str | None:
    """The template's source for an export, or None if that would not render as the template does with the defaults."""
    source = _opening(defaults, template) + _with_fixed_date(_without_trimming(template.source))
    question = [{"role": "user", "content": "Question"}]
    messages, tools, options = defaults.fill(question, None, None)
    try:
        wanted = template.render(messages, prompt=True, tools=tools, options=options)
        rendered = ChatTemplate(source, named_tokens).render(question, prompt=True)
    except TemplateRefusal:
        return None
    return source if rendered == wanted else None


def _opening(defaults: Defaults, template: ChatTemplate) -> str:
    """Jinja that writes nothing, and sets what the caller has left out."""
    rules = [(f"{key} is not defined", key, _literal(value)) for key, value in defaults.chat_template_kwargs.items()]
    rules = [rule for rule in rules if rule[1].isidentifier()]
    (system,), tools = template.respell([{"role": "system", "content": defaults.system or ""}], defaults.tools)
    listed = {key: system[key] for key in TOOL_LIST_KEYS if key in system}
    if tools:
        rules.append(("tools is not defined or tools is none", "tools", _literal(tools)))
    if defaults.system is not None or listed:
        turn = _literal({key: system[key] for key in ("role", "content")})
        rules.append(("not messages or messages[0]['role'] != 'system'", "messages", f"[{turn}] + messages"))
    for key, text in listed.items():
        turn = f"{{ 'role': 'system', 'content': messages[0]['content'], '{key}': {_literal(text)} }}"
        rules.append((f"'{key}' not in messages[0]", "messages", f"[{turn}] + messages[1:]"))
    settings = (f"{{% if {when} %}}{{% set {name} = {value} %}}{{% endif %}}" for when, name, value in rules)
    return _DEVELOPER_AS_SYSTEM + "".join(settings)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str):  # other runtimes know no \u escapes
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'
    return "none" if value is None else json.dumps(value)


def _without_trimming(source: str) -> str:
    """The source without the white space that transformers would trim, and with the rest kept from being trimmed."""
    parts: list[str] = []
    previous = "block_end"  # the opening's
    for _, kind, text in jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lex(source):
        if kind in _TAG_ENDS:
            parts.append(text.rstrip())
        elif kind == "data":
            parts.append(_kept_text(text, previous))
        elif kind not in _RAW_TAGS:
            parts.append(text)
        previous = kind
    rewritten = "".join(parts)
    return rewritten + _NOTHING if rewritten.endswith("\n") else rewritten


def _kept_text(text: str, previous: str) -> str:
    """Spell a template's own text, given the kind of token before it."""
    if previous == "raw_begin" or text.endswith("{"):  # that brace would join the next tag's
        return f"{{{{ {_literal(text)} }}}}"
    return _NOTHING + text if text.startswith("\n") and previous in _TAG_ENDS + _RAW_TAGS else text


def _with_fixed_date(source: str) -> str:
    def date(call: re.Match[str]) -> str:
        return _literal(ChatTemplate(f"{{{{ {call[0]} }}}}", {}).render([], prompt=False))

    return _TODAY.sub(date, source)
