"""`load_engine`. It is apart from the rest of the API, so that it imports with only an export's requirements."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tunelathe.environment import configure_libraries
from tunelathe.inference.chat import ChatReply, LocalChatModel
from tunelathe.registry.exports import found
from tunelathe.registry.reference import loaded
from tunelathe.site.model import load_site

_Path = str | os.PathLike[str]


class Engine:
    """What `load_engine` gives. It decodes greedily, from the token ids that training would have seen."""

    def __init__(self, chat: LocalChatModel) -> None:
        self._chat = chat

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatReply:
        """The reply to one question, or to OpenAI-style messages, without its reasoning.

        The version's own system prompt, tools, template arguments and cap on a reply apply unless others are given.
        The reply is a string that also has `reasoning`, `content` (its text without calls), `tool_calls`, `raw`,
        `finish_reason` (`length` if it was cut off), `system_prompt`, `truncated`, `confidence` and `deferred`, as a
        reply from `serve` has.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._chat.reply_to(turns, tools, chat_template_kwargs, max_new_tokens)


@contextmanager
def load_engine(reference: _Path, *, store: _Path | None = None, site: _Path | None = None) -> Iterator[Engine]:
    """Open what `tunelathe chat` would, whatever its format. A server that it needs stops when the block ends."""
    configure_libraries()
    settings = load_site(site)
    with found(reference, store, settings) as (opened, resolved), loaded(opened, resolved, settings) as chat:
        yield Engine(chat)
