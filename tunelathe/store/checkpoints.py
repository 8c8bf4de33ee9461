"""One step's checkpoints. They are kept apart from the blobs, which others may share, so old ones can simply go."""

import contextlib
import itertools
import shutil
import uuid
from pathlib import Path

from tunelathe.errors import DamagedStoreError, TunelatheError, describe
from tunelathe.files import file_sha256, files_under
from tunelathe.store.store import Record, Store
from tunelathe.work.base import Checkpoints, Node

_KEPT = 2  # the last, and one to fall back on if that is damaged


class Checkpoint(Record):
    files: dict[str, str]
    """The SHA-256 of each. They lie beside this record, under its name, and are written before it."""
    run: str | None = None
    nodes: int = 1
    """Each node after the first stores its own files, and then a record of them as NAME.RANK."""


class StoredCheckpoints(Checkpoints):
    """A step's checkpoints, filed under its key, so that none outlives a change to what it was made from."""

    def __init__(
        self, store: Store, key: str, notices: list[str], run: str | None = None, node: Node | None = None
    ) -> None:
        self._store, self._folder, self._notices, self._run = store, f"checkpoints/{key}", notices, run
        self._node = node or Node(gang=uuid.uuid4().hex[:8], rank=0, count=1)  # two attempts may be alive at once
        self._saves = itertools.count()

    def save(self, step: int, folder: Path) -> None:
        """Store a checkpoint. If that fails, training goes on: ending it would lose what the checkpoint was to keep."""
        try:
            self._save(step, folder)
        except (TunelatheError, OSError) as error:
            self._notices.append(f"The checkpoint of step {step} could not be stored. {describe(error)}")

    def load(self, target: Path) -> bool:
        """Fill `target` with the newest whole checkpoint, if there is one."""
        for name in self._finished():
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            if self._fetch(name, target):
                return True
            self._notices.append(f"The checkpoint of step {int(name[:12])} was damaged, and was passed over.")
            self._store.storage.delete(f"{self._folder}/{name}")
        return False

    def clear(self) -> None:
        self._remove(up_to="~")

    def clear_other_runs(self) -> None:
        """Remove other runs' checkpoints, to start afresh. A second try of the same run still continues."""
        for name in self._records():
            record = self._store.read_if_whole(Checkpoint, f"{self._folder}/{name}")  # `load` tells of a damaged one
            if record and record.run != self._run:
                self.clear()
                return

    def _save(self, step: int, folder: Path) -> None:
        node, files = self._node, files_under(folder)
        name = f"{step:012d}-{node.gang}-{next(self._saves):06d}"
        for file, path in files.items():
            self._store.storage.upload(path, f"{self._folder}/{name}.{file}")
        digests = {file: file_sha256(path) for file, path in files.items()}
        self._store.write(
            self._record_file(name, node.rank), Checkpoint(files=digests, run=self._run, nodes=node.count)
        )
        if not node.rank and (older := self._finished()[_KEPT:]):
            self._remove(up_to=older[0])

    def _fetch(self, name: str, target: Path) -> bool:
        with contextlib.suppress(FileNotFoundError, DamagedStoreError):
            files = self._files(name)
            for file in files or ():
                self._store.storage.download(f"{self._folder}/{name}.{file}", target / Path(file).name)
            return files == {file: file_sha256(path) for file, path in files_under(target).items()}
        return False

    def _files(self, name: str) -> dict[str, str] | None:
        """A checkpoint's files with their digests, or None unless every node has stored its part."""
        files: dict[str, str] = {}
        for rank in itertools.count():
            if (record := self._store.read(Checkpoint, self._record_file(name, rank))) is None:
                return None
            files |= record.files
            if rank + 1 == record.nodes:
                break
        return files

    def _finished(self) -> list[str]:
        def is_finished(name: str) -> bool:
            with contextlib.suppress(DamagedStoreError):  # `load` says so
                return self._files(name) is not None
            return True

        return list(filter(is_finished, self._records()))

    def _record_file(self, name: str, rank: int) -> str:
        return f"{self._folder}/{name}" + (f".{rank}" if rank else "")

    def _records(self) -> list[str]:
        return [name for name in reversed(self._store.storage.names(self._folder)) if "." not in name]

    def _remove(self, up_to: str) -> None:
        """Delete checkpoints.

        A record sorts before its files, so it goes first. Files of saves that never finished go too.
        """
        for name in self._store.storage.names(self._folder):
            if name.partition(".")[0] <= up_to:
                self._store.storage.delete(f"{self._folder}/{name}")
