"""The files that make an export stand alone, and the digests that show it to be whole."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from tunelathe.errors import InputError
from tunelathe.files import canonical_json, file_sha256, files_under, parse_json, sha256, write_json
from tunelathe.store.version import Version

MANIFEST = "tunelathe-export.json"
MEASURED = "measured"
"""The folder with the constraint, the familiarity, and the tokenizer as it was scored.

The chat template at the export's top is rewritten for other runtimes, so we do not ask with that one.
"""
CARD = "README.md"
PROGRAM = "run.py"
REQUIREMENTS = "requirements.txt"
EDITABLE = (CARD, PROGRAM, REQUIREMENTS, "Modelfile")
"""No reply of ours depends on these, so they may be changed or removed."""
_FORMAT = 1
_AGAIN = "Copy the export again, or make it again with `tunelathe export`."


class Probe(BaseModel):
    """What the engine computed, where it was exported, for a question that is no user's."""

    question: str
    prompt: str
    """The SHA-256 of the prompt's token ids."""
    logprobs: list[float]
    """Of the likeliest few tokens at each place. Which tokens those were is not kept, since they could be a row's."""


class Manifest(BaseModel):
    format: int = _FORMAT
    reference: str
    """The version or the run's result that it is, in full."""
    exported_as: str
    """The REF that `export` was given, which clients may send as their `model`."""
    name: str | None = None
    version: Version
    probes: list[Probe] = []
    files: dict[str, str] = {}
    """The SHA-256 of each."""


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the digests of the folder's files and its own."""
    files = {name: file_sha256(path) for name, path in files_under(folder).items() if name not in (MANIFEST, *EDITABLE)}
    values = manifest.model_copy(update={"files": files}).model_dump(mode="json")
    write_json(folder / MANIFEST, values | {"check": sha256(canonical_json(values))})


def read_manifest(folder: Path, place: str) -> Manifest:
    """The manifest of an export whose files are all as they were written. `place` is the user's name for it."""
    values = parse_json((folder / MANIFEST).read_bytes(), f"The {MANIFEST} of {place}")
    written_in = values.get("format")
    if isinstance(written_in, int) and written_in > _FORMAT:
        raise InputError(f"{place} was exported by a newer release. Upgrade tunelathe.")
    if values.pop("check", None) != sha256(canonical_json(values)):
        raise InputError(f"The {MANIFEST} of {place} has been changed. {_AGAIN}")
    manifest = Manifest.model_validate(values)
    if faults := list(_faults(folder, manifest.files)):
        more = f" (files changed or lost: {len(faults):,})" if faults[1:] else ""
        as_model = "" if manifest.version.engine else f" To import or evaluate an edited model, delete its {MANIFEST}."
        raise InputError(f"The export {place} is not as it was written: {faults[0]}{more}. {_AGAIN}{as_model}")
    return manifest


def _faults(folder: Path, files: dict[str, str]) -> Iterator[str]:
    def fault(name: str) -> str | None:
        is_inside = not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
        if not (is_inside and (folder / name).is_file()):
            return f"{name} is missing"
        return None if file_sha256(folder / name) == files[name] else f"{name} has been changed"

    with ThreadPoolExecutor(4) as pool:
        yield from filter(None, pool.map(fault, files))
