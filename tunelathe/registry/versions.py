"""Turns what a run built into a version for the registry, registers versions, and tells whether two are alike."""

from typing import Any

from pydantic import TypeAdapter

from tunelathe.errors import InputError, suggestion
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.pipeline.result import summarize
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.gate import FASTEST
from tunelathe.recipe.model import Recipe
from tunelathe.store.registry import Change, Log, Version, update
from tunelathe.store.store import Store
from tunelathe.work.step import (
    BASE_WEIGHTS,
    DATA_FILES,
    EVAL_ROWS,
    FINETUNE,
    MERGE,
    TOKENIZER,
    TRAINING_ROWS,
    TUNED_WEIGHTS,
    Output,
    built_engine,
)


def versions_of(record: RunRecord) -> dict[str, Version]:
    """What a run could ship, by title: each engine that was built, then the tuned model."""
    if MERGE not in record.done:
        raise InputError(f"Run {record.run} ended before it had a tuned model. `tunelathe runs` lists the others.")
    summary, training = summarize(record, ""), record.done[FINETUNE].key
    folders = {"model": record.digest(TUNED_WEIGHTS), "tokenizer": record.digest(TOKENIZER)}
    shared = {"run": record.run, "training": training, "defaults": summary["defaults"]}
    placed = dict(zip(record.engines, record.pins["engines"], strict=True))
    versions = [
        Version(
            title=(name := engine["name"]),
            engine=placed[name]["engine"],
            toolchain=placed[name]["toolchain"],
            folders=folders | {"engine": record.digest(built_engine(name))},
            quality=engine["quality"],
            **shared,
        )
        for engine in summary["engines"]
    ]
    versions.append(Version(folders=folders, quality=summary["tuned"]["quality"], **shared))
    return {version.title: version for version in versions}


def version_of(record: RunRecord, name: str | None) -> Version:
    """One of a run's results. The default is what its gate judges, else its first engine, else the tuned model."""
    choices = versions_of(record)
    if not name:
        judged = (record.gate or record.recipe.get("gate") or {}).get("engine")
        is_open = not judged or (judged == FASTEST and judged not in choices)
        name = next(iter(choices)) if is_open else str(judged)
    if name not in choices:
        raise InputError(f"Run {record.run} has built nothing called '{name}'. {suggestion(name, choices)}")
    return choices[name]


def register(store: Store, name: str, version: Version, alias: str | None, why: str) -> dict[str, Any]:
    """Add a version to the registry, and move an alias to it. Call inside `apart_from_gc`."""
    for digest in version.folders.values():
        store.blobs.listing(digest)  # still there
    if store.blobs.has_lost(version.folders.values()):
        raise InputError("Some of its files were found damaged. Run its recipe again, or see `tunelathe verify`.")
    log, change = update(store, name, lambda log: log.promotion(version, alias, why))
    return {"name": name, "version": log.number_of(version), "alias": alias, "changed": change is not None}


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


def _trained_alike(one: RunRecord, other: RunRecord) -> bool:
    """Whether two runs trained the same thing. Their recipes are compared, since keys change between releases."""
    ours, theirs = (Recipe.model_validate(record.recipe) for record in (one, other))

    def same(output: Output) -> bool:
        return one.digest(output) == other.digest(output)

    same_tokens = same(TRAINING_ROWS) and (same(EVAL_ROWS) or not ours.train.evaluates)
    same_rows = same(DATA_FILES) and ours.data.identity() == theirs.data.identity()
    return (
        ours.train.resolved().identity() == theirs.train.resolved().identity()
        and same(BASE_WEIGHTS)
        and (same_tokens or (same_rows and ours.model.chat_template == theirs.model.chat_template))
    )


def _engine_of(version: Version) -> dict[str, Any] | None:
    return TypeAdapter[AnyEngine](AnyEngine).validate_python(version.engine).identity() if version.engine else None
