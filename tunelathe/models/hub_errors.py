"""Puts huggingface_hub's errors into words. Its own hold signed addresses, so they are neither quoted nor chained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from tunelathe.errors import InputError, TransientError, TunelatheError, UnreachableError

if TYPE_CHECKING:
    import httpx2

# A repository that is private or absent gets a 401 too, with "Invalid username or password".
_REFUSED_TOKEN = re.compile("invalid credentials|token.* expired", re.IGNORECASE)


@contextmanager
def explained(repository: str, kind: Literal["model", "dataset"]) -> Iterator[None]:
    """Turn a failure of the Hub into an error that names its cause and remedy."""
    try:
        yield
    except Exception as error:
        if fault := _explain(error, repository, kind == "model"):
            raise fault from None
        raise


def _explain(error: BaseException, repository: str, is_model: bool) -> TunelatheError | None:
    import httpx2
    from huggingface_hub import errors

    subject = f"The model '{repository}' is not a folder, and" if is_model else f"The data set '{repository}'"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__  # a download reports most of the Hub's refusals as a lost connection
    match error:
        case errors.HFValidationError():
            return InputError(f"{subject} is not a Hub id like OWNER/NAME.")
        case errors.RevisionNotFoundError():
            key = "model.revision" if is_model else "the source's `revision`"
            return InputError(f"{repository} has no such revision on the Hub. Check {key}.")
        case errors.HfHubHTTPError() if _has_refused_token(error.response):
            return InputError(
                f"The Hub refused the token in HF_TOKEN, or else the saved login, for {repository} (HTTP 401). It has "
                "expired or was revoked. Set a new one, or run `hf auth login --force`. A public repository needs none."
            )
        case errors.EgressLimitError():
            reason = " ".join((error.server_message or "The account has used its allowance").split()).rstrip(".")
            return InputError(
                f"The Hub refuses further downloads, such as of {repository} (HTTP 402: {reason}). "
                "Raise the account's allowance, or name a copy in a folder or on S3."
            )
        case errors.GatedRepoError():
            return InputError(f"{repository} is gated. Accept its licence on the Hub, and set HF_TOKEN.")
        case errors.HfHubHTTPError():
            return _explain_answer(error.response, repository, subject)
        case errors.OfflineModeIsEnabled() | errors.LocalEntryNotFoundError() | httpx2.TransportError():
            return UnreachableError(
                f"{subject} is not cached, and the Hugging Face Hub is out of reach. "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
            )
        # These two have no class of their own.
        case RuntimeError() | OSError() if re.search("CAS (client|service) error", str(error), re.IGNORECASE):
            status = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
            return TransientError(
                f"The Hub's Xet storage {f'answered HTTP {status[1]}' if status else 'is out of reach'} for "
                f"{repository}. Try again later, or set HF_HUB_DISABLE_XET=1 to download without it."
            )
        case OSError() if str(error).startswith("Consistency check failed"):
            return TransientError(f"A file of {repository} arrived from the Hub incomplete. Try again.")
    return None


def _has_refused_token(response: "httpx2.Response") -> bool:
    return response.status_code == 401 and bool(_REFUSED_TOKEN.search(response.headers.get("X-Error-Message", "")))


def _explain_answer(response: "httpx2.Response", repository: str, subject: str) -> TunelatheError:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    status = response.status_code
    reason = response.headers.get("X-Error-Message", "").rstrip(".")
    answer = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
    if status == 403:
        return InputError(
            f"The Hub refused access to {repository} ({answer}). If it is gated, accept "
            "its licence on the Hub, and set HF_TOKEN to a token that may read gated repositories."
        )
    if status in (401, 404):
        return InputError(
            f"{subject} is not on the Hugging Face Hub (HTTP {status}). "
            "Check its spelling; a private one needs HF_TOKEN."
        )
    if status == 429:
        limit = parse_ratelimit_headers(response.headers)
        wait = str(limit.reset_in_seconds) if limit and not limit.remaining else response.headers.get("Retry-After", "")
        return TransientError(
            f"The Hub's rate limit was reached for {repository} (HTTP 429). "
            f"Try again {f'in {wait} s' if wait.isdigit() else 'later'}; with HF_TOKEN set, the limit is higher."
        )
    if status == 408 or status >= 500:
        return TransientError(f"The Hub answered HTTP {status} for {repository}. Try again later.")
    return InputError(f"The Hub refused a request for {repository} ({answer}). Check its page there, and HF_ENDPOINT.")
