"""Checks a place that a command was asked to write to, before any work is done."""

import os
import re
from pathlib import Path

from tunelathe.errors import InputError

# `Path` and shells' completion reduce `s3://bucket` to `s3:/bucket`. One letter before the colon is a drive.
_ADDRESS = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):+/+")


def local_path(place: str | os.PathLike[str]) -> Path:
    """The absolute path of a place on this machine, with `~` expanded. An address, such as s3://, is refused."""
    written = os.fspath(place)
    address = _ADDRESS.match(written)
    if address:
        raise InputError(
            f"{address[1]}:// is an address, and this command writes only to this machine. "
            "Name a local path, and copy the result from there."
        )
    try:
        return Path(written).expanduser().absolute()
    except RuntimeError:
        raise InputError(f"{written} starts at the home of a user who does not exist. Check the name.") from None
