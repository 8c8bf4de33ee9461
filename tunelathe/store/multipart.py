"""Uploads a large file to S3 in parts. s3fs sends its parts in rounds, and both ends idle between them."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

PART_BYTES = 16 * 2**20
PARTS_AT_ONCE = 4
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
            with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
                parts = list(pool.map(send, range(-(-size // part_bytes))))
            request("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(Exception):  # gc removes what is left
                request("abort_multipart_upload", UploadId=upload)
            raise
