"""Hugging Face data sets. `datasets` says which files make up a split; our readers read them, as it guesses types."""

import itertools
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunelathe.data.readers import File, read_rows
from tunelathe.data.readers.json_rows import SAVED_SUFFIX, save_rows
from tunelathe.download.archives import decompressed, inner_name, is_bundle
from tunelathe.download.pins import last_known
from tunelathe.errors import InputError, UnreachableError, suggestion
from tunelathe.models.hub_errors import explained
from tunelathe.progress import Progress
from tunelathe.recipe.data import Source
from tunelathe.work.base import Context


def fetch_hub_files(repository: str, commit: str, source: Source, role: str, context: Context) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download

    question = [repository, commit, source.subset, source.split, source.folder, role, "with notices"]
    (names, notices), _ = last_known(question, lambda: _split_files(repository, commit, source, role))
    context.notices += notices
    with explained(repository, "dataset"):
        if source.streaming:
            return _stream(f"datasets/{repository}@{commit}", names, source, context)
        files: dict[str, Path] = {}
        for name in names:
            context.progress(Progress(name, len(files), len(names)))
            files[name] = Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))
        return files


def _split_files(repository: str, commit: str, source: Source, role: str) -> tuple[list[str], list[str]]:
    import datasets
    from huggingface_hub import errors, hf_hub_download

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # telemetry
    try:
        with explained(repository, "dataset"):
            # `datasets` begins with the card too, but reports any refusal of it as a missing data set.
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(repository, "README.md", repo_type="dataset", revision=commit)
            options = {"data_dir": source.folder, "revision": commit}
            builder = datasets.load_dataset_builder(f"hf://datasets/{repository}", source.subset, **options)
    except ConnectionError:
        raise UnreachableError(f"The Hub is out of reach for {repository}. Check HF_ENDPOINT.") from None
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(f"Cannot read hf://{repository}: {error} Check `subset` and `folder`.") from None
    splits: dict[str, Any] = {str(name): files for name, files in (builder.config.data_files or {}).items()}
    usual = ("train",) if role == "train" else ("validation", "test")
    split = source.split or next((name for name in usual if name in splits), usual[0])
    if split not in splits:
        raise InputError(f"hf://{repository} has no split '{split}'; set `split`. {suggestion(split, splits)}")
    names = [str(url).removeprefix(f"hf://datasets/{repository}@{commit}/") for url in splits[split]]
    if any(re.search(r"^/|:/|(^|/)\.\.(/|$)", name) for name in names):
        raise InputError(f"hf://{repository} lists files outside itself. Name those as sources instead.")
    return names, _card_notices(repository, builder, names)


def _card_notices(repository: str, builder: Any, names: list[str]) -> list[str]:
    """What the data set's card tells `datasets` about reading its text files, and our readers do not hear."""
    if all(name.endswith((".parquet", ".arrow")) for name in names):
        return []
    classes = [name for name, kind in (builder.info.features or {}).items() if getattr(kind, "names", None)]
    notices = [
        f"The card of {repository} names the classes of '{name}', but it is read as written." for name in classes
    ]
    if (by := getattr(builder.config, "sample_by", "line")) != "line":
        notices.append(f"The card of {repository} splits its text by {by}. To do the same, set `sample_by: {by}`.")
    return notices


def _stream(root: str, names: list[str], source: Source, context: Context) -> dict[str, Path]:
    from huggingface_hub import HfFileSystem

    assert source.max_samples
    left = source.max_samples
    files: dict[str, Path] = {}
    for name in names:
        if is_bundle(name):
            raise InputError(f"{name} is an archive, which cannot be streamed. Remove `streaming`.")
        target = context.scratch / "streamed" / root / (name + SAVED_SUFFIX)
        with HfFileSystem().open(f"{root}/{name}", block_size=2**20) as remote, decompressed(remote, name) as stream:
            rows = read_rows(stream, File(inner_name(name), source, context.notices))
            left -= save_rows(itertools.islice(rows, left), target)
        files[name + SAVED_SUFFIX] = target
        if not left:
            break
    return files
