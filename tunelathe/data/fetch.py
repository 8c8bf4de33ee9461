"""Pins the recipe's data sources, and the step that fetches them. Both ask the site about every place they touch."""

import contextlib
import functools
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunelathe.data.erasing.sources import leave_out_forgotten, reading_of
from tunelathe.data.log_files import FEEDBACK, REQUESTS
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.sources.choose import choose_files
from tunelathe.data.sources.hub import fetch_hub_files
from tunelathe.data.sources.llama_factory import INFO_FILE, read_entry, with_entry
from tunelathe.data.sources.modelscope import download_modelscope, pin_modelscope
from tunelathe.data.sources.script import run_script
from tunelathe.download.archives import Budget, inner_name, is_archive, is_bundle, unpack
from tunelathe.download.pins import is_offline
from tunelathe.environment import home
from tunelathe.errors import InputError
from tunelathe.files import file_sha256, files_under, partial_beside, read_json, write_json
from tunelathe.models.hub import pin_commit
from tunelathe.privacy import handling_rows
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.data import Data, Source, SplitName
from tunelathe.site.access import Access
from tunelathe.store.forgotten import FORGOTTEN
from tunelathe.store.sources import fetch_file, pin_files, pin_growing
from tunelathe.store.store import Store
from tunelathe.work.base import Context, Inputs, PinnedFile, PinnedFiles, Result
from tunelathe.work.kinds import FetchData, PinnedSource

_WEB = ("http://", "https://")
_OPTIONS = {"subset", "split", "folder", "revision", "streaming"}
_STREAMING_OPTIONS = {"max_samples", "encoding", "sheet", "header", "sample_by", "columns"}


def pin_data(data: Data, access: Access, notices: list[str], progress: OnProgress = lambda *_: None) -> FetchData:
    """Fix every source to its present content.

    URLs are downloaded and Python files run here, since nothing else tells whether their rows have changed.
    """
    return _pin_splits(data, ("train", "eval"), access, notices, progress)


def for_store(pinned: FetchData, data: Data, store: Store | None) -> FetchData:
    """The work, with how each source is read if the store has forgotten texts, whose rows it must then leave out."""
    if not (store and store.storage.names(FORGOTTEN)):
        return pinned
    sources = {
        place: pin.model_copy(update={"reading": reading_of(with_entry(source_at(data, place), pin.entry))})
        for place, pin in pinned.sources.items()
    }
    return pinned.model_copy(update={"sources": sources})


def source_at(data: Data, place: str) -> Source:
    """The source that a fetched file belongs to, by its name, which begins with SPLIT/NUMBER."""
    split, number, *_ = place.split("/")
    return data.sources("eval" if split == "eval" else "train")[int(number)]


def with_other_eval(pinned: FetchData, data: Data, access: Access, notices: list[str]) -> FetchData:
    """Pin only the eval sources of `data`, whose training sources are pinned already."""
    own = _pin_splits(data, ("eval",), access, notices, lambda *_: None)
    files = {name: file for name, file in pinned.files.items() if name.startswith("train/")}
    sources = {name: source for name, source in pinned.sources.items() if name.startswith("train/")}
    return FetchData(files=files | own.files, sources=sources | own.sources)


def _pin_splits(
    data: Data, splits: tuple[SplitName, ...], access: Access, notices: list[str], progress: OnProgress
) -> FetchData:
    files: PinnedFiles = {}
    sources = {}
    for split in splits:
        for number, source in enumerate(data.sources(split)):
            sources[f"{split}/{number}"], pinned = _pin_source(source, access, notices, progress)
            files |= {f"{split}/{number}/{name}": file for name, file in pinned.items()}
    return FetchData(files=files, sources=sources)


def fetch_data(work: FetchData, inputs: Inputs, context: Context) -> Result:
    folder = gather(work, context, copy=True)
    sizes = [path.stat().st_size for name, path in files_under(folder).items() if name.count("/") > 1]
    return Result({"files": folder}, {"files": len(sizes), "bytes": sum(sizes)})


