"""The errors that users see. Each message names a cause and a remedy; the class decides exit code and retries."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TunelatheError(Exception):
    """A failure that its message explains, so no traceback is shown."""

    exit_code = 1
    may_quote_rows = False
    """Whether its message must stay out of notifications."""
    step_name: str | None = None
    """The name of the step that it ended."""


class InputError(TunelatheError):
    """The recipe, the data or a setting is wrong. Trying again cannot help."""

    exit_code = 2


class TransientError(TunelatheError):
    """A server or a worker went away. Trying again may help."""


class UnreachableError(InputError, TransientError):
    """An address does not answer, which is either a wrong address or an outage."""


class DamagedStoreError(TunelatheError):
    """Something stored is missing, or is not what its name says."""


class DroppedError(DamagedStoreError):
    """Something stored is missing because `gc`, `remove` or `forget` was asked to drop it."""

    exit_code = 2


class RunCancelledError(TunelatheError):
    """Someone stopped the run, or a step that it needs, in Prefect. Nobody is told of that as of a failure."""


REFUSED_EXIT_CODE = 3
_REMEDIES = {
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "Check its permissions, or choose another place."),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space there, and try again."),
    errno.ENAMETOOLONG: "Check the name.",
}


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}."


def describe(error: BaseException) -> str:
    """One message for any exception. Ours explain themselves; others need their class to make sense."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        place = re.sub(r"/\.\w+\.partial$", "", str(error.filename or "a file"))
        return f"Cannot use {place:.300}: {error.strerror}. {_REMEDIES[error.errno]}"
    return str(error) if isinstance(error, TunelatheError) else f"{type(error).__name__}: {error}"


class Problems(list[str]):
    """What is wrong with a recipe, collected so that it can all be said at once."""

    may_quote_rows = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Keep the message of bad input, which ends the block. An outage says nothing of the recipe, and is raised."""
        try:
            yield
        except InputError as error:
            if isinstance(error, TransientError):
                raise
            self.append(str(error))
            self.may_quote_rows |= error.may_quote_rows

    def raise_any(self) -> None:
        if self:
            error = InputError("\n".join(dict.fromkeys(self)))
            error.may_quote_rows = self.may_quote_rows
            raise error
