"""Turns what a run built into a version for the registry, registers versions, and tells whether two are alike."""

import contextlib
from typing import Any

from pydantic import TypeAdapter

from tunelathe.errors import DamagedStoreError, InputError, suggestion
from tunelathe.pipeline.records import RunRecord, run_file
from tunelathe.pipeline.step import TOKENIZER, TUNED
from tunelathe.pipeline.summary import summarize
from tunelathe.recipe.engines import Engine
from tunelathe.recipe.model import UNNAMED, Recipe
from tunelathe.store.registry import Change, Log, Version, read_log, update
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


def made_by(store: Store, version: Version) -> RunRecord | None:
    """The record of the run that made it, unless it was imported or the record is damaged."""
    with contextlib.suppress(DamagedStoreError):
        return store.read(RunRecord, run_file(version.run)) if version.run else None
    return None


def rollback_of(store: Store, log: Log, candidate: Version, record: RunRecord) -> Change | None:
    """The last rollback away from this version, or from one made in the same way: GPUs never write the same bytes."""
    for change in reversed(log.changes):
        if change.action == "rollback" and change.replaced:
            other = log.versions[change.replaced]
            same_model = (
                candidate.folders.get("model", candidate.digest) == other.folders.get("model", other.digest)
                or candidate.training == other.training
                or ((theirs := made_by(store, other)) is not None and _trained_alike(record, theirs))
            )
            if candidate.digest == other.digest or (same_model and _engine_of(candidate) == _engine_of(other)):
                return change
    return None


def shared_name_notices(store: Store, recipe: Recipe, alias: str | None) -> list[str]:
    """Recipes without a `name` share one, so promoting may replace a model that was made for something else."""
    if recipe.name != UNNAMED or alias not in (log := read_log(store, recipe.name)).aliases:
        return []
    held = log.versions[log.aliases[alias]]
    record = made_by(store, held)
    theirs = [source["source"] for source in record.recipe["data"]["train"]] if record else []
    if {source.source for source in recipe.data.train}.intersection(theirs):
        return []
    origin = f"was trained on {theirs[0]}" if theirs else "came from elsewhere"
    return [
        f"This recipe has no `name`, so it shares {UNNAMED}@{alias} with every other that has none, and a promotion "
        f"replaces version {held.number}, which {origin}. Give each recipe a `name` of its own."
    ]


def _trained_alike(one: RunRecord, other: RunRecord) -> bool:
    """Keys change between releases, so both recipes are read by this one, which fills in any later setting alike."""
    ours, theirs = (Recipe.model_validate(record.recipe) for record in (one, other))

    def same(step: str, output: str) -> bool:
        return one.step(step).outputs[output] == other.step(step).outputs[output]

    same_tokens = same("tokens", "train") and (same("tokens", "eval") or not ours.train.evaluates)
    same_rows = same("data", "files") and ours.data.identity() == theirs.data.identity()
    return (
        ours.train.resolved().identity() == theirs.train.resolved().identity()
        and same("base", "weights")
        and (same_tokens or (same_rows and ours.model.chat_template == theirs.model.chat_template))
    )


def _engine_of(version: Version) -> dict[str, Any] | None:
    return TypeAdapter[Engine](Engine).validate_python(version.engine).identity() if version.engine else None
