"""Asks a session a question as training would have, and parses its reply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.engines.session import Session
from tunelathe.errors import InputError
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import Tokenizer


class Chat:
    def __init__(self, session: Session, tokenizer: Tokenizer) -> None:
        self.session, self.tokenizer, self._parser = session, tokenizer, ReplyParser.of(tokenizer)

    def reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        limit: int,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        on_growth: Callable[[str, str], None] | None = None,
    ) -> ParsedReply:
        """`on_growth` is given the reasoning and the text as far as they are written, and last of all whole."""
        try:
            turns, offered = [dict(each) for each in messages], [dict(each) for each in tools] if tools else None
            prompt = self.tokenizer.template.render(turns, prompt=True, tools=offered, options=options)
        except TemplateRefusal as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None
        pieces: list[str] = []

        def keep(text: str) -> None:
            pieces.append(text)
            if on_growth:
                on_growth(*self._parser.so_far("".join(pieces), prompt))

        self.session.stream(self.tokenizer.encode([prompt])[0], limit, keep)
        reply = self._parser.parse("".join(pieces), prompt, offered)
        if on_growth:
            on_growth(reply.reasoning, reply)
        return reply
