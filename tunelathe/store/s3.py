"""S3 through s3fs, with the settings that keep it truthful under faults, and its errors put into words."""

import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import botocore.exceptions
import s3fs

from tunelathe.errors import InputError, TransientError, UnreachableError
from tunelathe.store.multipart import PART_BYTES, PARTS_AT_ONCE, upload_in_parts
from tunelathe.store.storage import Stat, Unfinished

# s3fs's own 50 MiB x 10 takes over a gigabyte for one file.
_DOWNLOAD = {"chunksize": PART_BYTES, "max_concurrency": PARTS_AT_ONCE}
_OUTAGE_SECONDS = 90
_PATIENT = {"retries": {"mode": "standard", "max_attempts": 3}}
_IMPATIENT = {"retries": {"mode": "standard", "total_max_attempts": 1}, "connect_timeout": 4, "read_timeout": 4}
_AWAY = (
    aiohttp.ClientError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    ConnectionError,
    TimeoutError,
)


def _filesystem(config: dict[str, Any]) -> s3fs.S3FileSystem:
    # The listing cache hides what other workers wrote; the instance cache would keep old credentials.
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=config)


class S3Storage:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        if not self._bucket:
            raise InputError(f"{url} names no bucket. Write s3://BUCKET/PREFIX.")
        self._fs = _filesystem(_PATIENT)

    @functools.cached_property
    def _uploader(self) -> s3fs.S3FileSystem:
        """The client for large uploads.

        Over plain HTTP, botocore would hash each part to sign it, on one thread. Each carries a CRC regardless.
        """
        return _filesystem(_PATIENT | {"s3": {"payload_signing_enabled": False}})

    def check(self) -> None:
        probe = _filesystem(_IMPATIENT)
        probe.retries = 1
        with self._explained():
            try:
                probe.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=self._key(""), MaxKeys=1)
            except FileNotFoundError as error:
                raise InputError(
                    f"The bucket '{self._bucket}' does not exist at {_endpoint()}. Create it, or correct {self.url}."
                ) from error

    def check_writable(self) -> None:
        name = f"leases/probe.{uuid.uuid4().hex}"
        self.write(name, b"")
        self.delete(name)

    def read(self, name: str) -> bytes | None:
        try:  # without max_concurrency, s3fs first asks for the size
            return bytes(self._call(self._fs.cat_file, self._path(name), max_concurrency=1))
        except FileNotFoundError as error:
            if _code(error) == "NoSuchBucket":
                self.check()
            return None

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return bytes(self._call(self._fs.cat_file, self._path(name), start=start, end=start + length))

    def write(self, name: str, content: bytes) -> None:
        self._call(self._fs.pipe_file, self._path(name), content)

    def create(self, name: str, content: bytes) -> bool:
        def attempt() -> bool:
            try:
                self._fs.pipe_file(self._path(name), content, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _code(error) == "PreconditionFailed":
                    return False
                raise
            return True

        return bool(self._call(attempt))

    def exists(self, name: str) -> bool:
        return self.stat(name) is not None

    def stat(self, name: str) -> tuple[str, int] | None:
        """An object's ETag and size."""
        try:
            head = self._request("head_object", Key=self._key(name))
        except FileNotFoundError:
            return None
        return head["ETag"].strip('"'), head["ContentLength"]

    def delete(self, name: str) -> None:
        self._request("delete_object", Key=self._key(name))

    def names(self, folder: str) -> list[str]:
        return list(self.objects(folder, deep=False))

    def objects(self, folder: str, *, deep: bool) -> dict[str, tuple[str, int]]:
        """The ETag and size of each object under `folder`, by its name from there, sorted."""
        return {name: (item["ETag"].strip('"'), item["Size"]) for name, item in self._list(folder, deep).items()}

    def walk(self, folder: str) -> dict[str, Stat]:
        items = self._list(folder, True).items()
        return {f"{folder}/{name}": Stat(item["Size"], item["LastModified"].timestamp()) for name, item in items}

    def unfinished(self) -> list[Unfinished]:
        found: list[Unfinished] = []
        query: dict[str, str] = {}  # with a prefix, MinIO lists only the object of exactly that name
        while True:
            page = self._request("list_multipart_uploads", **query)
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(self._key("")):
                    discard = functools.partial(self._abort, upload["Key"], upload["UploadId"])
                    name = upload["Key"].removeprefix(self._key(""))
                    found.append(Unfinished(name, Stat(0, upload["Initiated"].timestamp()), discard))
            if not page.get("IsTruncated"):
                return found
            query = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def move(self, name: str, new_name: str) -> None:
        self._call(self._fs.cp_file, self._path(name), self._path(new_name))
        self.delete(name)

    def upload(self, source: Path, name: str) -> None:
        if source.stat().st_size <= PART_BYTES:
            self._call(self._uploader.put_file, str(source), self._path(name))
        else:
            request = functools.partial(self._uploader.call_s3, Bucket=self._bucket, Key=self._key(name))
            self._call(upload_in_parts, request, source)

    def download(self, name: str, target: Path) -> None:
        self._call(self._fs.get_file, self._path(name), str(target), **_DOWNLOAD)

    def _abort(self, key: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._request("abort_multipart_upload", Key=key, UploadId=upload)

    def _list(self, folder: str, deep: bool) -> dict[str, dict[str, Any]]:
        prefix = self._key(f"{folder}/" if folder else "")
        query = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found: dict[str, dict[str, Any]] = {}
        while True:
            page = self._request("list_objects_v2", **query)
            items = page.get("Contents", [])
            found |= {item["Key"].removeprefix(prefix): item for item in items if not item["Key"].endswith("/")}
            if not page.get("IsTruncated"):
                return dict(sorted(found.items()))
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _request(self, operation: str, **parameters: Any) -> Any:
        return self._call(self._fs.call_s3, operation, Bucket=self._bucket, **parameters)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Make a request, sitting out a short outage so that finished work is not lost for want of storing it."""
        deadline = None
        while True:
            try:
                with self._explained():
                    return function(*arguments, **options)
            except TransientError:
                deadline = deadline or time.monotonic() + _OUTAGE_SECONDS
                if time.monotonic() >= deadline:
                    raise
                time.sleep(2)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._key(name)}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (botocore.exceptions.NoCredentialsError, botocore.exceptions.PartialCredentialsError) as error:
            raise InputError(
                f"No credentials for {self.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from error
        except _AWAY as error:
            raise UnreachableError(
                f"Cannot reach {self.url} at {_endpoint()}. "
                "Check AWS_ENDPOINT_URL, the network, and that the server is up."
            ) from error
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise InputError(
                f"Cannot use {self.url}: {str(error).splitlines()[-1]}. Check it and the AWS_* variables."
            ) from error
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not _code(error):
                raise  # an absent object, or the local disk
            if isinstance(error, PermissionError):
                raise InputError(
                    f"{_endpoint()} refused access to {self.url} ({_code(error)}). "
                    "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy."
                ) from error
            raise TransientError(f"{_endpoint()} failed on {self.url} ({_code(error)}: {error}). Try again.") from error


def _code(error: OSError) -> str | None:
    """S3's own name for an error, which s3fs translates into look-alike OSErrors."""
    response = getattr(error.__cause__, "response", None) or {}
    code: str | None = response.get("Error", {}).get("Code")
    return code


def _endpoint() -> str:
    url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return urlsplit(url).netloc.rpartition("@")[2] or url if url else "Amazon S3"
