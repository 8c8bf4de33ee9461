"""Pins users' files, local or on S3, to one version, and later fetches exactly that version."""

import functools
import glob
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tunelathe.environment import home
from tunelathe.errors import InputError, suggestion
from tunelathe.files import canonical_json, file_sha256, files_under, replacing, sha256
from tunelathe.progress import Progress
from tunelathe.work.base import Context, PinnedFile, PinnedFiles

if TYPE_CHECKING:
    from tunelathe.store.s3 import S3Storage

Choose = Callable[[list[str]], list[str]]
"""Picks the wanted files among the names in a folder."""

_REMEMBER_FROM_BYTES = 32 * 2**20
_SETTLED_SECONDS = 5
_START = "start-sha256:"
_WILDCARD = re.compile(r"[*?]|\[.+]")


def pin_files(location: str, choose: Choose) -> PinnedFiles:
    """Pin the file at `location`, or the files that `choose` picks in the folder or among the glob's matches."""
    if location.startswith("s3://"):
        return _pin_s3(location, choose)
    if "://" in location:
        raise InputError(f"Cannot read {location}: only paths and s3:// addresses are supported.")
    path = Path(location)
    try:
        if path.is_file():
            return {path.name: _pin_local(path)}
        if path.is_dir():
            return {name: _pin_local(path / name) for name in choose(list(files_under(path)))}
        if _WILDCARD.search(location):
            return _pin_local_glob(path, choose)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggestion(path.name, neighbours)
    raise InputError(
        f"{path} does not exist. {hint if hint.endswith('?') else 'Relative paths start at the folder of the recipe.'}"
    )


def pin_growing(file: PinnedFile) -> PinnedFile:
    """Pin a small file that is still being added to, by all that it holds now."""
    content = _read(file.location)
    return PinnedFile(location=file.location, version=f"{_START}{sha256(content)}", size=len(content))


def _read(location: str) -> bytes:
    if not location.startswith("s3://"):
        return Path(location).read_bytes()
    bucket, key = open_bucket(location)
    return bucket.read(key) or b""


def fetch_files(files: PinnedFiles, folder: Path, context: Context) -> None:
    total, done = sum(file.size for file in files.values()), 0
    for name, file in files.items():
        context.progress(Progress(PurePosixPath(name).name, done, total))
        fetch_file(file, folder / name)
        done += file.size


def fetch_file(file: PinnedFile, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    version = None
    with suppress(FileNotFoundError):
        if file.version.startswith(_START):
            target.write_bytes(content := _read(file.location)[: file.size])
            version = f"{_START}{sha256(content)}"
        elif file.location.startswith("s3://"):
            bucket, key = open_bucket(file.location)
            version = f"etag:{bucket.download(key, target)}"
        else:
            shutil.copyfile(file.location, target)
            version = f"sha256:{file_sha256(target)}"
    if version != file.version:
        raise InputError(f"{file.location} changed after the run began. Start a new run.")


def _pin_local_glob(pattern: Path, choose: Choose) -> PinnedFiles:
    base = next(parent for parent in pattern.parents if parent.is_dir())  # a real folder's name is no pattern
    matches = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    names = sorted(
        Path(name).as_posix() for name in matches if (base / name).is_file() and ".." not in Path(name).parts
    )
    if not names:
        raise InputError(f"No file matches {pattern}. Relative paths start at the folder of the recipe.")
    return {name: _pin_local(base / name) for name in choose(names)}


def _pin_local(path: Path) -> PinnedFile:
    stat = path.stat()
    return PinnedFile(location=str(path), version=f"sha256:{_remembered_sha256(path, stat)}", size=stat.st_size)


def _remembered_sha256(path: Path, stat: os.stat_result) -> str:
    """A file's digest, remembered until the file changes.

    Weights are hashed once. Any write moves a file's ctime, which programs cannot set back.
    """
    if stat.st_size < _REMEMBER_FROM_BYTES or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return file_sha256(path)
    state = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    memo = home() / "cache" / "digests" / sha256(canonical_json(state))
    if not memo.exists():
        with replacing(memo) as partial:
            partial.write_text(file_sha256(path))
    return memo.read_text()


def _pin_s3(url: str, choose: Choose) -> PinnedFiles:
    from tunelathe.store.s3_errors import DeniedError

    bucket, key = open_bucket(url)
    may_be_object, is_denied = bool(key) and not key.endswith("/"), False
    try:
        if may_be_object and (stat := bucket.stat(key, "quick")):
            return {PurePosixPath(key).name: PinnedFile(location=url, version=f"etag:{stat[0]}", size=stat[1])}
    except DeniedError:  # Amazon S3 says the same of an absent object, to those who may not list the whole bucket
        is_denied = True
    try:
        folder, objects = _list_s3(bucket, key.rstrip("/"))
    except DeniedError:
        if not may_be_object or _WILDCARD.search(key):
            raise
        folder, objects, is_denied = key, {}, True
    if not objects and is_denied:
        raise InputError(
            f"There is nothing at {url} that these credentials may read. Check the address, "
            "and that their policy allows s3:GetObject, and s3:ListBucket for a folder."
        )
    if not objects:
        raise InputError(f"There is nothing at {url}. Check the address.")
    # An object's name becomes a path here, so it must stay inside the folder.
    names = [name for name in objects if not {"", ".", ".."} & set(name.split("/"))]
    base = f"{bucket.url}/{folder}".rstrip("/")
    return {
        name: PinnedFile(location=f"{base}/{name}", version=f"etag:{objects[name][0]}", size=objects[name][1])
        for name in choose(names)
    }


def _list_s3(bucket: "S3Storage", key: str) -> tuple[str, dict[str, tuple[str, int]]]:
    """The folder that a prefix or a glob starts in, and the ETag and size of each object that it names there."""
    from fsspec.utils import glob_translate

    bucket.check(key)
    objects = bucket.objects(key, deep=True)
    if objects or not (wildcard := _WILDCARD.search(key)):
        return key, objects
    folder = key[: wildcard.start()].rpartition("/")[0]
    pattern = re.compile(glob_translate(key.removeprefix(f"{folder}/")))
    return folder, {name: stat for name, stat in bucket.objects(folder, deep=True).items() if pattern.match(name)}


def open_bucket(url: str) -> tuple["S3Storage", str]:
    """The bucket that an address is in, and the key there. The files of one bucket share its connections."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _shared_bucket(bucket, settings, os.getpid()), key


@functools.lru_cache(maxsize=16)
def _shared_bucket(bucket: str, *_cache_keys: object) -> "S3Storage":
    from tunelathe.store.s3 import S3Storage

    return S3Storage(f"s3://{bucket}")
