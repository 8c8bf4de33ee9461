"""One HTTP transfer into a partial file: redirects that are checked, and resumption only of the very same content."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from urllib.parse import urljoin

import httpx

from tunelathe.download.archives import Budget
from tunelathe.download.credentials import VARIABLE, authorize, keep_out_of_logs, redact
from tunelathe.errors import InputError, TransientError, UnreachableError
from tunelathe.progress import OnProgress, Progress

_MOST_REDIRECTS = 10
_FRUITLESS_ATTEMPTS = 3
_TIMEOUT = httpx.Timeout(30, connect=8)

logging.getLogger("httpx").addFilter(keep_out_of_logs)


class _Interrupted(Exception):
    """A transfer broke off, and is worth another request at once."""


@dataclass
class Transfer:
    url: str
    partial: Path
    check: Callable[[str], None]
    progress: OnProgress
    hops: list[str] = field(default_factory=list)
    """Where the last request was sent on to, without secrets."""
    validator: str | None = None
    """The ETag of what arrived, or else its date."""
    headers: httpx.Headers = field(default_factory=httpx.Headers)

    def run(self, known: str | None) -> bool:
        """Fill `partial`, or return False when the server says that the version `known` is current."""
        fruitless, furthest = 0, self._size()
        with httpx.Client(timeout=_TIMEOUT) as client:
            while True:
                try:
                    return self._attempt(client, known)
                except _Interrupted:
                    fruitless = 0 if self._size() > furthest else fruitless + 1
                    furthest = max(furthest, self._size())
                    if fruitless == _FRUITLESS_ATTEMPTS:
                        raise TransientError(
                            f"The download of {redact(self.url)} keeps breaking off. Run again to continue it."
                        ) from None

    @property
    def _version_file(self) -> Path:
        return self.partial.with_suffix(".version")

    def _size(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def _attempt(self, client: httpx.Client, known: str | None) -> bool:
        begun = self._version_file.read_text() if self._version_file.exists() else None
        start = self._size() if begun else 0
        headers = {"Accept-Encoding": "identity"}
        if begun and start:
            headers |= {"Range": f"bytes={start}-", "If-Range": begun}
        elif known:
            headers["If-Modified-Since" if parsedate_tz(known) else "If-None-Match"] = known
        with self._respond(client, headers) as response:
            if response.status_code == 304 and known:
                return False
            self.headers, self.validator = response.headers, _validator(response.headers)
            total = int(response.headers.get("Content-Length", 0))
            is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
            if response.status_code in (206, 416):
                span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
                # A server may honour Range and ignore If-Range, so its word alone is not taken.
                if not span or int(span[1]) != start or self.validator != begun or is_encoded:
                    self._version_file.unlink(missing_ok=True)
                    raise _Interrupted
                total = int(span[2])
            else:
                self._refuse_failure(response)
                start = 0
                self.partial.write_bytes(b"")
                self._version_file.unlink(missing_ok=True)
                if self.validator and not self.validator.startswith("W/") and not is_encoded:
                    self._version_file.write_text(self.validator)
            self._receive(response, start, total, Budget(redact(self.url)) if is_encoded else None)
            if total and not is_encoded and self._size() != total:
                raise _Interrupted
        self._version_file.unlink(missing_ok=True)
        return True

    def _receive(self, response: httpx.Response, done: int, total: int, budget: Budget | None) -> None:
        name = redact(self.url).rpartition("/")[2]
        with self.partial.open("ab") as file:
            try:
                for chunk in response.iter_bytes():
                    if budget:
                        budget.spend(len(chunk))
                    done += file.write(chunk)
                    self.progress(Progress(name, done, total))
            except httpx.RequestError:
                raise _Interrupted from None

    @contextmanager
    def _respond(self, client: httpx.Client, headers: dict[str, str]) -> Iterator[httpx.Response]:
        url, self.hops = self.url, []
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                address, login = authorize(url)
                response = client.send(client.build_request("GET", address, headers=headers | login), stream=True)
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError):
                raise InputError(f"{redact(url)} is not a valid http(s) address. Check it.") from None
            except httpx.TransportError as error:
                cause = "its certificate is not trusted" if "CERTIFICATE" in str(error) else type(error).__name__
                raise UnreachableError(
                    f"Cannot reach {redact(url)} ({cause}). Check the address, the network and any proxy."
                ) from None
            with closing(response):
                if not response.has_redirect_location:
                    yield response
                    return
            url = urljoin(url, response.headers["Location"])
            self.hops.append(redact(url))
            self.check(redact(url))
        raise InputError(f"{redact(self.url)} redirects more than {_MOST_REDIRECTS} times. Check the address.")

    def _refuse_failure(self, response: httpx.Response) -> None:
        status = response.status_code
        problem = f"{redact(self.url)} answered HTTP {status}."
        if status in (408, 429) or status >= 500:
            raise TransientError(f"{problem} Try again later.")
        if status in (401, 403):
            host = "http://HOST" if self.url.startswith("http://") else "HOST"
            raise InputError(f"{problem} Give a token for its host in {VARIABLE}, as {host}=TOKEN.")
        if status != 200:
            raise InputError(f"{problem} Check the address.")


def _validator(headers: httpx.Headers) -> str | None:
    """The ETag or date that identifies a file's version.

    A date counts only once it is past: the file could change again within the same second.
    """
    if tag := headers.get("ETag"):
        return str(tag)
    modified, now = (parsedate_tz(headers.get(name, "")) for name in ("Last-Modified", "Date"))
    return headers["Last-Modified"] if modified and now and mktime_tz(now) - mktime_tz(modified) > 1 else None
