"""Checks a place that a command was asked to write to, before any work is done.

A command replaces a file only if it wrote that file itself and nobody has changed it since. It knows its own by
their digests, which are kept under TUNELATHE_HOME, so that nothing is left beside the file.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import InputError
from tunelathe.files import file_sha256, replacing, sha256
from tunelathe.permissions import withhold
from tunelathe.working_folders import staged_in

# `Path` and shells' completion reduce `s3://bucket` to `s3:/bucket`. One letter before the colon is a drive.
_ADDRESS = re.compile(r"\s*(?:([A-Za-z][A-Za-z0-9+.-]+):+/+|[\w.-]+@[\w.-]+:)")


def local_path(place: str | os.PathLike[str]) -> Path:
    """The absolute path of a place on this machine, with `~` expanded. An address, such as s3://, is refused."""
    written = os.fspath(place)
    address = _ADDRESS.match(written)
    if address:
        start = f"{address[1]}://" if address[1] else address[0]  # the second is scp's user@host:
        raise InputError(
            f"{start} is an address, and this command writes only to this machine. "
            "Name a local path, and copy the result from there."
        )
    try:
        return Path(written).expanduser().absolute()
    except RuntimeError:
        raise InputError(f"{written} starts at the home of a user who does not exist. Check the name.") from None


def output_file(place: str | os.PathLike[str], command: str) -> Path:
    """The path of a file that `command` may write: a new one, an empty one, or its own unedited output."""
    path = local_path(place)
    _digest_to_replace(path, command)
    folder = next(parent for parent in _followed(path).parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"{path} cannot be written, since {folder} is a file. Choose another place.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written to. Check its permissions, or choose another place.")
    return path


@contextlib.contextmanager
def writing_output(path: Path, command: str, *, holds_rows: bool = True) -> Iterator[Path]:
    """Write a command's output under the yielded name. It becomes `path` if the block succeeds.

    A new file that holds rows is its owner's alone.
    """
    with staged_in(_followed(path).parent) as partial:
        yield partial
        replaced = _digest_to_replace(path, command)  # someone may have saved the file during the work
        if path.exists():
            shutil.copymode(path, partial)
        elif holds_rows:
            withhold(partial)
        # Both digests are noted before the file is replaced, so that a kill leaves neither unknown.
        digests = filter(None, [replaced, file_sha256(partial)])
        with contextlib.suppress(OSError), replacing(_digests_file(path, command)) as noted:  # home may be read-only
            noted.write_text("\n".join(digests))
        partial.replace(_followed(path))


def _digest_to_replace(path: Path, command: str) -> str | None:
    """The digest of the command's own output at `path`, or None if nothing would be lost. Anything else is refused."""
    if not path.exists():
        return None
    if not path.is_file():
        raise InputError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}. Name a file to write.")
    if not path.stat().st_size:
        return None
    noted = _digests_file(path, command)
    digest = file_sha256(path) if noted.exists() else None
    if digest is None or digest not in noted.read_text().split():
        raise InputError(
            f"{path} is in the way: `{command}` did not write it, or it has been changed since. "
            "Give the output another name, or remove that file."
        )
    return digest


def _digests_file(path: Path, command: str) -> Path:
    return home() / "written" / f"{command}-{sha256(os.fsencode(_followed(path)))}"


def _followed(path: Path) -> Path:
    """The file that a path leads to, so that a link stays a link."""
    return Path(os.path.realpath(path))
