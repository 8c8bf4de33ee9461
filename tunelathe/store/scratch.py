"""Working folders on this machine. Each is locked while in use, so that `gc` can tell those that a kill left behind."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import TunelatheError


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A working folder that is removed afterwards.

    Beside the cache rather than in /tmp, so that large files move by hard link and containers can see them.
    """
    parent = home() / "scratch"
    with full_disk_explained():
        parent.mkdir(parents=True, exist_ok=True)
        with _locked(parent, fcntl.LOCK_SH):
            folder = Path(tempfile.mkdtemp(dir=parent))
            held = _lock(folder, fcntl.LOCK_SH)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(held)


def abandoned_folders() -> list[Path]:
    parent, found = home() / "scratch", []
    with contextlib.suppress(FileNotFoundError), _locked(parent, fcntl.LOCK_EX):
        for folder in sorted(parent.iterdir()):
            with (
                contextlib.suppress(BlockingIOError, FileNotFoundError),
                _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                found.append(folder)
    return found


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


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:  # a file system without locks, where no folder may be taken for abandoned
        if mode & fcntl.LOCK_NB:
            os.close(descriptor)
            raise BlockingIOError from None
    return descriptor


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = _lock(folder, mode)
    try:
        yield
    finally:
        os.close(descriptor)
