"""Folders that are locked while in use, so that those which a kill left behind can be told and removed."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from tunelathe.environment import make_folder
from tunelathe.files import PARTIAL_SUFFIX, remove_path

_STAGING = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"


@contextlib.contextmanager
def working_folder(path: Path) -> Iterator[Path]:
    """Make a folder of the owner's alone, hold it, and remove it afterwards."""
    make_folder(path.parent)
    with _locked(path.parent, fcntl.LOCK_SH):
        path.mkdir(mode=0o700)
        held = _lock(path, fcntl.LOCK_SH)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(held)


def abandoned_in(parent: Path, pattern: str = "*") -> list[Path]:
    """What nobody holds, of the entries of a folder that match a pattern."""
    found = []
    with contextlib.suppress(FileNotFoundError), _locked(parent, fcntl.LOCK_EX):
        for path in sorted(parent.glob(pattern)):
            with (
                contextlib.suppress(BlockingIOError, FileNotFoundError, PermissionError),
                _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                found.append(path)
    return found


def remove_leftovers(folder: Path) -> None:
    """Remove what killed commands were writing in a user's folder."""
    for path in abandoned_in(folder, _STAGING):
        remove_path(path)


@contextlib.contextmanager
def staged_in(folder: Path) -> Iterator[Path]:
    """An unused path in a user's folder, under which to write what is renamed into place once it is whole."""
    remove_leftovers(folder)
    with working_folder(folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}") as staging:
        yield staging / "output"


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