def gather(work: FetchData, context: Context, *, copy: bool = False) -> Path:
    """The folder that the split step reads. Without `copy`, files that are on this machine are only linked to."""
    folder = context.folder("files")
    fingerprints = context.forgotten()
    for place, pin in work.sources.items():
        files = {name.removeprefix(f"{place}/"): f for name, f in work.files.items() if name.startswith(f"{place}/")}
        _fetch_source(pin, files, folder / place, context, copy)
        budget = Budget(pin.source, sum(path.stat().st_size for path in files_under(folder / place).values()))
        for _ in range(2):  # a bundle may hold compressed files
            for name, path in files_under(folder / place).items():
                if is_archive(name):
                    _unpack(path, name, pin, budget, context)
        if fingerprints:
            leave_out_forgotten(fingerprints, folder / place, pin, context)
        if pin.entry:
            write_json(folder / f"{place}.json", pin.entry)
    return folder


def fetched_source(folder: Path, split: str, number: int, source: Source) -> tuple[Source, dict[str, Path]]:
    """How to read one source, and its files, in the folder that `gather` made."""
    return with_entry(source, read_json(folder / split / f"{number}.json")), files_under(folder / split / str(number))


def files_of(source: Source) -> list[Path]:
    """Every file on this machine that reading `source` opens, which is what a deployment must upload."""
    if "://" in source.source:
        return []
    info, location, entry = _follow(source)
    files = {} if "://" in location else pin_files(location, _chooser(with_entry(source, entry), location, []))
    return [Path(path) for path in filter(None, [info, *(file.location for file in files.values())])]


def _follow(source: Source) -> tuple[str | None, str, dict[str, Any]]:
    """The dataset_info.json if there is one, where the rows are, and what it says of them."""
    if not (source.entry or source.source.endswith(INFO_FILE)):
        return None, source.source, {}
    info = source.source if source.source.endswith(INFO_FILE) else f"{source.source.rstrip('/')}/{INFO_FILE}"
    with tempfile.TemporaryDirectory() as folder:
        fetch_file(next(iter(pin_files(info, list).values())), Path(folder, INFO_FILE))
        return info, *read_entry(read_json(Path(folder, INFO_FILE)), info, source.entry)


def _chooser(source: Source, where: str, notices: list[str]) -> Callable[[list[str]], list[str]]:
    folder, is_taught = source.folder or source.subset, source.teacher is not None
    return lambda names: choose_files(names, where, source.split, folder, notices, requests=is_taught)


def _pin_source(
    source: Source, access: Access, notices: list[str], progress: OnProgress
) -> tuple[PinnedSource, PinnedFiles]:
    check = functools.partial(access.check, source.source)
    check()
    info, location, entry = _follow(source)
    check(info)
    check(location)
    source = with_entry(source, entry)
    wanted = _OPTIONS | (_STREAMING_OPTIONS if source.streaming else set())
    pin: dict[str, Any] = {"options": source.model_dump(include=wanted, exclude_defaults=True), "entry": entry}
    files: PinnedFiles = {}
    # Nobody reads a deployed run's notices, so it must not pass off the last copy as today's data.
    must_be_fresh = access.is_deployed and not is_offline()
    if location.startswith(("hf://", "ms://")):
        if not (named := re.fullmatch(r"(hf|ms)://(?:datasets/)?([\w.-]+/[\w.-]+)/?", location)):
            raise InputError(
                f"{location} must be {location[:5]}OWNER/NAME. Use `subset`, `split` or `folder` for more."
            )
        check(f"{named[1]}://{named[2]}")
        if named[1] == "hf":
            commit, _ = pin_commit(named[2], source.revision, "dataset", notices, must_be_fresh=must_be_fresh)
            pin |= {"repository": named[2], "commit": commit}
        else:
            choose = _chooser(source, location, notices)
            files = pin_modelscope(named[2], source.revision, choose, notices, must_be_fresh=must_be_fresh)
    elif location.startswith(_WEB):
        from tunelathe.download.cache import CachedUrl

        expected = source.sha256 and source.sha256.lower()
        copy = CachedUrl(location, check, progress).refresh(
            notices, expected=expected, force=source.force_download, must_be_fresh=must_be_fresh
        )
        files = {copy.name: PinnedFile(location=location, version=f"sha256:{copy.sha256}", size=copy.size)}
    else:
        files = pin_files(location, _chooser(source, location, notices))
        files |= {name: pin_growing(file) for name, file in files.items() if name.endswith((FEEDBACK, REQUESTS))}
    lone = next(iter(files)) if len(files) == 1 and not is_bundle(*files) else None
    if lone and source.split and source.split.lower() not in f"{location}/{lone}".lower():
        notices.append(f"No file is named for `split`, so every row of {lone} is read, unless a column names splits.")
    for file in files.values():
        check(file.location)  # a link may lead elsewhere
    if location.endswith(".py") and files:
        access.check_code(source.source)
        pin["rows"] = _script_rows(next(iter(files.values())), source.source).name
    return PinnedSource(source=source.source, **pin), files


