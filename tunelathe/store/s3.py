"""The storage of a bucket on S3, or on a server that speaks its protocol."""

import functools
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import s3fs
from fsspec.asyn import sync

from tunelathe.errors import InputError, TransientError
from tunelathe.store import multipart
from tunelathe.store.s3_client import Mode, S3Client
from tunelathe.store.s3_errors import AWAY, code_of, status_of
from tunelathe.store.storage import Stat, Unfinished

_FRESH_STARTS = 3


class S3Storage:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        if not self._bucket:
            raise InputError(f"{url} names no bucket. Write s3://BUCKET/PREFIX.")
        self._client = S3Client(self._bucket)
        self._is_probed = False

    def check(self, folder: str = "") -> None:
        prefix = self._key(f"{folder}/" if folder else "")
        try:
            self._request("list_objects_v2", prefix, "quick", Prefix=prefix, MaxKeys=1)
        except FileNotFoundError as error:  # a missing bucket is named as such, so this is no answer of S3's
            raise InputError(
                f"The bucket '{self._bucket}' does not exist at {self._client.server}. "
                f"Check AWS_ENDPOINT_URL and {self.url}."
            ) from error

    def check_writable(self) -> None:
        """Fail unless the server refuses to create one name twice. Locks and promotions rely on that."""
        name = f"leases/probe.{uuid.uuid4().hex}"
        try:
            # Three times, since a gc may remove the file between two.
            is_conditional = not all(self._create(name, b"") for _ in range(3))
        except InputError as error:
            if status_of(error.__cause__ or error) != 501:
                raise
            is_conditional = False
        self.delete(name)
        if not is_conditional:
            raise InputError(
                f"{self._client.server} does not honour conditional writes (If-None-Match), so runs would overwrite "
                f"each other's promotions in {self.url}. Upgrade the server, let that header through any proxy, "
                "or choose another --store. Google Cloud Storage cannot be a store, since its writes ignore the header."
            )
        self._is_probed = True

    def read(self, name: str) -> bytes | None:
        try:  # without max_concurrency, s3fs first asks for the size
            return bytes(
                self._client.call(self._key(name), lambda s3: s3.cat_file(self._path(name), max_concurrency=1))
            )
        except FileNotFoundError:
            return None

    def read_range(self, name: str, start: int, length: int) -> bytes:
        span = {"start": start, "end": start + length}
        try:
            return bytes(self._client.call(self._key(name), lambda s3: s3.cat_file(self._path(name), **span)))
        except OSError as error:
            if status_of(error) != 416:
                raise
            return b""  # it starts past the end

    def write(self, name: str, content: bytes) -> None:
        self._client.call(self._key(name), lambda s3: s3.pipe_file(self._path(name), content))

    def create(self, name: str, content: bytes) -> bool:
        self._probe_once()
        return self._create(name, content)

    def exists(self, name: str) -> bool:
        return self.stat(name) is not None

    def stat(self, name: str, mode: Mode = "patient") -> tuple[str, int] | None:
        """An object's ETag and size."""
        try:
            head = self._on_object("head_object", name, mode)
        except FileNotFoundError:
            return None
        return head["ETag"].strip('"'), head["ContentLength"]

    def delete(self, name: str) -> None:
        self._on_object("delete_object", name)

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
            page = self._request("list_multipart_uploads", "", **query)
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(self._key("")):
                    name = upload["Key"].removeprefix(self._key(""))
                    discard = functools.partial(self._abort, name, upload["UploadId"])
                    found.append(Unfinished(name, Stat(0, upload["Initiated"].timestamp()), discard))
            if not page.get("IsTruncated"):
                return found
            query = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def move(self, name: str, new_name: str) -> None:
        self._client.call(self._key(name), lambda s3: s3.cp_file(self._path(name), self._path(new_name)))
        self.delete(name)

    def upload(self, source: Path, name: str) -> None:
        def request(operation: str, **parameters: Any) -> Any:
            mode: Mode = "quick" if operation == "abort_multipart_upload" else "upload"
            return self._on_object(operation, name, mode, **parameters)

        self._probe_once()
        if source.stat().st_size <= multipart.PART_BYTES:
            self._client.call(self._key(name), lambda s3: s3.put_file(str(source), self._path(name)), "upload")
            return None
        for _ in range(_FRESH_STARTS):
            try:
                return multipart.upload_in_parts(request, source)
            except FileNotFoundError as error:
                if code_of(error) != "NoSuchUpload":  # which also answers a completion that is sent twice
                    raise
        raise TransientError(f"{self._client.server} keeps discarding the upload of {self.url}/{name}. Try again.")

    def download(self, name: str, target: Path) -> str:
        """Download one whole version of an object, even if it is replaced meanwhile, and return its ETag."""
        for _ in range(_FRESH_STARTS):
            if not (stat := self.stat(name)):
                raise FileNotFoundError(f"{self.url}/{name}")
            try:
                multipart.download_in_parts(functools.partial(self._receive, name, *stat), stat[1], target)
            except OSError as error:
                if status_of(error) not in (412, 416):
                    raise
            else:
                return stat[0]
        raise TransientError(f"{self.url}/{name} keeps changing while it is downloaded. Try again.")

    def _receive(self, name: str, etag: str, size: int, file: BinaryIO, end: int) -> None:
        def request(s3: s3fs.S3FileSystem) -> None:
            # Only the whole object comes with a checksum for botocore to verify.
            span = {"Range": f"bytes={file.tell()}-{end - 1}"} if end - file.tell() < size else {}
            answer = s3.call_s3("get_object", Bucket=self._bucket, Key=self._key(name), IfMatch=f'"{etag}"', **span)
            sync(s3.loop, _write_body, answer["Body"], file)

        self._client.call(self._key(name), request)

    def _probe_once(self) -> None:
        """Check the server for the commands that write with no preflight, such as `promote` and `import`."""
        if not self._is_probed:
            self.check_writable()

    def _create(self, name: str, content: bytes) -> bool:
        try:
            self._client.call(self._key(name), lambda s3: s3.pipe_file(self._path(name), content, mode="create"))
        except OSError as error:
            if status_of(error) != 412:
                raise
            return False
        return True

    def _abort(self, name: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._on_object("abort_multipart_upload", name, UploadId=upload)

    def _list(self, folder: str, deep: bool) -> dict[str, dict[str, Any]]:
        prefix = self._key(f"{folder}/" if folder else "")
        query = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found: dict[str, dict[str, Any]] = {}
        while True:
            page = self._request("list_objects_v2", prefix, **query)
            items = page.get("Contents", [])
            found |= {item["Key"].removeprefix(prefix): item for item in items if not item["Key"].endswith("/")}
            if not page.get("IsTruncated"):
                return dict(sorted(found.items()))
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _on_object(self, operation: str, name: str, mode: Mode = "patient", /, **parameters: Any) -> Any:
        return self._request(operation, self._key(name), mode, Key=self._key(name), **parameters)

    def _request(self, operation: str, key: str, mode: Mode = "patient", /, **parameters: Any) -> Any:
        return self._client.call(key, lambda s3: s3.call_s3(operation, Bucket=self._bucket, **parameters), mode)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._key(name)}"


async def _write_body(body: Any, file: BinaryIO) -> None:
    """Write what arrives. A connection that breaks after bringing something is no outage, and raises nothing."""
    start = file.tell()
    try:
        while chunk := await body.read(2**20):
            file.write(chunk)
    except AWAY:
        if file.tell() == start:
            raise
    finally:
        body.close()
