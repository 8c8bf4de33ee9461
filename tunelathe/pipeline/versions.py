"""Turns what a run built into a version for the registry, and registers versions."""

from typing import Any

from tunelathe.errors import InputError, suggestion
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.step import TOKENIZER, TUNED
from tunelathe.pipeline.summary import summarize
from tunelathe.store.registry import Version, update
from tunelathe.store.store import Store


def versions_of(record: RunRecord) -> dict[str, Version]:
    """Each engine that was built, then the tuned model, by name."""
    outputs = {step.name: step.outputs for step in record.steps if step.status != "failed"}
    if TUNED.step not in outputs:
        raise InputError(f"Run {record.run} ended before it had a tuned model. `tunelathe runs` lists the others.")
    summary = summarize(record, "")
    folders = {"model": outputs[TUNED.step][TUNED.name], "tokenizer": outputs[TOKENIZER.step][TOKENIZER.name]}
    training = record.step("adapter").key
    placed = dict(zip(record.engines, record.pins["engines"], strict=True))
    versions = [
        Version(
            run=record.run,
            title=(name := engine["name"]),
            engine=placed[name]["engine"],
            toolchain=placed[name]["toolchain"],
            folders=folders | {"engine": outputs[name]["engine"]},
            quality=engine["quality"],
            training=training,
        )
        for engine in summary["engines"]
    ]
    versions.append(Version(run=record.run, folders=folders, quality=summary["tuned"]["quality"], training=training))
    return {version.title: version for version in versions}


def version_of(record: RunRecord, name: str | None) -> Version:
    """Without a name: what its gate judges, or else its first engine, or else the tuned model."""
    choices = versions_of(record)
    name = name or (record.recipe.get("gate") or {}).get("engine") or next(iter(choices))
    if name not in choices:
        raise InputError(f"Run {record.run} has built nothing called '{name}'. {suggestion(name, choices)}")
    return choices[name]


def register(store: Store, name: str, version: Version, alias: str | None, why: str) -> dict[str, Any]:
    """Call apart from `gc`."""
    for digest in version.folders.values():
        store.blobs.listing(digest)  # still there
    if store.blobs.has_lost(version.folders.values()):
        raise InputError("Some of its files were found damaged. Run its recipe again, or see `tunelathe verify`.")
    log, change = update(store, name, lambda log: log.promotion(version, alias, why))
    return {"name": name, "version": log.number_of(version), "alias": alias, "changed": change is not None}
