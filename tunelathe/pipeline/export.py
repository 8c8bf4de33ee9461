"""Brings a step's files out of the store."""

from pathlib import Path
from typing import Any

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import partial_beside
from tunelathe.pipeline.card import CARD, model_card
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.pipeline.reference import resolve
from tunelathe.pipeline.summary import summarize
from tunelathe.store.registry import find_version
from tunelathe.store.store import Store


def export_files(store: Store, reference: str, name: str, target: Path) -> None:
    """Copy one output into `target`, or several into a subfolder each. Nothing that is there is overwritten."""
    registered = find_version(store, reference)[1] if "@" in reference else None
    record = None if registered and registered.run is None else find_run(store, reference)
    card, runnable = None, None
    if record is None or (registered and name in ("engine", "model", registered.title)):
        runnable = resolve(store, f"{reference}/{name}")
    else:
        outputs = record.step(name).outputs
        if name in ("model", *record.engines):
            runnable = resolve(store, f"{record.run}/{name}")
        if not outputs:
            raise InputError(
                f"The step '{name}' has figures but no files. See them with `tunelathe show {record.run}`."
            )
    if runnable:
        outputs, card = {name: runnable.version.digest}, model_card(store, runnable.reference, runnable.version, record)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is in the way. Name a new or empty folder.")
    with partial_beside(target / "_" if target.exists() else target) as partial:
        for output, digest in outputs.items():
            store.blobs.get_folder(digest, partial / output if len(outputs) > 1 else partial, editable=True)
        if card:
            (partial / CARD).write_text(card, encoding="utf-8")
        if not target.exists():
            partial.rename(target)
            return
        for path in partial.iterdir():  # the folder itself stays: it may be a mount or the working directory
            path.rename(target / path.name)


def located_summary(store: Store, record: RunRecord) -> dict[str, Any]:
    """The run's summary, with the `path` of each engine on this machine."""
    summary = summarize(record, store.url)
    for engine in summary["engines"]:
        engine["path"] = None
        try:
            if record.status in ("completed", "refused") and (folder := _engine_folder(store, record, engine["name"])):
                engine["path"] = str(folder)
        except DamagedStoreError as error:
            summary["notices"].append(str(error))
    return summary


def _engine_folder(store: Store, record: RunRecord, name: str) -> Path | None:
    """A folder on this machine from which the engine can be loaded, unless that would take a download."""
    digest = record.step(name).outputs["engine"]
    folder = home() / "engines" / f"{record.name}-{name}-{digest[:8]}"
    if not folder.exists():
        if not store.blobs.is_local(digest):
            return None
        with partial_beside(folder) as partial:
            store.blobs.get_folder(digest, partial)
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise a run beside this one was quicker
                    raise
    return folder
