"""Pins a Hugging Face Hub name to a commit, and downloads files of that commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import InputError, TransientError, UnreachableError
from tunelathe.files import canonical_json, replacing, sha256
from tunelathe.models.layout import model_files
from tunelathe.work.model import HubCommit

_LOOKUP_SECONDS = 8


def pin_hub_model(repository: str, revision: str | None, notices: list[str]) -> HubCommit:
    """Ask the Hub what the name means now. When it cannot answer, the last answer serves, with a notice."""
    from huggingface_hub import HfApi, constants

    last = home() / "cache" / "pins" / sha256(canonical_json([constants.ENDPOINT, repository, revision]))
    try:
        with _explained(repository):
            info = HfApi().model_info(repository, revision=revision, timeout=_LOOKUP_SECONDS)
    except TransientError:
        if not last.exists():
            raise
        pin = HubCommit.model_validate_json(last.read_bytes())
        notices.append(f"The Hub is out of reach, so {repository} stays at its last known commit, {pin.commit[:12]}.")
        return pin
    assert info.sha is not None
    files = model_files([file.rfilename for file in info.siblings or []], repository)
    pin = HubCommit(repository=repository, commit=info.sha, files=files)
    with replacing(last) as partial:
        partial.write_text(pin.model_dump_json())
    return pin


def download(pin: HubCommit, name: str) -> Path:
    """The file in huggingface_hub's own cache, which must not be changed."""
    from huggingface_hub import hf_hub_download

    with _explained(pin.repository):
        return Path(hf_hub_download(pin.repository, name, revision=pin.commit))


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"The model '{repository}' is neither a folder nor a Hub id like OWNER/NAME.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no such revision on the Hub. Check model.revision.") from error
    except errors.GatedRepoError as error:
        raise InputError(f"{repository} is gated. Accept its licence on the Hub, and set HF_TOKEN.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise InputError(
                f"The model '{repository}' is neither a folder nor on the Hugging Face Hub (HTTP {status}). "
                "Check its spelling; a private model needs HF_TOKEN."
            ) from error
        raise TransientError(f"The Hub answered HTTP {status} for {repository}. Try again later.") from error
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, httpx2.TransportError) as error:
        raise UnreachableError(
            f"The model '{repository}' is not a folder, and the Hugging Face Hub is out of reach. "
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
        ) from error
