"""The download cache: one folder for each URL, holding its last good copy and the record that vouches for it."""

import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ValidationError

from tunelathe.download.credentials import redact
from tunelathe.download.pins import is_offline
from tunelathe.download.transfer import Transfer
from tunelathe.environment import home, make_folder
from tunelathe.errors import InputError, TransientError, UnreachableError
from tunelathe.files import file_sha256, sha256, write_json
from tunelathe.progress import OnProgress

_SUFFIX_OF_TYPE = {"text/csv": ".csv", "text/tab-separated-values": ".tsv"}


class Copy(BaseModel):
    name: str
    sha256: str
    size: int
    validator: str | None
    hops: list[str]
    stamp: str
    """Differs between any two downloads."""


class CachedUrl:
    """A URL and its copy on this machine.

    `check` is given every address that the URL leads to, and raises to forbid one.
    """

    def __init__(self, url: str, check: Callable[[str], None], progress: OnProgress) -> None:
        self._url, self._check, self._progress = url, check, progress
        self._folder = home() / "cache" / "downloads" / sha256(url.encode())

    def refresh(
        self, notices: list[str], *, expected: str | None = None, force: bool = False, must_be_fresh: bool = False
    ) -> Copy:
        """Bring the copy up to date. When the server cannot answer, the last good copy serves, with a notice.

        With `must_be_fresh` it serves only if it has the `expected` digest.
        """
        before = self._copy()
        with self._locked():
            copy = self._copy()
            if copy and expected and copy.sha256 != expected:
                copy = None
            if copy and copy != before:  # another process fetched it while this one waited
                return self._allowed(copy)
            try:
                return self._download(None if force else copy, expected)
            except TransientError as error:
                if copy is None or force or (must_be_fresh and not expected):
                    raise
                why = "HF_HUB_OFFLINE is set" if is_offline() else str(error).split(". ")[0]
                notices.append(f"{why}, so the last good copy of {redact(self._url)} is used.")
                return self._allowed(copy)

    def copy_to(self, target: Path, digest: str) -> None:
        """Write the content that was pinned, from the cache if it is there and sound."""
        with self._locked():
            copy = self._copy()
            if copy and copy.sha256 == digest == file_sha256(self._folder / digest):
                self._allowed(copy)
            elif self._download(None, None).sha256 != digest:
                raise InputError(f"{redact(self._url)} changed after the run began. Start a new run.")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / digest, target)

    def _locked(self) -> BaseFileLock:
        return FileLock(make_folder(self._folder) / "lock")

    def _copy(self) -> Copy | None:
        try:
            copy = Copy.model_validate_json((self._folder / "copy.json").read_bytes())
            return copy if (self._folder / copy.sha256).stat().st_size == copy.size else None
        except (FileNotFoundError, ValidationError):
            return None

    def _allowed(self, copy: Copy) -> Copy:
        """Check the cached copy's addresses too. Someone who was allowed more may have filled the cache."""
        for hop in copy.hops:
            self._check(hop)
        return copy

    def _download(self, known: Copy | None, expected: str | None) -> Copy:
        if is_offline():
            raise UnreachableError(f"{redact(self._url)} must be downloaded, and HF_HUB_OFFLINE is set. Unset it.")
        transfer = Transfer(self._url, self._folder / "download.part", self._check, self._progress)
        if not transfer.run(known.validator if known else None):
            assert known is not None
            # Equal ETags at two addresses say nothing about their contents.
            return known if known.hops == transfer.hops else self._download(None, expected)
        digest = file_sha256(transfer.partial)
        if expected and digest != expected:
            transfer.partial.unlink()
            raise InputError(
                f"{redact(self._url)} has the SHA-256 {digest}, not {expected}. "
                "If the file was meant to change, update the source's `sha256`."
            )
        content = transfer.partial.replace(self._folder / digest)
        copy = Copy(
            name=_file_name(transfer),
            sha256=digest,
            size=content.stat().st_size,
            validator=transfer.validator,
            hops=transfer.hops,
            stamp=uuid.uuid4().hex,
        )
        write_json(self._folder / "copy.json", copy.model_dump())
        for old in self._folder.glob("?" * len(digest)):
            if old != content:
                old.unlink()
        return copy


def _file_name(transfer: Transfer) -> str:
    """The first name on offer that has a file's suffix rather than a script's, made safe as a file's name."""
    offered = re.search(r'filename="?([^";]+)', transfer.headers.get("Content-Disposition", ""))
    paths = [urlsplit(transfer.url).path, offered[1] if offered else "", *(urlsplit(hop).path for hop in transfer.hops)]
    names = [re.sub(r"[^\w.+ -]", "_", unquote(path).rpartition("/")[2])[-60:].strip(". ") for path in paths]
    suffix = _SUFFIX_OF_TYPE.get(transfer.headers.get("Content-Type", "").partition(";")[0], "")
    files = (name for name in names if "." in name and not re.search(r"\.(php|aspx?|ashx|jsp|cgi|do)$", name, re.I))
    return next(files, (names[0] or "download") + suffix)
