"""What the store needs from a place that keeps bytes, and the local folder that provides it."""

import os
import shutil
from pathlib import Path
from typing import Protocol

from tunelathe.errors import InputError
from tunelathe.files import PARTIAL_SUFFIX, link_or_copy, partial_beside, replacing


class Backend(Protocol):
    """Every write lands whole or not at all. A place that cannot be reached raises: it never looks empty."""

    url: str

    def check(self) -> None:
        """Fail within seconds if the place cannot be used."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def create(self, name: str, content: bytes) -> bool:
        """Write only if `name` is absent, and say whether this call did."""

    def exists(self, name: str) -> bool: ...

    def delete(self, name: str) -> None: ...

    def names(self, folder: str) -> list[str]:
        """The sorted names of the files directly in `folder`."""

    def upload(self, source: Path, name: str) -> None: ...

    def download(self, name: str, target: Path) -> None:
        """Raises FileNotFoundError when `name` is absent."""


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def check(self) -> None:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"The store {self.root} cannot be a folder: {existing} is a file. Choose another --store.")

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.root / name) as partial:
            partial.write_bytes(content)
            _flush(partial)

    def create(self, name: str, content: bytes) -> bool:
        with partial_beside(self.root / name) as partial:
            partial.write_bytes(content)
            _flush(partial)
            try:
                os.link(partial, self.root / name)  # unlike a rename, a link never replaces
            except FileExistsError:
                return False
        return True

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        if not (self.root / folder).is_dir():
            return []
        with os.scandir(self.root / folder) as entries:
            return sorted(
                entry.name for entry in entries if entry.is_file() and not entry.name.endswith(PARTIAL_SUFFIX)
            )

    def upload(self, source: Path, name: str) -> None:
        with replacing(self.root / name) as partial:
            link_or_copy(source, partial)
            _flush(partial)

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self.root / name, target)


def _flush(path: Path) -> None:
    """So that after a power cut no manifest names a blob that never reached the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
