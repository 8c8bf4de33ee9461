"""Sends requests to a bucket. It sits out outages and renews credentials, so that finished work can still be stored."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import s3fs
from aiobotocore.session import AioSession
from botocore.awsrequest import AWSPreparedRequest
from botocore.loaders import create_loader

from tunelathe.errors import TransientError, UnreachableError
from tunelathe.store.s3_errors import ExpiredError, code_of, explain, may_be_about_checksum, status_of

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
# The signature then covers the body, in place of the checksum.
_WITHOUT_CHECKSUMS = {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": True}}
_AMAZON = "Amazon S3"
_AMAZON_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn")
# Each session would otherwise parse S3's description again, which is most of what a new client costs.
_LOADER = create_loader(os.environ.get("AWS_DATA_PATH"))


class S3Client:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._filesystems: dict[Mode, s3fs.S3FileSystem] = {}
        self._lock = threading.Lock()
        self._has_worked = False
        self._sends_checksums = True
        self.server = "the S3 server"
        """Where the last request went, for messages. A variable, a profile or the region may have chosen it."""

    def call(self, key: str, request: Callable[[s3fs.S3FileSystem], T], mode: Mode = "patient") -> T:
        """Make a request about `key`, and repeat it for as long as its failure may pass."""
        deadline, is_first = None, True
        while True:
            has_checksum = self._sends_checksums
            filesystem = self._filesystem(mode)
            try:
                answer = self._attempt(filesystem, key, request)
            except Exception as error:
                if has_checksum and self.server != _AMAZON and may_be_about_checksum(error):
                    self._stop_sending_checksums()
                    continue
                url = f"s3://{self._bucket}/{key}".rstrip("/")
                fault = explain(error, url, self.server, has_worked=self._has_worked)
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
                session.register("before-send.s3", self._note_server)
                config = _CONFIGS[mode] | ({} if self._sends_checksums else _WITHOUT_CHECKSUMS)
                # The listing cache hides what other workers wrote; the instance cache would keep old credentials.
                made = s3fs.S3FileSystem(
                    session=session, use_listings_cache=False, skip_instance_cache=True, config_kwargs=config
                )
                made.retries = 1  # botocore repeats a request, and so does `call`
                self._filesystems[mode] = made
            return self._filesystems[mode]

    def _note_server(self, request: AWSPreparedRequest, **_: object) -> None:
        host = urlsplit(request.url).netloc.rpartition("@")[2]
        self.server = _AMAZON if host.endswith(_AMAZON_DOMAINS) else host

    def _stop_sending_checksums(self) -> None:
        with self._lock:
            if self._sends_checksums:
                self._sends_checksums = False
                self._filesystems.clear()

    def _forget(self, mode: Mode, filesystem: s3fs.S3FileSystem) -> None:
        with self._lock:
            if self._filesystems.get(mode) is filesystem:
                del self._filesystems[mode]
