"""Writes the Modelfile that Ollama imports a GGUF file with.

Ollama's templates are in Go's language, not Jinja. So the model's template is rendered around marks, the text between
the marks is kept, and the result is used only if it gives a longer conversation exactly.
"""

import json
import re
from dataclasses import dataclass

from tunelathe.backends.gguf.programs import MODEL_FILE
from tunelathe.backends.gguf.vocabulary import automatic_bos
from tunelathe.models.template import ChatTemplate, TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.defaults import Defaults

_SYSTEM_OR_DEVELOPER = (
    "{{ $system := .System }}"
    '{{ range .Messages }}{{ if eq .Role "developer" }}{{ $system = .Content }}{{ end }}{{ end }}'
)


@dataclass(frozen=True)
class _Frame:
    opening: str
    """Before the first question, when there is no system prompt."""
    after_question: str
    after_answer: str
    after_last_question: str
    around_system: tuple[str, str] | None
    """Replaces `opening`. None when the model takes no system prompt."""


def modelfile(tokenizer: ChatTokenizer, context_length: int, notices: list[str], defaults: Defaults) -> str:
    lines = [f"FROM ./{MODEL_FILE}"]
    if frame := _find_frame(tokenizer.template):
        bos = automatic_bos(tokenizer)
        lines.append(f'TEMPLATE """{_go_template(frame, "" if bos is None else tokenizer.decode([bos]))}"""')
    else:
        notices.append(
            "The chat template cannot be put in Ollama's language, so the Modelfile has no TEMPLATE and Ollama will "
            "guess one. llama-server uses the model's own."
        )
    system = defaults.system
    # SYSTEM has no escapes. A prompt that it cannot hold still applies: an exported template has it as its default.
    if system and '"""' not in system and not system.endswith('"') and system.replace("\n", "").isprintable():
        lines.append(f'SYSTEM """{system}"""')
    stops = [tokenizer.decode([number]) for number in tokenizer.stop_ids]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and stop and '"' not in stop]
    lines += [f"PARAMETER num_ctx {context_length}", "PARAMETER repeat_penalty 1", "PARAMETER temperature 0"]
    lines.append("PARAMETER top_k 1")  # Ollama's OpenAI routes set the temperature to 1 where a request gives none
    if defaults.max_new_tokens:
        lines.append(f"PARAMETER num_predict {defaults.max_new_tokens}")
    return "\n".join(lines) + "\n"


def _find_frame(template: ChatTemplate) -> _Frame | None:
    pieces = _between(template, ["user", "assistant", "user"])
    if pieces is None:
        return None
    opening, *turn, last = pieces
    if _between(template, ["user"]) != [opening, last]:
        return None
    longer = ["user", "assistant", "user", "assistant", "user"]
    if _between(template, longer) != [opening, *turn, *turn, last]:
        return None
    try:
        template.render([{"role": role, "content": "Text"} for role in ("system", "user")], prompt=True)
    except TemplateRefusal:
        return _Frame(opening, turn[0], turn[1], last, None)
    with_system = _between(template, ["system", *longer])
    if with_system is None or with_system[2:] != [*turn, *turn, last]:
        return None
    return _Frame(opening, turn[0], turn[1], last, (with_system[0], with_system[1]))


def _between(template: ChatTemplate, roles: list[str]) -> list[str] | None:
    """The template's own text around the messages, or None unless it gives each once and in order."""
    marks = [f"MARK{index}KRAM" for index in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        parts = re.split(r"(MARK\dKRAM)", template.render(messages, prompt=True))
    except TemplateRefusal:
        return None
    return parts[::2] if parts[1::2] == marks else None


def _go_template(frame: _Frame, bos: str) -> str:
    def text(piece: str) -> str:
        """Write text as a string constant, so that none is read as template or as the Modelfile's closing quotes."""
        return f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}"

    opening = text(frame.opening.removeprefix(bos))  # Ollama adds that token itself
    if frame.around_system:
        before, after = frame.around_system
        system = text(before.removeprefix(bos)) + "{{ $system }}" + text(after)
        opening = _SYSTEM_OR_DEVELOPER + "{{ if $system }}" + system + "{{ else }}" + opening + "{{ end }}"
    return (
        opening
        + '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + ("{{ if eq (len (slice $.Messages $i)) 1 }}" + text(frame.after_last_question))
        + ("{{ else }}" + text(frame.after_question) + "{{ end }}")
        + ('{{ else if eq .Role "assistant" }}{{ .Content }}' + text(frame.after_answer) + "{{ end }}{{ end }}")
    )
