"""Turns a conversation into token ids. Whatever a caller wrote stays text, and what cannot fit is refused early."""

import contextlib
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.data.render import Renderer
from tunelathe.errors import InputError
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import Tokenizer
from tunelathe.work.defaults import Turns

_SEAM = str(secrets.randbelow(10**39) + 10**39)  # digits, which no template's filter changes
_SLICE_CHARACTERS = 16_384
_TOKENS_FOR_A_CUT = 16  # more than cutting a word in two can add


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    """Empty for one that cannot be asked, which gets an empty reply."""
    tools: Sequence[Mapping[str, Any]] | None = None
    is_truncated: bool = False
    """Whether it is longer than a classifier reads."""
    question: str | None = None
    """The user's last message, if it has messages."""


class PromptTooLongError(InputError):
    """A prompt leaves no room for a reply."""

    def __init__(self, tokens: str, context_length: int) -> None:
        super().__init__(
            f"The prompt has {tokens} tokens, and this model's context holds {context_length:,} with the reply. "
            "Shorten it."
        )


def last_question(messages: Turns) -> str | None:
    return next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), None)


def check_fits(tokens: int, context_length: int) -> None:
    if tokens >= context_length:
        raise PromptTooLongError(f"{tokens:,}", context_length)


def refuse_huge(text: str, tokenizer: Tokenizer, context_length: int) -> None:
    """Refuse a long text as soon as its start overflows the context. Tokenizing all of it could take gigabytes."""
    if len(text) <= _SLICE_CHARACTERS:
        return
    least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        (ids,) = tokenizer.encode([text[start : start + _SLICE_CHARACTERS]])
        least += len(ids) - _TOKENS_FOR_A_CUT
        if least >= context_length:
            raise PromptTooLongError(f"over {least:,}", context_length)


class LabelPromptWriter:
    """Gives a classifier what it reads of a conversation, cut as its training rows were."""

    def __init__(self, tokenizer: LabelTokenizer) -> None:
        self._tokenizer = tokenizer

    def write(self, messages: Turns, tools: Turns | None, options: Mapping[str, Any], context_length: int) -> Prompt:
        text = self._tokenizer.text_of(messages)
        ((ids, is_cut),) = self._tokenizer.encode_to_fit([text])
        check_fits(len(ids), context_length)
        return Prompt(text, ids, is_truncated=is_cut)


class PromptWriter:
    """Renders and tokenizes conversations with one model's template."""

    def __init__(self, tokenizer: Tokenizer, renderer: Renderer) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer

    def write(self, messages: Turns, tools: Turns | None, options: Mapping[str, Any], context_length: int) -> Prompt:
        """Where a caller's text spells a control token, it is tokenized in two pieces, so that it stays text."""
        turns = [self._turn_with_seams(turn) for turn in messages]
        offered = [dict(each) for each in tools] if tools else None
        try:
            rendered = self._tokenizer.template.render(
                turns, prompt=True, tools=self.as_text(offered), options=self.as_text(options)
            )
        except TemplateRefusal as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None
        pieces = rendered.split(_SEAM)
        text = "".join(pieces)
        refuse_huge(text, self._tokenizer, context_length)
        ids = [token for piece in self._tokenizer.encode(pieces) for token in piece]
        check_fits(len(ids), context_length)
        return Prompt(text, ids, offered, question=last_question(messages))

    def extended(self, prompt: Prompt, text: str) -> Prompt:
        """A prompt with the start of its answer. Any caller's part of `text` must have been through `as_text`."""
        pieces = text.split(_SEAM)
        # At the start of a text, some tokenizers add a space.
        anchor, anchored, *plain = self._tokenizer.encode(["\n", "\n" + pieces[0], *pieces])
        if anchored[: len(anchor)] == anchor:
            plain[0] = anchored[len(anchor) :]
        ids = [token for piece in plain for token in piece]
        return replace(prompt, text=prompt.text + "".join(pieces), ids=prompt.ids + ids)

    def _turn_with_seams(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        seamed = {key: self.as_text(value) for key, value in turn.items()}
        text = turn.get("content")
        if turn.get("role") == "assistant" and isinstance(text, str) and seamed["content"] != text:
            seamed["content"] = self._renderer.control.sub(self._unless_call_mark, text)
        return seamed

    def as_text(self, value: Any) -> Any:
        """A caller's value, with a seam in each control token that it spells."""
        if isinstance(value, str):
            return self._renderer.control.sub(_split, value)
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        return value

    def _unless_call_mark(self, found: re.Match[str]) -> str:
        return found[0] if found[0] in self._call_marks else _split(found)

    @functools.cached_property
    def _call_marks(self) -> set[str]:
        """The control tokens that the model writes in a tool call. A reply may be sent back as the text that it was."""
        function = {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call00001", "type": "function", "function": {"name": "tool", "arguments": {"key": "value"}}}
        turns: list[dict[str, Any]] = [
            {"role": "user", "content": "Question"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        with contextlib.suppress(RowError):
            answer = self._renderer.turn(turns, [{"type": "function", "function": function}]).answer
            return set(self._renderer.control.findall(answer)) - set(self._tokenizer.stops)
        return set()


def _split(found: re.Match[str]) -> str:
    return found[0][0] + _SEAM + found[0][1:]
