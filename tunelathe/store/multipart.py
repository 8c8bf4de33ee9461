"""Moves a large file to or from S3 in parts, so that a fault costs one part at most.

s3fs sends its parts in rounds, so both ends idle between them, and it starts the whole file again after a fault.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")

PART_BYTES = 16 * 2**20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000


def upload_in_parts(request: Callable[..., Any], source: Path) -> None:
    """Upload a large file. `request` calls the S3 operation that it is given by name, on the object to be made."""
    size = source.stat().st_size
    part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
    with source.open("rb") as file:
        upload = request("create_multipart_upload")["UploadId"]

        def send(index: int) -> dict[str, Any]:
            body = os.pread(file.fileno(), part_bytes, index * part_bytes)
            answer = request("upload_part", UploadId=upload, PartNumber=index + 1, Body=body)
            return {"PartNumber": index + 1, "ETag": answer["ETag"]}

        try:
            parts = _each_part(send, -(-size // part_bytes))
            request("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(Exception):  # gc removes what is left
                request("abort_multipart_upload", UploadId=upload)
            raise


def download_in_parts(receive: Callable[[BinaryIO, int], None], size: int, target: Path) -> None:
    """Download a file. `receive` writes from a file's position up to an end, or as far as its connection lasts."""

    def fetch(index: int) -> None:
        end = min(size, (index + 1) * PART_BYTES)
        with target.open("r+b") as file:
            file.seek(index * PART_BYTES)
            while file.tell() < end:
                receive(file, end)

    target.write_bytes(b"")
    _each_part(fetch, -(-size // PART_BYTES))


def _each_part(move: Callable[[int], T], count: int) -> list[T | None]:
    """Move several parts at a time. None begins after one has failed, since each would sit out the same outage."""
    failed = threading.Event()

    def unless_failed(index: int) -> T | None:
        try:
            return None if failed.is_set() else move(index)
        except Exception:
            failed.set()
            raise

    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        return list(pool.map(unless_failed, range(count)))
