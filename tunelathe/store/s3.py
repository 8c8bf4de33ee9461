"""S3 through s3fs, with the settings that keep it truthful under faults, and its errors put into words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.exceptions
import s3fs

from tunelathe.errors import InputError, TransientError, UnreachableError

# s3fs's own 50 MiB x 10 takes over a gigabyte for one file.
_TRANSFER = {"chunksize": 16 * 2**20, "max_concurrency": 4}
_PATIENT = {"retries": {"mode": "standard", "max_attempts": 10}}
_IMPATIENT = {"retries": {"mode": "standard", "total_max_attempts": 1}, "connect_timeout": 4, "read_timeout": 4}


def _filesystem(config: dict[str, Any]) -> s3fs.S3FileSystem:
    # The listing cache hides what other workers wrote; the instance cache would keep old credentials.
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=config)


class S3Backend:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        if not self._bucket:
            raise InputError(f"{url} names no bucket. Write s3://BUCKET/PREFIX.")
        self._fs = _filesystem(_PATIENT)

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

    def read(self, name: str) -> bytes | None:
        with self._explained():
            try:
                content: bytes = self._fs.cat_file(self._path(name))
            except FileNotFoundError as error:
                if _code(error) == "NoSuchBucket":
                    self.check()
                return None
        return content

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            self._fs.pipe_file(self._path(name), content)

    def create(self, name: str, content: bytes) -> bool:
        with self._explained():
            try:
                self._fs.pipe_file(self._path(name), content, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _code(error) == "PreconditionFailed":
                    return False
                raise
        return True

    def exists(self, name: str) -> bool:
        return self.stat(name) is not None

    def stat(self, name: str) -> tuple[str, int] | None:
        """An object's ETag and size."""
        with self._explained():
            try:
                head = self._fs.call_s3("head_object", Bucket=self._bucket, Key=self._key(name))
            except FileNotFoundError:
                return None
        return head["ETag"].strip('"'), head["ContentLength"]

    def delete(self, name: str) -> None:
        with self._explained():
            self._fs.rm_file(self._path(name))

    def names(self, folder: str) -> list[str]:
        return list(self.objects(folder, deep=False))

    def objects(self, folder: str, *, deep: bool) -> dict[str, tuple[str, int]]:
        """The ETag and size of each object under `folder`, by its name from there, sorted."""
        prefix = self._key(f"{folder}/" if folder else "")
        query = {"Bucket": self._bucket, "Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found = {}
        with self._explained():
            while True:
                page = self._fs.call_s3("list_objects_v2", **query)
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        found[item["Key"].removeprefix(prefix)] = (item["ETag"].strip('"'), item["Size"])
                if not page.get("IsTruncated"):
                    return dict(sorted(found.items()))
                query["ContinuationToken"] = page["NextContinuationToken"]

    def upload(self, source: Path, name: str) -> None:
        with self._explained():
            self._fs.put_file(str(source), self._path(name), **_TRANSFER)

    def download(self, name: str, target: Path) -> None:
        with self._explained():
            self._fs.get_file(self._path(name), str(target), **_TRANSFER)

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
        except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError, TimeoutError) as error:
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
