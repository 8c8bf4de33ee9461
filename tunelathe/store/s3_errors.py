"""Puts the errors of S3 and its clients into words, and decides which of them may pass."""

from typing import Any

import aiohttp
import botocore.exceptions
import botocore.parsers

from tunelathe.errors import InputError, TransientError, TunelatheError, UnreachableError

AWAY = (
    aiohttp.ClientError,
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    ConnectionError,
    TimeoutError,
)
_NO_CREDENTIALS = (botocore.exceptions.NoCredentialsError, botocore.exceptions.PartialCredentialsError)
_NOT_RENEWED = (botocore.exceptions.CredentialRetrievalError, botocore.exceptions.TokenRetrievalError)
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_UNKNOWN_KEY = ("InvalidAccessKeyId", "InvalidToken", "InvalidTokenId")
# These have a 4xx status, yet the same request may succeed next time.
_PASSING = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
)
# How servers that do not know botocore's checksums answer a request that carries one.
_MISREAD_CHECKSUM = ("SignatureDoesNotMatch", "XAmzContentSHA256Mismatch")
_ACTIONS = {
    **dict.fromkeys(("GetObject", "HeadObject"), "s3:GetObject"),
    **dict.fromkeys(("PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "s3:PutObject"),
    **dict.fromkeys(("CopyObject", "UploadPartCopy"), "s3:GetObject and s3:PutObject"),
    "DeleteObject": "s3:DeleteObject",
    "ListObjectsV2": "s3:ListBucket",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
}


class ExpiredError(TransientError):
    """The credentials have run out, and new ones have not come yet."""


class DeniedError(InputError):
    """The credentials are good, but no policy allows the request."""


def code_of(error: BaseException) -> str | None:
    """S3's own name for an error, which s3fs translates into look-alike OSErrors."""
    code: str | None = _response(error).get("Error", {}).get("Code")
    return code


def status_of(error: BaseException) -> int | None:
    status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def may_be_about_checksum(error: BaseException) -> bool:
    """Whether a write was refused as it is by a server that does not know botocore's checksums."""
    is_write = getattr(error.__cause__, "operation_name", "") in ("PutObject", "UploadPart")
    said = _response(error).get("Error", {}).get("Message") or ""
    return is_write and (code_of(error) in _MISREAD_CHECKSUM or "x-amz-sdk-checksum-algorithm" in said)


def explain(error: Exception, url: str, server: str, *, has_worked: bool) -> TunelatheError | None:
    """The error to show for a failed request, or None if it is the caller's to handle, like an absent object.

    Credentials that `has_worked` vouches for cannot be mistyped, so when they are unknown or gone they have expired.
    """
    code = code_of(error)
    if code in _EXPIRED or (has_worked and (code in _UNKNOWN_KEY or isinstance(error, _NO_CREDENTIALS))):
        return ExpiredError(f"The credentials for {url} have expired. Renew them, and run the same command again.")
    if isinstance(error, _NOT_RENEWED) or (isinstance(error, RuntimeError) and "still expired" in str(error)):
        return ExpiredError(
            f"The credentials for {url} could not be renewed ({_last_line(error)}). "
            "Check what provides them, and run the same command again."
        )
    if isinstance(error, _NO_CREDENTIALS):
        return InputError(f"No credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.")
    if status := status_of(error):
        return _explain_answer(error, status, url, server)
    if isinstance(error, botocore.exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return InputError(f"The certificate of {server} is not trusted. Check AWS_ENDPOINT_URL, or set AWS_CA_BUNDLE.")
    if isinstance(error, AWAY):
        return UnreachableError(
            f"Cannot reach {url} at {server}. Check AWS_ENDPOINT_URL, the network, and that the server is up."
        )
    if isinstance(error, (botocore.exceptions.BotoCoreError, ValueError)):
        return InputError(f"Cannot use {url}: {_last_line(error)}. Check it and the AWS_* variables.")
    return None


def _explain_answer(error: Exception, status: int, url: str, server: str) -> TunelatheError | None:
    code, operation = code_of(error), getattr(error.__cause__, "operation_name", "")
    if code == "NoSuchBucket":
        bucket = url.removeprefix("s3://").partition("/")[0]
        return InputError(f"The bucket '{bucket}' does not exist at {server}. Create it, or correct {url}.")
    if status in (404, 412, 416):
        return None
    if code == "RequestTimeTooSkewed":
        return TransientError(
            f"{server} refused a request for {url}, since its clock and this machine's differ. "
            "Set the clock, and run the same command again."
        )
    said = f"{code}: {_response(error)['Error'].get('Message') or status}".rstrip(".")
    if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(f"{server} failed on {url} ({said}). Try again.")
    if code in ("AccessDenied", "403") and operation in _ACTIONS:
        return DeniedError(
            f"{server} refused access to {url} ({code}). "
            f"Check that AWS_ACCESS_KEY_ID or AWS_PROFILE names a user whose policy allows {_ACTIONS[operation]}."
        )
    if status in (401, 403) or code in _UNKNOWN_KEY:
        return InputError(
            f"{server} refused access to {url} ({said}). "
            "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy."
        )
    return InputError(
        f"{server} rejected a request for {url} ({said}). "
        "Check the address, AWS_ENDPOINT_URL, AWS_DEFAULT_REGION and the bucket's settings."
    )


def _response(error: BaseException) -> dict[str, Any]:
    cause = error.__cause__
    return cause.response if isinstance(cause, botocore.exceptions.ClientError) else {}


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".")
