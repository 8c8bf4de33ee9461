"""Collects what is wrong with a recipe, so that it can all be said at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunelathe.errors import InputError, TransientError


class Problems(list[str]):
    @contextmanager
    def noted(self) -> Iterator[None]:
        """Bad input ends the block and is kept. An outage is raised, since it says nothing of the recipe."""
        try:
            yield
        except InputError as error:
            if isinstance(error, TransientError):
                raise
            self.append(str(error))

    def raise_any(self) -> None:
        if self:
            raise InputError("\n".join(dict.fromkeys(self)))
