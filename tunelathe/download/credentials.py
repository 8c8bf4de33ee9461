"""Which secret goes to which host. The operator ties them together in the environment; no recipe can."""

import logging
import os
import re
from urllib.parse import urlsplit

from tunelathe.errors import InputError

VARIABLE = "TUNELATHE_HTTP_TOKENS"


def redact(url: str) -> str:
    """The address without the parts that can hold a secret."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", url)[0], count=1)


def authorize(url: str) -> tuple[str, dict[str, str]]:
    """The address and headers for one request. Asked anew at every redirect, so no secret follows one elsewhere."""
    for entry in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
        host, _, secret = (part.strip() for part in entry.partition("="))
        if not (secret and secret.isascii() and secret.isprintable()):
            raise InputError(f"{VARIABLE} must be HOST=TOKEN, or several of those with commas between them.")
        if _origin(host if "://" in host else f"https://{host}") != _origin(url):
            continue
        if not secret.startswith("?"):
            return url, {"Authorization": secret if " " in secret else f"Bearer {secret}"}
        address = url.partition("#")[0]
        return address if secret[1:] in address else f"{address}{'&' if '?' in address else '?'}{secret[1:]}", {}
    return url, {}


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url.lower())
    return parts.scheme, parts.netloc.rpartition("@")[2].removesuffix(":443" if parts.scheme == "https" else ":80")


def keep_out_of_logs(record: logging.LogRecord) -> bool:
    """A filter for the HTTP client's logger, which writes every address in full."""
    if isinstance(record.args, tuple):
        record.args = tuple(redact(str(value)) if "://" in str(value) else value for value in record.args)
    return True
