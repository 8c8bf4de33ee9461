"""What the store needs from a place that keeps bytes, and the local folder that provides it."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from tunelathe.environment import make_folder
from tunelathe.errors import InputError
from tunelathe.files import PARTIAL_SUFFIX, link_or_copy, partial_beside, replacing
from tunelathe.permissions import private_folder, withhold


class Stat(NamedTuple):
    size: int
    modified: float


class Unfinished(NamedTuple):
    """An upload that is under way, or was abandoned."""

    name: str
    stat: Stat
    discard: Callable[[], None]


class Storage(Protocol):
    """Where a store's bytes are kept. A write lands whole or not at all, and an unreachable place never looks empty."""

    url: str

    def check(self) -> None:
        """Fail within seconds if the place cannot be used."""

    def check_writable(self) -> None:
        """Fail unless the place can be written to safely. It leaves nothing behind."""

    def read(self, name: str) -> bytes | None: ...

    def read_range(self, name: str, start: int, length: int) -> bytes: ...

    def write(self, name: str, content: bytes) -> None: ...

    def create(self, name: str, content: bytes) -> bool:
        """Write only if `name` is absent, and say whether this call did."""

    def exists(self, name: str) -> bool: ...

    def delete(self, name: str) -> None: ...

    def names(self, folder: str) -> list[str]:
        """The sorted names of the files directly in `folder`."""

    def walk(self, folder: str) -> dict[str, Stat]:
        """Every file below `folder`, by its whole name, sorted."""

    def unfinished(self) -> list[Unfinished]: ...

    def move(self, name: str, new_name: str) -> None:
        """Rename a file. Raises FileNotFoundError when `name` is absent."""

    def upload(self, source: Path, name: str) -> None: ...

    def download(self, name: str, target: Path) -> object:
        """Copy a file to this machine. Raises FileNotFoundError when `name` is absent."""


class LocalStorage:
    """A folder. A new one is its owner's alone, and nothing in it is more open to others than the folder is."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def check(self) -> None:
        if not (existing := self._nearest_existing()).is_dir():
            raise InputError(f"The store {self.root} cannot be a folder: {existing} is a file. Choose another --store.")

    def check_writable(self) -> None:
        try:
            tempfile.NamedTemporaryFile(dir=self._nearest_existing(), suffix=PARTIAL_SUFFIX).close()
        except OSError as error:
            raise InputError(
                f"The store {self.root} cannot be written to ({error.strerror}). "
                "Check its permissions and its disk, or choose another --store."
            ) from error

    def read_range(self, name: str, start: int, length: int) -> bytes:
        with (self.root / name).open("rb") as file:
            return os.pread(file.fileno(), length, start)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with replacing(self._place_for(name)) as partial:
            partial.write_bytes(content)
            self._finish(partial)

    def create(self, name: str, content: bytes) -> bool:
        with partial_beside(self._place_for(name)) as partial:
            partial.write_bytes(content)
            self._finish(partial)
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

    def walk(self, folder: str) -> dict[str, Stat]:
        return {name: stat for name, stat in self._scan(folder).items() if not name.endswith(PARTIAL_SUFFIX)}

    def unfinished(self) -> list[Unfinished]:
        found = {name: stat for name, stat in self._scan("").items() if name.endswith(PARTIAL_SUFFIX)}
        return [Unfinished(name, stat, functools.partial(self.delete, name)) for name, stat in found.items()]

    def move(self, name: str, new_name: str) -> None:
        (self.root / name).replace(self._place_for(new_name))

    def upload(self, source: Path, name: str) -> None:
        with replacing(self._place_for(name)) as partial:
            link_or_copy(source, partial)
            self._finish(partial)

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self.root / name, target)

    def _place_for(self, name: str) -> Path:
        """The path of a file that is about to be written, with its folders made."""
        if not (self.root / name).parent.is_dir() or "/" not in name:
            folder = private_folder(make_folder(self.root))
            for part in Path(name).parent.parts:
                folder /= part
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    withhold(folder, like=self.root)
        return self.root / name

    def _finish(self, partial: Path) -> None:
        """Sync to the disk, so that after a power cut no manifest names a blob that never reached it."""
        withhold(partial, like=self.root)
        with partial.open("rb") as file:
            os.fsync(file.fileno())

    def _nearest_existing(self) -> Path:
        return next(path for path in (self.root, *self.root.parents) if path.exists())

    def _scan(self, folder: str) -> dict[str, Stat]:
        def unreadable(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = {}
        for parent, _, names in os.walk(self.root / folder, onerror=unreadable):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    stat = path.stat()  # a new link keeps its file's mtime, but moves its ctime
                    found[path.relative_to(self.root).as_posix()] = Stat(stat.st_size, stat.st_ctime)
        return dict(sorted(found.items()))
