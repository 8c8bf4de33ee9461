"""The commands about data."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
