"""Sends requests to a bucket. It sits out outages and renews credentials, so that finished work can still be stored."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import create_loader

from tunelathe.errors import TransientError, UnreachableError
from tunelathe.store.s3_errors import ExpiredError, code_of, explain, status_of

T = TypeVar("T")
Mode = Literal["patient", "upload", "quick"]
"""`quick` gives up within seconds. It is for a first request, when the address may simply be wrong."""

_OUTAGE_SECONDS = 90
_PAUSE_SECONDS = 2.0
_RETRIES = {"mode": "standard", "max_attempts": 3}
_CONFIGS: dict[Mode, dict[str, Any]] = {
    "patient": {"retries": _RETRIES},
    # Over plain HTTP, botocore would hash each part to sign it, on one thread. Each carries a CRC regardless.
    "upload": {"retries": _RETRIES, "s3": {"payload_signing_enabled": False}},
    "quick": {"retries": {"mode": "standard", "total_max_attempts": 1}, "connect_timeout": 4, "read_timeout": 4},
}
# Each session would otherwise parse S3's description again, which is most of what a new client costs.
_LOADER = create_loader(os.environ.get("AWS_DATA_PATH"))


class S3Client:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._filesystems: dict[Mode, s3fs.S3FileSystem] = {}
        self._lock = threading.Lock()
        self._has_worked = False

    def call(self, key: str, request: Callable[[s3fs.S3FileSystem], T], mode: Mode = "patient") -> T:
        """Make a request about `key`, and repeat it for as long as its failure may pass."""
        deadline, is_first = None, True
        while True:
            filesystem = self._filesystem(mode)
            try:
                answer = self._attempt(filesystem, key, request)
            except Exception as error:
                fault = explain(error, f"s3://{self._bucket}/{key}".rstrip("/"), has_worked=self._has_worked)
                if fault is None:
                    raise
                deadline = deadline or time.monotonic() + _OUTAGE_SECONDS
                is_expired, is_passing = isinstance(fault, ExpiredError), isinstance(fault, TransientError)
                if is_expired or not is_passing:
                    # botocore reads a credentials file once, and it may have been rewritten since.
                    self._forget(mode, filesystem)
                    if is_first:
                        is_first = False
                        continue
                if mode == "quick" and (is_expired or code_of(error) == "RequestTimeTooSkewed"):
                    # Like an address that does not answer, this is either the user's to mend or about to pass.
                    raise UnreachableError(str(fault)) from error
                # Nothing can renew the variables of a running process.
                is_hopeless = not is_passing or (is_expired and bool(os.environ.get("AWS_ACCESS_KEY_ID")))
                if is_hopeless or mode == "quick" or time.monotonic() >= deadline:
                    raise fault from error
                time.sleep(_PAUSE_SECONDS)
            else:
                self._has_worked = True
                return answer

    def _attempt(self, filesystem: s3fs.S3FileSystem, key: str, request: Callable[[s3fs.S3FileSystem], T]) -> T:
        try:
            return request(filesystem)
        except OSError as error:
            if code_of(error) in ("400", "403") and getattr(error.__cause__, "operation_name", "") == "HeadObject":
                try:  # an answer to HEAD has no body to give the reason in, so a GET is made to fail in its place
                    filesystem.cat_file(f"{self._bucket}/{key}", start=0, end=1)
                except OSError as reason:
                    if status_of(reason) != 416:
                        raise
            raise

    def _filesystem(self, mode: Mode) -> s3fs.S3FileSystem:
        with self._lock:
            if mode not in self._filesystems:
                session = AioSession()
                session.register_component("data_loader", _LOADER)
                # The listing cache hides what other workers wrote; the instance cache would keep old credentials.
                made = s3fs.S3FileSystem(
                    session=session, use_listings_cache=False, skip_instance_cache=True, config_kwargs=_CONFIGS[mode]
                )
                made.retries = 1  # botocore repeats a request, and so does `call`
                self._filesystems[mode] = made
            return self._filesystems[mode]

    def _forget(self, mode: Mode, filesystem: s3fs.S3FileSystem) -> None:
        with self._lock:
            if self._filesystems.get(mode) is filesystem:
                del self._filesystems[mode]
