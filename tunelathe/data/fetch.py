"""Pins the recipe's data sources, and the step that fetches them."""

from pathlib import Path, PurePosixPath

from tunelathe.data.readers import SUFFIXES
from tunelathe.errors import InputError
from tunelathe.files import files_under
from tunelathe.recipe.data import Data, Source
from tunelathe.site.access import Access
from tunelathe.store.sources import fetch_files, pin_files
from tunelathe.work.base import Context, Inputs, PinnedFiles, Result
from tunelathe.work.data import FetchData


def pin_data(data: Data, access: Access, notices: list[str]) -> FetchData:
    files: PinnedFiles = {}
    for split, sources in (("train", data.train), ("eval", data.eval)):
        for number, source in enumerate(sources):
            access.check(source.source)
            pinned = _pin_source(source.source, notices)
            files |= {f"{split}/{number}/{name}": file for name, file in pinned.items()}
    return FetchData(files=files)


def fetch_data(work: FetchData, inputs: Inputs, context: Context) -> Result:
    folder = context.folder("files")
    fetch_files(work.files, folder, context)
    return Result({"files": folder}, {"files": len(work.files), "bytes": sum(f.size for f in work.files.values())})


def files_of(source: Source) -> list[Path]:
    """Every file on this machine that reading `source` opens, which is what a deployment must upload."""
    return [] if "://" in source.source else [Path(file.location) for file in _pin_source(source.source, []).values()]


def fetched_files(folder: Path, split: str, number: int) -> dict[str, Path]:
    """The files of one source, in the folder that `fetch_data` made."""
    return files_under(folder / split / str(number))


def _pin_source(location: str, notices: list[str]) -> PinnedFiles:
    def choose(names: list[str]) -> list[str]:
        chosen = [name for name in names if _is_data_file(PurePosixPath(name))]
        if not chosen:
            raise InputError(f"{location} holds no data files. Their names end in {', '.join(SUFFIXES)}.")
        if skipped := sorted(set(names) - set(chosen)):
            notices.append(f"Skipped {len(skipped)} files in {location} that are not data: {', '.join(skipped[:5])}.")
        return chosen

    return pin_files(location, choose)


def _is_data_file(path: PurePosixPath) -> bool:
    return path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.parts)
