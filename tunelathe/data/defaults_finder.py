"""Finds what all training rows share, which becomes a version's defaults."""

from collections.abc import Mapping
from typing import Any

from tunelathe.data.example import Example
from tunelathe.work.defaults import Defaults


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
