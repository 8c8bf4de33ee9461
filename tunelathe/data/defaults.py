"""How a tuned model is to be asked: what all its training rows share, which a request then need not repeat."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from tunelathe.data.certificate import Certificate
from tunelathe.data.example import Example
from tunelathe.data.traffic import Traffic

Turns = Sequence[Mapping[str, Any]]
Several = Literal["system prompts", "lists of tools"]
DEFAULTS_FILE = "defaults.json"
USUAL_REPLY_TOKENS = 512
"""The cap on a reply where the training answers are unknown, as an imported model's are."""


class Defaults(BaseModel):
    """How a version is asked where a request does not say. It goes into exports, so it holds no row's own text."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    several: list[Several] = []
    """What the rows differ in, so that it has no default."""
    # Left out of dumps while unknown, since the keys of a teacher's stored answers hold one.
    max_new_tokens: int | None = Field(default=None, exclude_if=lambda tokens: tokens is None)
    """The cap on a reply that the longest answer among the rows gives."""
    certificate: Certificate | None = Field(default=None, exclude_if=lambda certificate: certificate is None)
    """None where a reply's probability would say nothing of whether it is right."""
    traffic: Traffic | None = Field(default=None, exclude_if=lambda traffic: traffic is None)
    """None unless it learned from a fallback's logged answers."""

    @property
    def reply_cap(self) -> int:
        """Where a reply is cut off, in tokens, unless its request says."""
        return self.max_new_tokens or USUAL_REPLY_TOKENS

    def fill(
        self, messages: Turns, tools: Turns | None, options: Mapping[str, Any] | None
    ) -> tuple[Turns, Turns | None, dict[str, Any]]:
        """A request's messages, tools and template arguments, with the default wherever it gives none."""
        if self.system is not None and not any(turn.get("role") in ("system", "developer") for turn in messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        return messages, self.tools if tools is None else tools, self.chat_template_kwargs | dict(options or {})

    @property
    def notices(self) -> list[str]:
        return [
            f"The training rows have several {what}, or only some have one. So none ships with the model, and each "
            "request must bring its own."
            for what in self.several
        ]


class DefaultsFinder:
    """Narrows the defaults down, one training row at a time."""

    def __init__(self) -> None:
        self._found: Defaults | None = None

    @property
    def defaults(self) -> Defaults:
        return self._found or Defaults()

    def add(self, example: Example, options: Mapping[str, Any] | None) -> None:
        """`options` are the template arguments that the row was rendered with."""
        if not example.messages:
            return
        options = options or {}
        if (found := self._found) is None:
            self._found = Defaults(system=example.system, tools=example.tools, chat_template_kwargs=dict(options))
            return
        if example.system != found.system and "system prompts" not in found.several:
            found.system, found.several = None, ["system prompts", *found.several]
        if example.tools != found.tools and "lists of tools" not in found.several:
            found.tools, found.several = None, [*found.several, "lists of tools"]
        if (shared := found.chat_template_kwargs) and shared != options:
            found.chat_template_kwargs = {key: value for key, value in shared.items() if options.get(key, ...) == value}
