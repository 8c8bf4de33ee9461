"""Writes a version's defaults into the header of an exported GGUF file. Its tensors stay byte for byte as measured."""

import mmap
import re
import shutil
import struct
from pathlib import Path

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, Keys

from tunelathe.files import replacing
from tunelathe.models.template import ChatTemplate, TemplateRefusal

_ENTRY_COUNT = struct.Struct("<16sQ")
"""The start of a file: its magic, version and count of tensors, and then the count of its metadata's entries."""
_LENGTH = struct.Struct("<Q")
_ALWAYS_GIVEN = {"enable_thinking": True, "date_string": "01 Jan 2000"}
"""The template arguments that llama-server sets by itself where a request gives none."""


def template_for_llama_cpp(template: ChatTemplate) -> str:
    """The template's source, where each argument that llama-server would change the prompt with is renamed."""
    source = template.source
    question = [{"role": "user", "content": "Question"}]
    try:
        scored = template.render(question, prompt=True)
        for name, value in _ALWAYS_GIVEN.items():
            if template.render(question, prompt=True, options={name: value}) != scored:
                source = re.sub(rf"\b{name}\b", f"own_{name}", source)
    except TemplateRefusal:
        pass
    return source


def write_header_defaults(path: Path, template: str) -> None:
    """Give a file that we built another chat template, and greedy decoding.

    Tensors' offsets count from the header's end, so it is enough to splice the entries in, and to pad them to keep
    that end's alignment. The `gguf` package would parse and write again each token of the vocabulary.
    """
    template_key = _key(Keys.Tokenizer.CHAT_TEMPLATE, GGUFValueType.STRING)
    with path.open("rb") as file, replacing(path) as partial, partial.open("wb") as target:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as old:
            start = old.find(template_key)
            assert start > 0, "every file that we build has a template"
            (length,) = _LENGTH.unpack_from(old, start + len(template_key))
            end = start + len(template_key) + _LENGTH.size + length
            opening, entries = _ENTRY_COUNT.unpack_from(old)
            target.write(_ENTRY_COUNT.pack(opening, entries + 2) + old[_ENTRY_COUNT.size : start])
        added = template_key + _text(template)
        added += _key(Keys.General.SAMPLING_TEMP, GGUFValueType.FLOAT32) + struct.pack("<f", 0)
        added += _key("tunelathe.padding", GGUFValueType.STRING)
        padding = (end - start - len(added) - _LENGTH.size) % GGUF_DEFAULT_ALIGNMENT
        target.write(added + _text(" " * padding))
        file.seek(end)
        shutil.copyfileobj(file, target)


def _key(name: str, kind: GGUFValueType) -> bytes:
    return _text(name) + struct.pack("<I", kind)


def _text(text: str) -> bytes:
    content = text.encode()
    return _LENGTH.pack(len(content)) + content
