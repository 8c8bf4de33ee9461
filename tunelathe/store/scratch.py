"""Working folders on this machine. Each is locked while in use, so that `gc` can tell those that a kill left behind."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import TunelatheError
from tunelathe.working_folders import working_folder


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A working folder that is removed afterwards.

    Beside the cache rather than in /tmp, so that large files move by hard link and containers can see them.
    """
    with full_disk_explained(), working_folder(home() / "scratch" / secrets.token_hex(6)) as folder:
        yield folder


@contextlib.contextmanager
def full_disk_explained() -> Iterator[None]:
    """Turn a full disk into an error with a remedy.

    Libraries written in Rust and C++ report it in exceptions of their own, so the text counts too.
    """
    try:
        yield
    except Exception as error:
        said = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        if not (said or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise TunelatheError(
            f"The disk is full. Free some space for {home()} and the store, for example with `tunelathe gc`, "
            "and run again. Finished steps are kept."
        ) from error
