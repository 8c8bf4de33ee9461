"""Where an export goes: a folder, a .tar.gz, or S3. Nothing that is there is overwritten."""

import contextlib
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from tunelathe.destinations import local_path
from tunelathe.download.archives import is_bundle
from tunelathe.errors import InputError
from tunelathe.files import files_under
from tunelathe.permissions import withhold
from tunelathe.registry.export_format import MANIFEST
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import open_storage
from tunelathe.working_folders import remove_leftovers, staged_in

Target = Path | str
"""A path on this machine, or an s3:// address."""
_SUFFIXES = (".tar.gz", ".tgz")


def export_target(place: str | os.PathLike[str]) -> Target:
    written = os.fspath(place)
    scheme, is_address, _ = written.partition("://")
    if is_address and scheme != "s3":
        raise InputError(f"{scheme}:// is an address that no export can go to. Name a folder, a .tar.gz or s3://.")
    target = written.rstrip("/") if written.startswith("s3://") else local_path(place)
    if is_bundle(str(target)) and not is_archive(target):
        raise InputError(f"An export's archive is a .tar.gz, and {Path(target).name} names another kind. Rename it.")
    return target


def is_archive(target: Target) -> bool:
    return str(target).lower().endswith(_SUFFIXES)


def written_to(target: Target) -> contextlib.AbstractContextManager[Path]:
    """A folder to make and fill, whose files are at `target` once the block has succeeded."""
    if isinstance(target, str):
        return _uploaded(target)
    return _packed(target) if is_archive(target) else _moved(target)


@contextlib.contextmanager
def _moved(target: Path) -> Iterator[Path]:
    if target.is_dir():
        remove_leftovers(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is in the way. Name a new or empty folder.")
    with staged_in(target if target.exists() else target.parent) as partial:
        yield partial
        if target.exists():  # the folder itself stays: it may be a mount or the working directory
            for path in partial.iterdir():
                path.rename(target / path.name)
        else:
            partial.rename(target)


@contextlib.contextmanager
def _packed(target: Path) -> Iterator[Path]:
    """The archive has one folder at its top, which is called as the archive is."""
    if os.path.lexists(target):
        raise InputError(f"{target} is in the way. Name a new file.")
    top = target.name[: target.name.lower().rindex(".t")].lstrip(".") or "export"
    with staged_in(target.parent) as folder:
        yield folder
        archive = folder.with_suffix(".tar.gz")
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:  # weights hardly shrink, at any level
            tar.add(folder, top, filter=_without_owner)
        withhold(archive, like=folder)
        archive.rename(target)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


@contextlib.contextmanager
def _uploaded(address: str) -> Iterator[Path]:
    prefix, _, archive = address.rpartition("/") if is_archive(address) else (address, "", "")
    storage = open_storage(prefix)
    storage.check()
    if storage.exists(archive) if archive else storage.walk(""):
        raise InputError(f"{address} is in the way. Name an address that has nothing at it or under it.")
    with scratch_folder() as scratch:
        staged = scratch / "out"
        with _packed(staged / archive) if archive else contextlib.nullcontext(staged) as folder:
            yield folder
        # The manifest goes last, so that an upload which is cut short is never taken for an export.
        for name, path in sorted(files_under(staged).items(), key=lambda file: file[0] == MANIFEST):
            storage.upload(path, name)
