"""The commands about engines."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