def _script_rows(file: PinnedFile, source: str) -> Path:
    """Runs the file, and keeps its rows under their digest."""
    with tempfile.TemporaryDirectory() as folder, partial_beside(home() / "cache" / "rows" / "new") as rows:
        if file.location.startswith((*_WEB, "ms://")):
            raise InputError(f"{source} is code, which runs only from this machine or s3://. Download it first.")
        copy = Path(folder, file.location.rpartition("/")[2])
        fetch_file(file, copy)
        with handling_rows():
            run_script(copy if "://" in file.location else Path(file.location), rows)
        return rows.replace(rows.with_name(file_sha256(rows)))


def _fetch_source(pin: PinnedSource, files: PinnedFiles, folder: Path, context: Context, copy: bool) -> None:
    """Put a source's files into `folder`, which is named SPLIT/NUMBER."""
    check = functools.partial(context.access.check, pin.source)
    check()
    if pin.repository and pin.commit:
        source = Source(source=f"hf://{pin.repository}", **pin.options)
        check(source.source)
        with handling_rows() if source.streaming else contextlib.nullcontext():
            fetched = fetch_hub_files(pin.repository, pin.commit, source, folder.parent.name, context)
        for name, path in fetched.items():
            _place(path, folder / name, copy or source.streaming)  # another source may stream into the same file
    for done, (name, file) in enumerate(files.items()):
        check(file.location)
        context.progress(Progress(name, done, len(files)))
        if pin.rows:
            context.access.check_code(pin.source)
            rows = home() / "cache" / "rows" / pin.rows
            if not (rows.exists() and file_sha256(rows) == pin.rows) and _script_rows(file, pin.source) != rows:
                raise InputError(f"{pin.source} yields other rows than when the run began. Start a new run.")
            _place(rows, folder / (name + SAVED_SUFFIX), copy)
        elif file.location.startswith("ms://"):
            _place(download_modelscope(file, pin.options.get("revision")), folder / name, copy)
        elif file.location.startswith(_WEB):
            from tunelathe.download.cache import CachedUrl

            digest = file.version.removeprefix("sha256:")
            CachedUrl(file.location, check, context.progress).copy_to(folder / name, digest)
        elif copy or "://" in file.location:
            fetch_file(file, folder / name)
        else:
            _place(Path(file.location).absolute(), folder / name, copy)


def _place(path: Path, target: Path, copy: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if copy:
        shutil.copyfile(path, target)
    else:
        target.symlink_to(path)


def _unpack(archive: Path, name: str, pin: PinnedSource, budget: Budget, context: Context) -> None:
    """A bundle's data files end up in a folder of its name."""
    packed = archive.rename(context.scratch / archive.name)
    if not is_bundle(archive.name):
        unpack(packed, archive.with_name(inner_name(archive.name)), budget)
    else:
        unpack(packed, archive, budget)
        inside = files_under(archive)
        split, folder = pin.options.get("split"), pin.options.get("folder")
        if not (is_bundle(pin.source) or pin.source.startswith(_WEB)):  # what chose the bundle itself is used up
            split, folder = None if split and split in name else split, None
        chosen = choose_files(list(inside), archive.name, split, folder, context.notices)
        for other in set(inside) - set(chosen):
            inside[other].unlink()
    packed.unlink()
