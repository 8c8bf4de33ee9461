"""One way to put many questions to a model, whether it is loaded here or answers at an endpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.data.tokens import Case
from tunelathe.progress import OnProgress
from tunelathe.work.certificate import Evidence
from tunelathe.work.defaults import Defaults

DEFAULT_NEW_TOKENS = 512
_TEMPLATE_TOKENS = 512


@dataclass(frozen=True)
class Question:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """Its chat_template_kwargs."""
    text: str = ""
    """The whole prompt, for a row that came tokenized and so has no messages."""

    @classmethod
    def of(cls, case: Case) -> "Question":
        return cls(case.messages, case.tools, case.chat_template_kwargs, "" if case.messages else case.prompt_text)

    @property
    def most_tokens(self) -> int:
        """A bound that holds for any tokenizer, since a server's room is set before its own can be asked."""
        return len(json.dumps(vars(self), ensure_ascii=False).encode(errors="replace")) + _TEMPLATE_TOKENS


@dataclass(frozen=True)
class ChatAnswer:
    reply: ParsedReply
    stopped: bool = False
    """Whether the model ended the reply itself."""
    refusal: str | None = None
    """Why the question got no usable reply. Its reply is then empty."""
    is_truncated: bool = False
    """Whether a classifier read only the start of the question."""
    evidence: Evidence | None = None


class ChatModel(Protocol):
    parser: ReplyParser
    defaults: Defaults

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        """Greedy replies of at most `limit` tokens, in the questions' order."""


def refusal_notices(refusals: Sequence[str | None], outcome: str) -> list[str]:
    reasons = [reason for reason in refusals if reason]
    return [f"{len(reasons):,} rows got no usable reply, and {outcome}. The first: {reasons[0]}"] if reasons else []


def truncation_notices(rows: int) -> list[str]:
    return (
        [f"The classifier read only the start of {rows:,} of the texts, which are longer than it takes."]
        if rows
        else []
    )
