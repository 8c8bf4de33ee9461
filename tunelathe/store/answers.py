"""Keeps endpoints' and teachers' answers. They were paid for, so `gc` never removes them.

An answer gets a file as it comes. When a step ends, the files whose keys begin alike are packed into one, which is
named by its SHA-256. A pack is written before its parts are deleted, so steps that pack at once lose nothing.
"""

import contextlib
import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tunelathe.errors import DamagedStoreError, TunelatheError
from tunelathe.files import sha256
from tunelathe.store.store import Record, Store

ANSWERS = "answers"
PACK_SUFFIX = ".jsonl"
_KEY_LENGTH = 64
_BEFORE_KEY = len('["')


class StoredAnswer(Record):
    answer: dict[str, Any]


class _Line(NamedTuple):
    """Where a packed answer is. Each line of a pack is the JSON of [KEY, ANSWER]."""

    pack: str
    start: int
    length: int


class StoredAnswers:
    """The answers as one step sees them. Several threads may use it at once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._packed: dict[str, dict[str, _Line]] = {}
        """By folder and key, for the folders that have been looked at."""
        self._locks = defaultdict[str, threading.Lock](threading.Lock)
        self._unpacked: set[str] = set()
        """The folders in which a single answer's file was read or written."""

    def get(self, key: str) -> dict[str, Any] | None:
        answer = self._single(_file(key))
        if answer is not None:
            self._unpacked.add(_folder(key))
            return answer
        try:
            return self._from_pack(key)
        except FileNotFoundError:  # another step has packed the folder anew
            self._packed.pop(_folder(key), None)
            return self._from_pack(key)

    def __setitem__(self, key: str, answer: dict[str, Any]) -> None:
        self._store.write(_file(key), StoredAnswer(answer=answer))
        self._unpacked.add(_folder(key))

    def pack(self) -> None:
        """Pack the folders that this step has used. What cannot be packed now stays as it is."""
        with contextlib.suppress(TunelatheError, OSError), ThreadPoolExecutor(8) as pool:
            list(pool.map(self._pack_folder, self._unpacked))

    def _single(self, name: str) -> dict[str, Any] | None:
        stored = self._store.read_if_whole(StoredAnswer, name)  # a damaged one is asked again
        return stored.answer if stored else None

    def _from_pack(self, key: str) -> dict[str, Any] | None:
        folder = _folder(key)
        with self._locks[folder]:
            lines = self._packed.get(folder)
            if lines is None:
                lines = self._packed[folder] = self._index(folder)
        if key not in lines:
            return None
        answer: dict[str, Any] = json.loads(self._store.storage.read_range(*lines[key]))[1]
        return answer

    def _index(self, folder: str) -> dict[str, _Line]:
        lines = {}
        for pack in self._files(folder, PACK_SUFFIX):
            start = 0
            for line in self._lines_of(pack):
                lines[_key_of(line)] = _Line(pack, start, len(line))
                start += len(line)
        return lines

    def _pack_folder(self, folder: str) -> None:
        singles = self._files(folder, ".json")
        packs = self._files(folder, PACK_SUFFIX)
        if len(singles) + len(packs) < 2:
            return
        lines: dict[str, bytes] = {}
        parts = []
        for pack in packs:
            found = {_key_of(line): line for line in self._lines_of(pack)}
            lines |= found
            parts += [pack] if found else []
        for name in singles:  # last, since a single answer is newer than a packed one
            answer = self._single(name)
            if answer is not None:
                key = name.removeprefix(f"{folder}/").removesuffix(".json")
                lines[key] = json.dumps([key, answer], separators=(",", ":")).encode() + b"\n"
                parts.append(name)
        content = b"".join(lines.values())
        whole = f"{folder}/{sha256(content)}{PACK_SUFFIX}"
        if content:
            self._store.storage.write(whole, content)
        for name in set(parts) - {whole}:
            self._store.storage.delete(name)

    def _files(self, folder: str, suffix: str) -> list[str]:
        return [f"{folder}/{name}" for name in self._store.storage.names(folder) if name.endswith(suffix)]

    def _lines_of(self, pack: str) -> list[bytes]:
        with contextlib.suppress(DamagedStoreError):  # its answers are asked again
            return read_pack(self._store, pack).splitlines(keepends=True)
        return []


def answers_by_file(store: Store) -> Iterator[tuple[str, list[bytes]]]:
    """Each file's name and its answers as JSON: the lines of a pack, or all of a single answer's file."""
    names = list(store.storage.walk(ANSWERS))
    with ThreadPoolExecutor(8) as pool:
        for name, content in zip(names, pool.map(store.storage.read, names), strict=True):
            yield name, (content or b"").splitlines(keepends=True) if name.endswith(PACK_SUFFIX) else [content or b""]


def keep_only(store: Store, name: str, lines: list[bytes]) -> None:
    """Replace a file with a pack of some of its lines, if any are left."""
    if content := b"".join(lines):
        store.storage.write(f"{name.rpartition('/')[0]}/{sha256(content)}{PACK_SUFFIX}", content)
    store.storage.delete(name)


def read_pack(store: Store, name: str) -> bytes:
    """A pack's content, which is empty if the pack is gone."""
    content = store.storage.read(name)
    if content is not None and not name.endswith(sha256(content) + PACK_SUFFIX):
        raise DamagedStoreError(f"{store.url}/{name} is damaged. Run `tunelathe verify --repair`.")
    return content or b""


def _key_of(line: bytes) -> str:
    return line[_BEFORE_KEY : _BEFORE_KEY + _KEY_LENGTH].decode()


def _folder(key: str) -> str:
    return f"{ANSWERS}/{key[:2]}"


def _file(key: str) -> str:
    return f"{_folder(key)}/{key}.json"
