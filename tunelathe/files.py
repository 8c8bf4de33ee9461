"""Local file operations that every layer shares: hashing, canonical JSON, and writes that land whole or not at all."""

import hashlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunelathe.environment import make_folder
from tunelathe.errors import InputError

PARTIAL_SUFFIX = ".partial"


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def canonical_json(value: object) -> bytes:
    """The one spelling of `value` that is hashed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def read_json(path: Path) -> dict[str, Any]:
    """A model's or a tokenizer's configuration; empty when the file is absent."""
    return parse_json(path.read_bytes(), path.name) if path.exists() else {}


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). Repair it or download it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. Repair it or download it again.")
    return value


def write_json(path: Path, value: object) -> None:
    # Replaced, not rewritten: the old file may be a hard link to a stored blob.
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def files_under(folder: Path) -> dict[str, Path]:
    """Every file below `folder` by its relative POSIX name, in sorted order."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return dict(sorted(found.items()))


def size_of(path: Path) -> int:
    """The size of a file, or of all in a folder."""
    return sum(file.stat().st_size for file in files_under(path).values()) if path.is_dir() else path.stat().st_size


def copy_files(source: Path, target: Path) -> None:
    """Copy a folder's files over those in `target`, as writable files that share nothing with either."""
    for name, path in files_under(source).items():
        with replacing(target / name) as partial:
            shutil.copyfile(path, partial)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def remove_path(path: Path) -> None:
    """Remove a file, or as much as can be of a folder. It may be gone already."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder that is removed afterwards, even when SIGTERM ends the process."""
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    with tempfile.TemporaryDirectory() as folder:
        if is_ours:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            yield Path(folder)
        finally:
            if is_ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """An unused name next to `path`. The file or folder left under it is removed afterwards."""
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
    finally:
        remove_path(partial)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or folder under the yielded name; it becomes `path` only if the block succeeds."""
    with partial_beside(path) as partial:
        yield partial
        partial.replace(path)
