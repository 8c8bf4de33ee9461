"""Turns what a run built into a version for the registry, and registers versions."""

import json
from datetime import datetime

from tunelathe.errors import InputError, suggestion
from tunelathe.model_kinds import ModelKind, kind_named, kind_of_config
from tunelathe.models.folder import CONFIG
from tunelathe.pipeline.figures import Figures
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.store.registry import update
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.step import (
    CONSTRAINT,
    FINETUNE,
    MERGE,
    TOKENIZE,
    TOKENIZER,
    TUNED_WEIGHTS,
    built_engine,
)


class Move(Figures):
    """What a person did to the registry. Its fields are the keys of `--json` for `promote`, `rollback` and `import`."""

    name: str
    version: int
    alias: str | None
    changed: bool
    replaced: int | None = None
    notices: list[str] = []


def version_of(record: RunRecord, title: str | None = None) -> Version:
    """One of a run's results, by an engine's name or `model`. Without a title, it is the one that ships."""
    if MERGE not in record.done:
        cause = "is still running, and has no" if record.status == "running" else "ended before it had a"
        raise InputError(f"Run {record.run} {cause} tuned model. `tunelathe runs` lists the others.")
    result = RunResult.of(record)
    model = result.choices.get(title) if title else result.shipped()
    if model is None:
        title = title or str(result.named_engine)
        raise InputError(f"Run {record.run} has built nothing called '{title}'. {suggestion(title, result.choices)}")
    version = Version(
        run=record.run,
        title=result.title_of(model),
        kind=result.kind.name,
        folders={"model": record.digest(TUNED_WEIGHTS), "tokenizer": record.digest(TOKENIZER)},
        quality=model.quality,
        training=record.done[FINETUNE].key,
        defaults=result.defaults,
    )
    if version.defaults and model.certificate:
        version.defaults.certificate = model.certificate
    if CONSTRAINT.name in record.done[TOKENIZE].outputs:
        version.folders["constraint"] = record.digest(CONSTRAINT)
    if model is not result.tuned:
        placed = Pins.model_validate(record.pins).engines[record.engines.index(model.name)]
        version.engine = placed.engine.model_dump(mode="json")
        version.toolchain = placed.toolchain
        version.folders["engine"] = record.digest(built_engine(model.name))
    return version


def began_before(version: Version, time: str) -> bool:
    """Whether the run that made a version began before a time in UTC. A run's id begins with its own."""
    return version.run is not None and version.run < f"{datetime.fromisoformat(time):%Y%m%d-%H%M%S}"


def kind_of_version(store: Store, version: Version) -> ModelKind:
    if version.kind:
        return kind_named(version.kind)
    has_config = "model" in version.folders
    return kind_of_config(json.loads(store.blobs.read_file(version.folders["model"], CONFIG)) if has_config else {})


def register(store: Store, name: str, version: Version, alias: str | None, why: str) -> Move:
    """Add a version to the registry, and move an alias to it. Call inside `apart_from_gc`."""
    for digest in version.folders.values():
        store.blobs.listing(digest)  # still there
    if store.blobs.has_lost(version.folders.values()):
        raise InputError("Some of its files were found damaged. Run its recipe again, or see `tunelathe verify`.")
    log, change = update(store, name, lambda log: log.promotion(version, alias, why))
    return Move(name=name, version=log.number_of(version), alias=alias, changed=change is not None)
