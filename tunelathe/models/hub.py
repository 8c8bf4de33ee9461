"""Pins a Hugging Face Hub name to a commit, and downloads files of that commit."""

from pathlib import Path
from typing import Literal

from tunelathe.download.pins import last_known
from tunelathe.errors import TransientError, UnreachableError
from tunelathe.models.folder import model_files
from tunelathe.models.hub_errors import explained
from tunelathe.work.kinds import HubCommit

_LOOKUP_SECONDS = 8


def pin_hub_model(repository: str, revision: str | None, notices: list[str]) -> HubCommit:
    """Ask the Hub what the name means now. When it cannot answer, the last answer serves, with a notice."""
    commit, files = pin_commit(repository, revision, "model", notices)
    whole = HubCommit(repository=repository, commit=commit, files=files)
    chosen = model_files(files, repository, lambda name: (cached(whole, name) or download(whole, name)).read_bytes())
    return whole.model_copy(update={"files": chosen})


def pin_commit(
    repository: str,
    revision: str | None,
    kind: Literal["model", "dataset"],
    notices: list[str],
    *,
    must_be_fresh: bool = False,
) -> tuple[str, list[str]]:
    """A repository's commit and the names of its files."""
    from huggingface_hub import HfApi, constants

    why = "The Hub is out of reach"

    def ask() -> tuple[str, list[str]]:
        nonlocal why
        try:
            with explained(repository, kind):
                info = HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=_LOOKUP_SECONDS)
        except TransientError as error:
            if not isinstance(error, UnreachableError):
                why = str(error).partition(". ")[0]
            raise
        assert info.sha is not None
        return info.sha, [file.rfilename for file in getattr(info, "siblings", None) or []]

    (commit, files), is_fresh = last_known(
        [constants.ENDPOINT, kind, repository, revision], ask, must_be_fresh=must_be_fresh
    )
    if not is_fresh:
        notices.append(f"{why}, so {repository} stays at its last known commit, {commit[:12]}.")
    return commit, files


def download(pin: HubCommit, name: str) -> Path:
    """Download a file into huggingface_hub's own cache, where it must not be changed."""
    from huggingface_hub import hf_hub_download

    with explained(pin.repository, "model"):
        return Path(hf_hub_download(pin.repository, name, revision=pin.commit))


def cached(pin: HubCommit, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(pin.repository, name, revision=pin.commit)
    return Path(path) if isinstance(path, str) else None


def size_of(pin: HubCommit, name: str) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with explained(pin.repository, "model"):
        size = get_hf_file_metadata(hf_hub_url(pin.repository, name, revision=pin.commit)).size
    if size is None:
        raise TransientError(f"The Hub gave no size for {name} of {pin.repository}. Check HF_ENDPOINT.")
    return size


def read_range(pin: HubCommit, name: str, start: int, length: int) -> bytes:
    """Read a part of a file. A mirror that ignores the range is hung up on once it has sent enough."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(pin.repository, name, revision=pin.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    with (
        explained(pin.repository, "model"),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response,
    ):
        hf_raise_for_status(response)
        skipped, content = 0 if response.status_code == 206 else start, bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) >= skipped + length:
                break
    return bytes(content[skipped : skipped + length])
