"""How a tuned model is to be asked: what all its training rows share, which a request then need not repeat."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from tunelathe.work.certificate import Certificate

Turns = Sequence[Mapping[str, Any]]
Several = Literal["system prompts", "lists of tools"]
DEFAULTS_FILE = "defaults.json"
USUAL_REPLY_TOKENS = 512
"""The cap on a reply where the training answers are unknown, as an imported model's are."""


class Traffic(BaseModel):
    """What a version that learned from a fallback's answers knows of them."""

    task: str
    changed: str | None = None
    """When those answers last changed."""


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

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or ()]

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
