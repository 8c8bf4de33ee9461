"""ModelScope data sets: their files are pinned by digest, downloaded by its client, and read by our readers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunelathe.download.pins import is_offline, last_known
from tunelathe.errors import InputError, UnreachableError
from tunelathe.files import file_sha256
from tunelathe.store.sources import Choose
from tunelathe.work.base import PinnedFile, PinnedFiles


def pin_modelscope(
    repository: str, revision: str | None, choose: Choose, notices: list[str], *, must_be_fresh: bool
) -> PinnedFiles:
    def ask() -> dict[str, tuple[str, int]]:
        if is_offline():
            raise UnreachableError(f"ms://{repository} must be looked up, and HF_HUB_OFFLINE is set. Unset it.")
        with _client(repository) as api:
            listed = api.list_repo_files(repository, "dataset", revision=revision)
        return {file.path: (file.sha256, file.size) for file in listed if file.sha256 and not file.is_dir}

    files, is_fresh = last_known(["modelscope", repository, revision], ask, must_be_fresh=must_be_fresh)
    if not is_fresh:
        notices.append(f"ModelScope is out of reach, so {repository} stays as it last was.")
    names = sorted(name for name in files if not {"", ".."} & set(name.split("/")))
    return {
        name: PinnedFile(location=f"ms://{repository}/{name}", version=f"sha256:{files[name][0]}", size=files[name][1])
        for name in choose(names)
    }


def download_modelscope(file: PinnedFile, revision: str | None) -> Path:
    owner, name, path = file.location.removeprefix("ms://").split("/", 2)
    digest = file.version.removeprefix("sha256:")
    with _client(f"{owner}/{name}") as api:
        options = {"revision": revision, "expected_sha256": digest, "local_files_only": is_offline()}
        copy = Path(api.download_file(f"{owner}/{name}", "dataset", path, **options))
    if file_sha256(copy) != digest:
        raise InputError(f"{file.location} changed after the run began. Start a new run.")
    return copy


@contextmanager
def _client(repository: str) -> Iterator[Any]:
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # it probes addresses that nobody named
    try:
        from modelscope_hub import HubApi, errors
    except ImportError:
        raise InputError("ms:// sources need ModelScope's client: pip install modelscope.") from None
    try:
        yield HubApi()
    except (errors.NetworkError, errors.ServerError, errors.RateLimitError, errors.FileDownloadError):
        raise UnreachableError(f"Cannot get ms://{repository}. Check the network and MODELSCOPE_ENDPOINT.") from None
    except errors.HubError as error:
        raise InputError(
            f"ModelScope does not give {repository} ({type(error).__name__}). "
            "Check its spelling; a private one needs MODELSCOPE_API_TOKEN."
        ) from None
