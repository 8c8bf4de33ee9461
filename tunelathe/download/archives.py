"""Unpacks archives: only plain files, never outside their folder, and never more than the limit."""

import bz2
import gzip
import lzma
import math
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tunelathe.errors import InputError

LIMIT_VARIABLE = "TUNELATHE_MAX_UNPACKED_GB"
_DEFAULT_GB = 20
_MOST_FILES = 100_000
_ANY_GROWTH_BYTES = 100_000_000
_MOST_GROWTH = 10_000
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$", re.I)
_BUNDLE = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)$", re.I)
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)


class Budget:
    """What one source of `packed_bytes` may still unpack to. A limit that the user has set stands alone."""

    def __init__(self, name: str, packed_bytes: int = 0, most_growth: int = _MOST_GROWTH) -> None:
        self._name = name
        self._packed = packed_bytes
        self._most_growth = math.inf if os.environ.get(LIMIT_VARIABLE) else most_growth
        self._files = self._spent = 0
        try:
            self._gigabytes = float(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB)
        except ValueError:
            raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes.") from None

    def expect(self, size: int, files: int = 0) -> None:
        self._files += files
        if self._files > _MOST_FILES:
            raise InputError(f"{self._name} holds more than {_MOST_FILES:,} files. Join them into fewer.")
        if self._packed and self._spent + size > max(_ANY_GROWTH_BYTES, self._packed * self._most_growth):
            raise InputError(
                f"{self._name} unpacks to more than {self._most_growth:,} times its own size. "
                f"If that is right, set {LIMIT_VARIABLE} to the gigabytes that it needs."
            )
        if self._spent + size > self._gigabytes * 1e9:
            raise InputError(
                f"{self._name} unpacks to more than {self._gigabytes:g} GB. If that is right, raise {LIMIT_VARIABLE}."
            )

    def spend(self, size: int) -> None:
        self.expect(size)
        self._spent += size


def is_bundle(name: str) -> bool:
    """Whether it holds files with names of their own."""
    return bool(_BUNDLE.search(name))


def is_archive(name: str) -> bool:
    return is_bundle(name) or bool(_COMPRESSED.search(name))


def inner_name(name: str) -> str:
    """A compressed file's name once it is unpacked: rows.jsonl for rows.jsonl.gz."""
    return _COMPRESSED.sub("", name)


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """The content of `file`, whose first bytes say how it is compressed: servers and browsers often undo that."""
    magic = file.read(6)
    file.seek(0)
    stream: Any = file
    if magic.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif re.match(rb"BZh\d", magic):
        stream = bz2.BZ2File(file)
    elif magic == b"\xfd7zXZ\0":
        stream = lzma.LZMAFile(file)  # noqa: SIM115
    elif magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        stream = pa.CompressedInputStream(file, "zstd")
    try:
        yield stream
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and (error.errno or stream is file):
            raise  # the disk or the network
        raise InputError(f"{name} cannot be unpacked ({error}). Download or pack it again.") from None


def unpack(archive: Path, target: Path, budget: Budget) -> None:
    """Unpack a bundle as the folder `target`, or a compressed file as the file `target`."""
    name = archive.name
    with archive.open("rb") as file, decompressed(file, name) as stream:
        if not is_bundle(name):
            _write(stream, target, budget)
        elif name.lower().endswith(".zip"):
            with zipfile.ZipFile(stream) as bundle:
                entries = [e for e in bundle.infolist() if not e.is_dir() and not stat.S_ISLNK(e.external_attr >> 16)]
                budget.expect(sum(entry.file_size for entry in entries), len(entries))
                for entry in entries:
                    with bundle.open(entry) as content:
                        _write(content, _inside(target, entry.filename, name), budget)
        else:
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                for member in tar:
                    budget.expect(member.size, 1)
                    if member.isfile() and (inside := tar.extractfile(member)):
                        _write(inside, _inside(target, member.name, name), budget)


def _inside(folder: Path, member: str, archive: str) -> Path:
    path = PurePosixPath(member.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or re.match(r"[A-Za-z]:", member):
        raise InputError(f"{archive} holds '{member}', which points outside its folder. Pack it again.")
    return folder / path


def _write(content: IO[bytes], target: Path, budget: Budget) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            while chunk := content.read(2**20):
                budget.spend(len(chunk))
                file.write(chunk)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"Two files unpack to {target.name}. Remove one of them.") from None
