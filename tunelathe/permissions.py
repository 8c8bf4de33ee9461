"""Keeps the folders and files that hold rows to their owner."""

import contextlib
import os
import stat
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def private_folder(folder: Path) -> Path:
    """Make a folder that only its owner can enter.

    One that holds something stays as it is, and so does one with the setgid bit, which is how a group shares a folder.
    """
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    if mode & _OTHERS and not mode & stat.S_ISGID:
        with contextlib.suppress(PermissionError), os.scandir(folder) as entries:  # it may be a mount of another's
            if next(entries, None) is None:
                folder.chmod(stat.S_IRWXU)
    return folder


def withhold(path: Path, like: Path | None = None) -> None:
    """Take from a file or folder the access that the folder `like` denies to others, or else all of theirs."""
    denied = _OTHERS & ~like.stat().st_mode if like else _OTHERS
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & denied:
        path.chmod(mode & ~denied)
